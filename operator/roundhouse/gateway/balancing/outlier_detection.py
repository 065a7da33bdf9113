"""Pass over a replica that keeps failing, for a while, although its probes may still pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from roundhouse.gateway.discovery.table import Backend

FAILURES = 3
FIRST_SECONDS = 5
LONGEST_SECONDS = 60
_FORGET_SECONDS = 600


@dataclass(slots=True)
class _Record:
    failures: int = 0
    ejections: int = 0
    until: float = 0
    failed_at: float = 0
    # It answered, with an error, which one client's bad request can bring about.
    has_answered: bool = False


class Ejections:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: dict[str, _Record] = {}

    def usable(self, backends: Sequence[Backend]) -> Sequence[Backend]:
        """Never none. Errors alone take out no more than half."""
        if not self._records:
            return backends
        now = self._clock()
        out = {
            each.id: record
            for each in backends
            if (record := self._records.get(each.id)) and record.until > now
        }
        if 2 * len(out) > len(backends):
            out = {backend_id: record for backend_id, record in out.items() if not record.has_answered}
        return [each for each in backends if each.id not in out] or backends

    def served(self, backend: Backend) -> None:
        self._records.pop(backend.id, None)

    def failed(self, backend: Backend, *, has_answered: bool) -> int:
        """The seconds for which this ejects it, or 0. Back from an ejection, one failure is enough."""
        now = self._clock()
        if backend.id not in self._records:
            known = self._records.items()
            self._records = {key: each for key, each in known if now - each.failed_at < _FORGET_SECONDS}
        record = self._records.setdefault(backend.id, _Record())
        record.failures, record.failed_at, record.has_answered = record.failures + 1, now, has_answered
        if record.failures < FAILURES or record.until > now:
            return 0
        seconds = min(FIRST_SECONDS << min(record.ejections, 8), LONGEST_SECONDS)
        record.until, record.ejections = now + seconds, record.ejections + 1
        return seconds
