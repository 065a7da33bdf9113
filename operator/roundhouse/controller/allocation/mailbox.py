"""The mailbox through which the endpoints' reconciler and the pools' reconciler talk to each other."""

from collections.abc import Callable
from typing import NamedTuple

from roundhouse.controller.allocation.messages import AllocationRequest, AllocationResult
from roundhouse.kube.informer import Key

_WARM_UP_SECONDS = 30


class _Entry(NamedTuple):
    pool: str
    request: AllocationRequest | None
    """None if the endpoint names the pool, but may not join it."""


class AllocationMailbox:
    """Holds each member's latest allocation request and result.

    A changed request queues the pool for a reconcile, and a changed result queues the member.
    """

    def __init__(
        self, enqueue_endpoint: Callable[[Key], None], enqueue_pool: Callable[[str], None], now: float
    ) -> None:
        self._enqueue_endpoint = enqueue_endpoint
        self._enqueue_pool = enqueue_pool
        self._created_at = now
        self._entries: dict[Key, _Entry] = {}
        self._results: dict[Key, AllocationResult] = {}

    def is_warming_up(self, now: float) -> bool:
        """Return whether this operator became the leader less than `_WARM_UP_SECONDS` ago.

        The mailbox starts empty, so during that time a pool waits until all its members have made a
        request.
        """
        return now - self._created_at < _WARM_UP_SECONDS

    def set_request(self, member: Key, pool: str | None, request: AllocationRequest | None) -> bool:
        """Record the endpoint's request to a pool. If that is a change, queue the pool and return True.

        `pool` is None for an endpoint that names no pool or was deleted. `request` alone is None for an
        endpoint that names a pool but may not join it.
        """
        before = self._entries.pop(member, None)
        after = _Entry(pool, request) if pool else None
        if after:
            self._entries[member] = after
        if request is None:
            self._results.pop(member, None)
        if before == after:
            return False
        for entry in (before, after):
            if entry:
                self._enqueue_pool(entry.pool)
        return True

    def is_refused(self, member: Key, pool: str) -> bool:
        """Return whether the endpoint names this pool, but may not join it."""
        return self._entries.get(member) == _Entry(pool, None)

    def forget_refusals(self, pool: str) -> None:
        """Have the endpoints that could not join this pool ask again, because the pool is a new one."""
        for member in list(self._entries):
            if self.is_refused(member, pool):
                del self._entries[member]
                self._enqueue_endpoint(member)

    def request_of(self, member: Key, pool_uid: str | None) -> AllocationRequest | None:
        """Return the member's request if it was made to the pool with this UID, or else None."""
        entry = self._entries.get(member)
        if entry and entry.request and entry.request.pool_uid == pool_uid:
            return entry.request
        return None

    def set_result(self, member: Key, result: AllocationResult) -> None:
        """Record the pool's result for the member, and queue the member if the result has changed."""
        if member in self._entries and self._results.get(member) != result:
            self._results[member] = result
            self._enqueue_endpoint(member)

    def result_for(self, member: Key) -> AllocationResult | None:
        """Return the pool's latest result for the member, which may be for an earlier request."""
        return self._results.get(member)

    def notify(self, member: Key) -> None:
        """Queue the member, so that it reads the pool's status again."""
        self._enqueue_endpoint(member)
