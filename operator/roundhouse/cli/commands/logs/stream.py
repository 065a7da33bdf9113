"""Prints the logs of an endpoint's pods, once or for as long as the endpoint exists."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import WSMsgType

from roundhouse.api.base import DNS_NAME
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import ENDPOINT_LABEL, Object, label_value
from roundhouse.api.pods import condition
from roundhouse.cli.client.kube import logged_in, namespace_of
from roundhouse.cli.commands.logs.select import Run, Wanted, check_container, pods_for, runs_of, why_no_log
from roundhouse.cli.terminal import say, write
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import ENDPOINT, POD

POLL_SECONDS = 1.0
_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_STAMPED = re.compile(r"(?:([0-9]{4}-[0-9-]{5}T\S+) )?(.*)", re.DOTALL)


async def show_logs(
    name: str, namespace: str | None, context: str | None, wanted: Wanted, tail: int | None, follow: bool
) -> None:
    if not re.fullmatch(DNS_NAME, name):
        raise InputError(f"{name!r} is not an endpoint's name; `roundhouse ps` lists them")
    async with logged_in(context) as client:
        reader = _Reader(client, name, namespace or namespace_of(context), wanted, tail)
        if not (endpoint := await reader.endpoint()):
            raise InputError(f"there is no InferenceEndpoint {name} in {reader.namespace}")
        pods = await reader.pods()
        chosen = pods_for(pods, wanted)
        if wanted.pod and not chosen:
            names = ", ".join(pod["metadata"]["name"] for pod in pods) or "none"
            raise InputError(f"--pod: {name} has no pod {wanted.pod}; it has {names}")
        if wanted.workers and not endpoint["spec"].get("workers"):
            raise InputError(f"--workers: {name} has none")
        for pod in chosen:
            check_container(pod, wanted)
        runs = [run for pod in chosen for run in runs_of(pod, wanted)[:1]]
        if not runs:
            why = _why_none(endpoint, chosen, wanted)
            if not follow:
                raise RoundhouseError(why)
            say(f"Waiting, as {why}")
        if follow:
            await reader.follow()
            return
        for run in runs:
            await reader.show(run, follow=False)
        if not (wanted.workers or wanted.pod) and len(pods) > 1:
            others = sorted(pod["metadata"]["name"] for pod in pods if pod not in chosen)
            say(f"--pod picks another: {', '.join(others)}")


def plain(line: str) -> str:
    """Without its colours, and with only the last state of a progress bar."""
    return _CODES.sub("", line).rstrip("\r").rpartition("\r")[2]


def _why_none(endpoint: Object, chosen: list[Object], wanted: Wanted) -> str:
    why = why_no_log(chosen[0], wanted) if chosen else f"{endpoint['metadata']['name']} has no pod"
    ready = condition(endpoint, "Ready")
    return f"{why}. {ready['reason']}: {ready.get('message', '')}" if ready and not wanted.previous else why


@dataclass
class _Reader:
    client: Client
    name: str
    namespace: str
    wanted: Wanted
    tail: int | None
    _begun: set[str] = field(default_factory=set)
    _finished: set[str] = field(default_factory=set)
    _reached: dict[tuple[str, str], str] = field(default_factory=dict)
    """The time of each container's last line, from which a broken stream goes on."""

    async def endpoint(self) -> Object | None:
        return await self.client.find(ENDPOINT.path(self.namespace, self.name))

    async def pods(self) -> list[Object]:
        query = {"labelSelector": f"{ENDPOINT_LABEL}={label_value(self.name)}"}
        return list((await self.client.call("GET", POD.path(self.namespace), query=query))["items"] or ())

    async def follow(self) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                for uid in [uid for uid, task in tasks.items() if task.done()]:
                    tasks.pop(uid).result()
                if self.wanted.workers or not tasks:
                    if (pods := await self._look_again()) is None:
                        say(f"{self.wanted.pod or self.name} was deleted")
                        return
                    for pod in pods:
                        if (uid := pod["metadata"]["uid"]) not in tasks:
                            tasks[uid] = asyncio.create_task(self._follow_pod(pod))
                await asyncio.sleep(POLL_SECONDS)
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _look_again(self) -> list[Object] | None:
        """None once there can be no more."""
        try:
            pods = pods_for(await self.pods(), self.wanted)
            return pods if pods or (not self.wanted.pod and await self.endpoint()) else None
        except ApiError as error:
            _raise_if_refused(error)
            return []

    async def _follow_pod(self, pod: Object) -> None:
        try:
            for run in runs_of(pod, self.wanted):
                if run.identity not in self._finished:
                    await self.show(run, follow=run.ended is None)
        except ApiError as error:  # such as a pod that has just gone
            _raise_if_refused(error)

    async def show(self, run: Run, *, follow: bool) -> None:
        place = (run.pod, run.container)
        reached = self._reached.get(place, "")
        query = {"container": run.container, "timestamps": "true"}
        query |= {"previous": str(run.is_previous).lower(), "follow": str(follow).lower()}
        if reached:
            query["sinceTime"] = reached
        elif self.tail is not None:
            query["tailLines"] = str(self.tail)
        if run.identity not in self._begun:
            self._begun.add(run.identity)
            say(f"==> {run}")
        prefix = f"[{run.pod}] " if self.wanted.workers else ""
        async for line in self._lines(f"{POD.path(self.namespace, run.pod)}/log", query):
            parts = _STAMPED.fullmatch(line)
            assert parts
            if not parts[1] or parts[1] > reached:  # sinceTime is kept to the second only
                self._reached[place] = parts[1] or self._reached.get(place, "")
                write(f"{prefix}{plain(parts[2])}\n", sys.stdout)
        if run.ended is not None:
            self._finished.add(run.identity)

    async def _lines(self, path: str, query: dict[str, str]) -> AsyncIterator[str]:
        try:
            socket = await self.client.websocket(path, query, "binary.k8s.io")
        except ApiError:
            # A refused WebSocket gives only a status. The same question asked plainly gets the reason.
            await self.client.text(path, query | {"follow": "false", "limitBytes": "1"})
            raise
        rest = b""
        async with socket:
            while (message := await socket.receive()).type is WSMsgType.BINARY:
                *lines, rest = (rest + message.data).split(b"\n")
                for line in lines:
                    yield line.decode(errors="replace")
        if message.type is not WSMsgType.CLOSE:
            raise ApiError(0, "the connection to the API server broke before the log's end")
        if rest:
            yield rest.decode(errors="replace")


def _raise_if_refused(error: ApiError) -> None:
    if error.status in (401, 403):
        raise error
