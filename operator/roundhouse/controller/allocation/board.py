"""Where the passes over endpoints and over pools leave word for each other."""

from collections.abc import Callable

from roundhouse.controller.allocation.messages import Answer, Claim
from roundhouse.kube.informer import Key

_FILLING_SECONDS = 30


class Board:
    def __init__(
        self, enqueue: Callable[[Key], None], enqueue_pool: Callable[[str], None], now: float
    ) -> None:
        self._enqueue = enqueue
        self._enqueue_pool = enqueue_pool
        self._began = now
        self._claims: dict[Key, tuple[str, Claim | None]] = {}
        self._answers: dict[Key, Answer] = {}

    def is_filling(self, now: float) -> bool:
        """A new leader's pools wait for all their members' claims, but not for ever."""
        return now - self._began < _FILLING_SECONDS

    def post(self, member: Key, pool: str | None, claim: Claim | None) -> bool:
        """With a pool and no claim, it was not admitted. Returns whether that is news."""
        before, after = self._claims.pop(member, None), (pool, claim) if pool else None
        if after:
            self._claims[member] = after
        if claim is None:
            self._answers.pop(member, None)
        if before != after:
            for name, _ in filter(None, (before, after)):
                self._enqueue_pool(name)
        return before != after

    def is_refused(self, member: Key, pool: str) -> bool:
        return self._claims.get(member) == (pool, None)

    def claim_of(self, member: Key, pool_uid: str | None) -> Claim | None:
        _, claim = self._claims.get(member, ("", None))
        return claim if claim and claim.pool_uid == pool_uid else None

    def answer(self, member: Key, answer: Answer) -> None:
        if member in self._claims and self._answers.get(member) != answer:
            self._answers[member] = answer
            self._enqueue(member)

    def answer_to(self, member: Key) -> Answer | None:
        return self._answers.get(member)
