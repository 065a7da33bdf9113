"""Prints the logs of an endpoint's pods, once or for as long as the endpoint exists."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator

from aiohttp import WSMsgType

from roundhouse.api.base import DNS_NAME
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import ENDPOINT_LABEL, FullName, label_value
from roundhouse.api.objects import Pod
from roundhouse.cli.client.endpoint import describe_condition
from roundhouse.cli.client.kube import connect_to_cluster, context_namespace, find_endpoint
from roundhouse.cli.commands.logs.saved import SavedLog, saved_logs, select_saved_log
from roundhouse.cli.commands.logs.selection import (
    ContainerRun,
    LogFlags,
    check_flags,
    select_pods,
    select_runs,
    why_no_log,
)
from roundhouse.cli.terminal import print_status, write_sanitized
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import POD

POLL_SECONDS = 1.0
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LEADING_TIMESTAMP = re.compile(r"([0-9]{4}-[0-9-]{5}T\S+) ")


async def show_logs(
    name: FullName, flags: LogFlags, *, context: str | None, tail: int | None, follow: bool
) -> None:
    """Print the logs of the endpoint `name` that `flags` select.

    If `name` has no namespace, the namespace of the kubeconfig's `context` is used. `tail` limits each log to
    its last lines, and `follow` keeps printing across restarts and new pods.
    """
    if not re.fullmatch(DNS_NAME, name.name):
        raise InputError(f"{name.name!r} is not an endpoint's name; `roundhouse ps` lists them")
    async with connect_to_cluster(context) as client:
        name = FullName(name.name, name.namespace or context_namespace(context))
        endpoint = await find_endpoint(client, name)
        if endpoint is None:
            raise InputError(f"there is no InferenceEndpoint {name.name} in {name.namespace}")
        pods = await _list_pods(client, name)
        selected = select_pods(pods, flags)
        oldest_runs = [run for pod in selected for run in select_runs(pod, flags)[:1]]
        if saved := select_saved_log(saved_logs(endpoint), oldest_runs, flags):
            _print_saved_log(saved, tail)
            if flags.pod or not follow:
                _mention_live_pods(pods)
                return
        elif oldest_runs and "rollback" in endpoint.status:
            print_status(describe_condition(endpoint.condition("Ready")))
        check_flags(endpoint, pods, flags)
        printer = _LogPrinter(client, name, flags, tail)
        if follow:
            if not oldest_runs:
                print_status(f"Waiting, as {why_no_log(endpoint, selected, flags)}")
            await printer.follow()
            return
        if not oldest_runs:
            raise RoundhouseError(why_no_log(endpoint, selected, flags))
        for run in oldest_runs:
            await printer.print_run(run, follow=False)
        _mention_other_pods(pods, selected, flags)


def _mention_live_pods(pods: list[Pod]) -> None:
    if any(pod.is_live for pod in pods):
        print_status("--current shows the pod that runs now")


def _mention_other_pods(pods: list[Pod], selected: list[Pod], flags: LogFlags) -> None:
    if not (flags.workers or flags.pod) and len(pods) > 1:
        others = sorted(pod.name for pod in pods if pod not in selected)
        print_status(f"--pod picks another: {', '.join(others)}")


def _print_saved_log(saved: SavedLog, tail: int | None) -> None:
    """Print a log from the endpoint's status. `tail` is how many of its last lines, or None for all."""
    print_status(f"==> {saved.heading}")
    first = 0 if tail is None else max(0, len(saved.lines) - tail)
    for line in saved.lines[first:]:
        write_sanitized(f"{line}\n", sys.stdout)


def strip_terminal_codes(line: str) -> str:
    """Remove a line's colours, and keep only the last state of a progress bar."""
    return _TERMINAL_CODES.sub("", line).rstrip("\r").rpartition("\r")[2]


