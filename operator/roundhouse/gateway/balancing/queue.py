"""The requests that wait for each model, whose turn it is, and how many may wait."""

import asyncio
import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from roundhouse.gateway.balancing.retry import RETRY_AFTER_SECONDS, Attempts
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import GatewayError, try_later
from roundhouse.gateway.routes import Route


@dataclass(slots=True, eq=False)
class Waiter:
    model: Model
    route: Route
    attempts: Attempts
    key: str
    since: float
    body_bytes: int
    # It found replicas, but they were busy with those who had waited for one.
    latecomer: bool
    # A replica on which it already has a place, or why it gets none.
    verdict: asyncio.Future[Backend | GatewayError]


@dataclass(slots=True)
class Line:
    waiters: list[Waiter] = field(default_factory=list)
    # The same, for each key. The key that was served longest ago is first.
    by_key: dict[str, list[Waiter]] = field(default_factory=dict)
    bytes_by_key: Counter[str] = field(default_factory=Counter)
    # Replicas that a waiter may be passing over.
    doubted: set[str] = field(default_factory=set)
    # By pod UID, and whether the pod is starting.
    checks: dict[tuple[str, bool], asyncio.Task[None]] = field(default_factory=dict)

    def in_turn(self) -> Iterator[Waiter]:
        """One of each key, and then the next of each. They may leave meanwhile."""
        rounds = zip_longest(*map(list, self.by_key.values()))
        return (waiter for waiters in rounds for waiter in waiters if waiter)

    def had_turn(self, key: str) -> None:
        if key in self.by_key:
            self.by_key[key] = self.by_key.pop(key)


class Lines:
    """A model gets more only while it has less than is still free, so others always find some."""

    def __init__(self, most_requests: int, most_bytes: int) -> None:
        self.by_model: dict[str, Line] = {}
        self._most_requests, self._most_bytes = most_requests, most_bytes
        self._requests = self._bytes = 0

    def room_for(self, model: Model, key: str, body_bytes: int) -> tuple[Waiter, GatewayError] | None:
        """In a full line, the key with most gives up its newest for one with less. Else this raises."""
        line = self.by_model.get(model.full_name) or Line()
        if len(line.waiters) >= self._most_requests - self._requests:
            limit = f"{self._most_requests} held requests"
            held, more = Counter({name: len(waiters) for name, waiters in line.by_key.items()}), 1
        elif line.bytes_by_key.total() >= self._most_bytes - self._bytes:
            limit, held, more = f"{self._most_bytes} bytes", line.bytes_by_key, body_bytes
        else:
            return None
        message = (
            f"The model {model.shown_name} cannot answer yet, and the {len(line.waiters)} requests that wait "
            f"for it fill its share of this gateway's {limit}. {model.diagnosis}"
        )
        refusal = try_later(429, "queue_full", message.rstrip(), seconds=RETRY_AFTER_SECONDS)
        for greediest, most in held.most_common(1):
            if most > held[key] + more:
                return line.by_key[greediest][-1], refusal
        raise refusal

    def join(self, waiter: Waiter) -> Line:
        line = self.by_model.setdefault(waiter.model.full_name, Line())
        for waiters in (line.waiters, line.by_key.setdefault(waiter.key, [])):
            bisect.insort(waiters, waiter, key=lambda each: each.since)
        line.doubted.update(waiter.attempts.doubted)
        self._count(line, waiter, 1)
        return line

    def leave(self, waiter: Waiter) -> Line:
        line = self.by_model[waiter.model.full_name]
        line.waiters.remove(waiter)
        line.by_key[waiter.key].remove(waiter)
        self._count(line, waiter, -1)
        if not line.by_key[waiter.key]:
            del line.by_key[waiter.key], line.bytes_by_key[waiter.key]
        if not line.waiters:
            del self.by_model[waiter.model.full_name]
        return line

    def _count(self, line: Line, waiter: Waiter, sign: int) -> None:
        self._requests += sign
        self._bytes += sign * waiter.body_bytes
        line.bytes_by_key[waiter.key] += sign * waiter.body_bytes
