"""What the gateway knows of pods beyond their status. Each piece lasts for one run of the engine at most."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from roundhouse.api.names import Object
from roundhouse.api.pods import is_ready
from roundhouse.gateway.discovery.parse import Verdict
from roundhouse.gateway.discovery.pod_probes import run_of

# The kubelet never says that a starting pod has failed its probe, so only time can end the gateway's word.
# A hook that is still waiting asks again, which renews its own.
_SECONDS = {Verdict.ANSWERS: 30, Verdict.LEAVING: 30}


@dataclass(frozen=True, slots=True)
class _Record:
    run: int | None
    expiry: asyncio.TimerHandle | None


class Verdicts:
    def __init__(self, on_expiry: Callable[[str], None]) -> None:
        self.by_uid: dict[str, Verdict] = {}
        self._records: dict[str, _Record] = {}
        self._on_expiry = on_expiry

    def give(self, pod: Object, verdict: Verdict) -> None:
        uid, seconds = pod["metadata"]["uid"], _SECONDS.get(verdict)
        self.forget(uid)
        expiry = asyncio.get_running_loop().call_later(seconds, self._expire, uid) if seconds else None
        self.by_uid[uid], self._records[uid] = verdict, _Record(run_of(pod), expiry)

    def observe(self, pod: Object) -> None:
        uid = pod["metadata"]["uid"]
        if uid in self._records and self._records[uid].run != run_of(pod):
            self.forget(uid)
        if is_ready(pod) and self.by_uid.get(uid) is not Verdict.LEAVING:
            self.give(pod, Verdict.STARTED)

    def forget(self, uid: str) -> None:
        self.by_uid.pop(uid, None)
        if (record := self._records.pop(uid, None)) and record.expiry:
            record.expiry.cancel()

    def _expire(self, uid: str) -> None:
        self.forget(uid)
        self._on_expiry(uid)