class _LogPrinter:
    """Prints one endpoint's logs, and remembers what it has printed, so that no line is printed twice."""

    def __init__(self, client: Client, endpoint: FullName, flags: LogFlags, tail: int | None) -> None:
        """Prepare to print. `tail` is how many of a log's last lines to begin with, or None for all."""
        self._client = client
        self._endpoint = endpoint
        self._flags = flags
        self._tail = tail
        # The container IDs of the runs whose heading has been printed, and of those printed in full.
        self._announced_ids: set[str] = set()
        self._finished_ids: set[str] = set()
        # The timestamp of the last line of each pod and container, from which a broken stream resumes.
        self._last_timestamps: dict[tuple[str, str], str] = {}

    async def follow(self) -> None:
        """Print the selected pods' logs as they grow, until the endpoint or the pod of --pod is deleted.

        Pods are selected again whenever a log ends, and with --workers at every poll.
        """
        tasks_by_uid: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                for uid in [uid for uid, task in tasks_by_uid.items() if task.done()]:
                    tasks_by_uid.pop(uid).result()  # raises the task's error
                if self._flags.workers or not tasks_by_uid:
                    pods = await self._select_pods_again()
                    if pods is None:
                        print_status(f"{self._flags.pod or self._endpoint.name} was deleted")
                        return
                    for pod in pods:
                        if pod.uid not in tasks_by_uid:
                            tasks_by_uid[pod.uid] = asyncio.create_task(self._follow_pod(pod))
                await asyncio.sleep(POLL_SECONDS)
        finally:
            for task in tasks_by_uid.values():
                task.cancel()
            await asyncio.gather(*tasks_by_uid.values(), return_exceptions=True)

    async def _select_pods_again(self) -> list[Pod] | None:
        """Return the pods to follow now, or None if the endpoint or the pod of --pod has been deleted.

        The list is empty if there is no pod at the moment, or if the API server failed and is worth a retry.
        """
        try:
            if pods := select_pods(await _list_pods(self._client, self._endpoint), self._flags):
                return pods
            if self._flags.pod or await find_endpoint(self._client, self._endpoint) is None:
                return None
        except ApiError as error:
            _raise_if_denied(error)
        return []

    async def _follow_pod(self, pod: Pod) -> None:
        """Print the pod's selected logs that are not yet printed in full, until they end or break off."""
        try:
            for run in select_runs(pod, self._flags):
                if run.container_id not in self._finished_ids:
                    await self.print_run(run, follow=run.termination is None)
        except ApiError as error:  # for example, the pod has just gone
            _raise_if_denied(error)

    async def print_run(self, run: ContainerRun, *, follow: bool) -> None:
        """Print the lines of a run's log that come after the last line printed for its container.

        With `follow`, keep printing new lines until the run ends.
        """
        key = (run.pod, run.container)
        since = self._last_timestamps.get(key, "")
        query = {
            "container": run.container,
            "timestamps": "true",
            "previous": str(run.is_previous).lower(),
            "follow": str(follow).lower(),
        }
        if since:
            query["sinceTime"] = since
        elif self._tail is not None:
            query["tailLines"] = str(self._tail)
        if run.container_id not in self._announced_ids:
            self._announced_ids.add(run.container_id)
            print_status(f"==> {run}")
        prefix = f"[{run.pod}] " if self._flags.workers else ""
        path = f"{POD.path(self._endpoint.namespace, run.pod)}/log"
        async for line in _log_lines(self._client, path, query):
            timestamp, text = _split_timestamp(line)
            if timestamp:
                if timestamp <= since:  # Kubernetes rounds sinceTime down to a second, so lines come again
                    continue
                self._last_timestamps[key] = timestamp
            write_sanitized(f"{prefix}{strip_terminal_codes(text)}\n", sys.stdout)
        if run.termination is not None:
            self._finished_ids.add(run.container_id)


async def _list_pods(client: Client, endpoint: FullName) -> list[Pod]:
    """List all pods of the endpoint."""
    query = {"labelSelector": f"{ENDPOINT_LABEL}={label_value(endpoint.name)}"}
    body = await client.call("GET", POD.path(endpoint.namespace), query=query)
    return [Pod.parse(item) for item in body["items"] or ()]


async def _log_lines(client: Client, path: str, query: dict[str, str]) -> AsyncIterator[str]:
    """Yield a log's lines from a WebSocket. Raises ApiError if the connection breaks before the log's end."""
    try:
        socket = await client.websocket(path, query, "binary.k8s.io")
    except ApiError:
        # A refused WebSocket gives only a status. The same request over plain HTTP raises with the reason.
        await client.text(path, query | {"follow": "false", "limitBytes": "1"})
        raise
    partial_line = b""
    async with socket:
        while (message := await socket.receive()).type is WSMsgType.BINARY:
            *lines, partial_line = (partial_line + message.data).split(b"\n")
            for line in lines:
                yield line.decode(errors="replace")
    if message.type is not WSMsgType.CLOSE:
        raise ApiError(0, "the connection to the API server broke before the log's end")
    if partial_line:
        yield partial_line.decode(errors="replace")


def _split_timestamp(line: str) -> tuple[str, str]:
    """Split a log line into the kubelet's timestamp, which is empty if there is none, and the text."""
    match = _LEADING_TIMESTAMP.match(line)
    return (match[1], line[match.end() :]) if match else ("", line)


def _raise_if_denied(error: ApiError) -> None:
    """Raise `error` if it is about the login or a permission. Ignore others, which are worth a retry."""
    if error.status in (401, 403):
        raise error
