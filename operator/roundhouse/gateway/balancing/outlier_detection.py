"""Ejects a backend that keeps failing: it gets no requests for a while, although its probes may pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from roundhouse.gateway.discovery.table import Backend

FAILURES_TO_EJECT = 3
# The first ejection lasts this long, and each further one twice as long as the one before.
BASE_EJECTION_SECONDS = 5
MAX_EJECTION_SECONDS = 60
_FORGET_AFTER_SECONDS = 600


@dataclass(slots=True)
class _History:
    """One backend's failures since its last success."""

    failures: int = 0
    ejections: int = 0
    ejected_until: float = 0
    last_failure_at: float = 0
    # Whether the backend responded in its last failure. One client's bad requests can cause such failures.
    has_responded: bool = False


class OutlierDetector:
    """Counts each backend's failures in a row. Backends are known by their ids."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._histories: dict[str, _History] = {}

    def without_ejected(self, backends: Sequence[Backend]) -> Sequence[Backend]:
        """Return the backends that are not ejected, or all of them if that would leave none.

        If more than half are ejected, those whose last failure was an error response, and not silence, are
        returned too. A client's bad requests can cause error responses, and must not eject most backends.
        """
        if not self._histories:
            return backends
        now = self._clock()
        ejected = {
            backend.id
            for backend in backends
            if (history := self._histories.get(backend.id)) and history.ejected_until > now
        }
        if 2 * len(ejected) > len(backends):
            ejected = {backend_id for backend_id in ejected if not self._histories[backend_id].has_responded}
        return [backend for backend in backends if backend.id not in ejected] or backends

    def record_success(self, backend: Backend) -> None:
        """Forget the backend's failures, which also ends an ejection."""
        self._histories.pop(backend.id, None)

    def record_failure(self, backend: Backend, *, has_responded: bool) -> int:
        """Count a backend's failure, and return the seconds for which it is now ejected, or 0.

        `has_responded` is True if the backend sent an error or a broken response, and False if it sent
        nothing. The result is 0 while an earlier ejection lasts. After that, a single failure ejects the
        backend again.
        """
        now = self._clock()
        if backend.id not in self._histories:
            self._forget_old_histories(now)
        history = self._histories.setdefault(backend.id, _History())
        history.failures += 1
        history.last_failure_at = now
        history.has_responded = has_responded
        if history.failures < FAILURES_TO_EJECT or history.ejected_until > now:
            return 0
        # The limit of 8 doublings only keeps the number small. The maximum is reached before that.
        seconds = min(BASE_EJECTION_SECONDS << min(history.ejections, 8), MAX_EJECTION_SECONDS)
        history.ejected_until = now + seconds
        history.ejections += 1
        return seconds

    def _forget_old_histories(self, now: float) -> None:
        """Drop the histories without a recent failure, so that deleted pods do not pile up."""
        self._histories = {
            backend_id: history
            for backend_id, history in self._histories.items()
            if now - history.last_failure_at < _FORGET_AFTER_SECONDS
        }
