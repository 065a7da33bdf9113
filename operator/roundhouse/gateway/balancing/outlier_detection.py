"""Ejects a backend that keeps failing: it gets no requests for a while, although its probes may pass.

A backend is *stalled* if it was ejected because clients gave up on it while it finished nothing.
"""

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
    # How many of the failures were requests whose clients gave up.
    abandoned: int = 0

    @property
    def is_stalled(self) -> bool:
        return self.abandoned >= FAILURES_TO_EJECT

    @property
    def ejection_seconds(self) -> int:
        """The length of the backend's latest ejection."""
        # The limit of 8 doublings only keeps the number small. The maximum is reached before that.
        return min(BASE_EJECTION_SECONDS << min(self.ejections - 1, 8), MAX_EJECTION_SECONDS)


class OutlierDetector:
    """Counts each backend's failures in a row. Backends are known by their ids."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._histories: dict[str, _History] = {}

    @property
    def has_failures(self) -> bool:
        """Whether any backend has failed since its last success."""
        return bool(self._histories)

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
        history.ejections += 1
        history.ejected_until = now + history.ejection_seconds
        return history.ejection_seconds

    def record_abandoned(self, backend: Backend) -> int:
        """Count a request whose client gave up on the backend. The result is that of `record_failure`."""
        # Impatient clients cause these failures too, so they eject no more backends than error responses do.
        seconds = self.record_failure(backend, has_responded=True)
        self._histories[backend.id].abandoned += 1
        return seconds

    def record_trial(self, backend: Backend) -> int:
        """Note that a request goes to the backend, and return the seconds for which it is now ejected, or 0.

        A stalled backend is ejected again as soon as it has been given one request. Its failure shows only
        when that request's client gives up, and until then every further request would hang there too.
        """
        history = self._histories.get(backend.id)
        if not (history and history.is_stalled) or history.ejected_until > self._clock():
            return 0
        history.ejections += 1
        history.ejected_until = self._clock() + history.ejection_seconds
        return history.ejection_seconds

    def is_stalled(self, backend: Backend) -> bool:
        """Return whether several clients have given up on the backend since its last success."""
        history = self._histories.get(backend.id)
        return history is not None and history.is_stalled

    def are_all_stalled(self, backends: Sequence[Backend]) -> bool:
        """Return whether there are backends, and each of them is both stalled and ejected at present."""
        histories = [self._histories.get(backend.id) for backend in backends]
        now = self._clock()
        return bool(histories) and all(
            each and each.is_stalled and each.ejected_until > now for each in histories
        )

    def _forget_old_histories(self, now: float) -> None:
        """Drop the histories without a recent failure, so that deleted pods do not pile up."""
        self._histories = {
            backend_id: history
            for backend_id, history in self._histories.items()
            if now - history.last_failure_at < _FORGET_AFTER_SECONDS
        }
