"""The logs for diagnosis: the end of a run that failed, and the start of one that may lack its device."""

import asyncio
import math
from contextlib import suppress
from typing import NamedTuple

from roundhouse.api.names import ENGINE_CONTAINER, ENGINE_LABEL, Object
from roundhouse.api.pods import created, is_live, is_ready, label_of, limits, restarts
from roundhouse.diagnosis.findings import Logs
from roundhouse.diagnosis.problems import last_end
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Key, key_of
from roundhouse.kube.kinds import EVENT, POD

_MOST_PODS = 4
_RETRY_SECONDS = 5
_KEPT_CHARACTERS = 128 * 1024
# vLLM's cause can lie two tracebacks above the end, far outside a pod's termination message.
_TAIL = {"tailLines": "400", "limitBytes": str(2**20)}
_START = {"limitBytes": str(16 * 1024)}
# The others fail without their device.
_FALL_BACK_TO_THE_CPU = ("llamacpp", "ollama", "triton")


class _Run(NamedTuple):
    uid: str
    ended: str
    """Empty for the one that is running."""
    number: int = 0


class LogReader:
    """Reads each run once."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._read: dict[Key, dict[_Run, tuple[str, float]]] = {}

    async def catch_up(self, endpoint: Key, pods: list[Object]) -> None:
        before, after = self._read.pop(endpoint, {}), {}
        wanted = [(pod, run) for pod in sorted(filter(is_live, pods), key=created) if (run := _run_of(pod))]
        for pod, run in sorted(wanted, key=lambda each: not each[1].ended)[:_MOST_PODS]:
            text, good_until = before.get(run, ("", 0))
            if asyncio.get_running_loop().time() >= good_until:
                text = await self._fetch(pod, run)
                good_until = math.inf if text else asyncio.get_running_loop().time() + _RETRY_SECONDS
            after[run] = text, good_until
        if after:
            self._read[endpoint] = after

    def known(self, endpoint: Key, pods: list[Object]) -> Logs:
        read = self._read.get(endpoint, {})
        return {
            pod["metadata"]["name"]: read[run][0] for pod in pods if read and (run := _run_of(pod)) in read
        }

    def forget(self, endpoint: Key) -> None:
        self._read.pop(endpoint, None)

    async def _fetch(self, pod: Object, run: _Run) -> str:
        """Empty if it cannot be had: the termination message is still there."""
        query, text = {"container": ENGINE_CONTAINER} | (_TAIL if run.ended else _START), ""
        is_previous = run.ended and "terminated" not in _engine(pod)["state"]
        with suppress(ApiError):
            query |= {"previous": "true"} if is_previous else {}
            text = (await self._client.text(f"{POD.path(*key_of(pod))}/log", query))[-_KEPT_CHARACTERS:]
            if text.startswith("unable to retrieve container logs"):  # the kubelet's words, with status 200
                text = ""
            if run.ended:
                text += await self._killing(pod, last_end(_engine(pod)))
        return text

    async def _killing(self, pod: Object, ended: Object) -> str:
        """Only an Event says that it was a probe that ended the run."""
        about = {"fieldSelector": f"involvedObject.uid={pod['metadata']['uid']},reason=Killing"}
        events = (await self._client.call("GET", EVENT.path(key_of(pod)[0]), query=about))["items"] or []
        during = (
            each for each in events if (each.get("lastTimestamp") or "") > (ended.get("startedAt") or "")
        )
        return "".join(f"\n{each.get('message', '')}" for each in during)


def _run_of(pod: Object) -> _Run | None:
    uid = pod["metadata"]["uid"]
    if is_ready(pod):
        holds_devices = any("/" in name for name in limits(pod, ENGINE_CONTAINER))
        may_lack_them = holds_devices and label_of(pod, ENGINE_LABEL) in _FALL_BACK_TO_THE_CPU
        return _Run(uid, "", restarts(pod)) if may_lack_them else None
    engine = _engine(pod)
    ended = last_end(engine) if engine else {}
    return _Run(uid, ended.get("finishedAt") or "?") if ended else None


def _engine(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((each for each in statuses if each["name"] == ENGINE_CONTAINER), {})
