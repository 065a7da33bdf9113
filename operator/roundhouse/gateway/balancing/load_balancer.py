"""Choose a replica: a conversation's own unless that is overloaded, or else the least busy."""

import random
import zlib
from collections import Counter
from collections.abc import Sequence

from roundhouse.gateway.balancing.outlier_detection import Ejections
from roundhouse.gateway.discovery.table import Backend

# Overloaded is above the mean by both. Engines batch, so a few more requests cost less than a cache miss.
LOAD_FACTOR = 1.25
LOAD_SLACK = 2
_MIXER = 0x9E3779B97F4A7C15


class Balancer:
    """Counts live apart from the table, so they outlast its rebuilds and a pod's removal from it."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self.in_flight: Counter[str] = Counter()
        self.ejections = Ejections()
        self._rng = rng or random.Random()

    def with_room(self, backends: Sequence[Backend]) -> list[Backend]:
        return [
            backend
            for backend in self.ejections.usable(backends)
            if not (most := backend.capacity) or self.in_flight[backend.id] < most
        ]

    def choose(self, backends: Sequence[Backend], conversation: int | None = None) -> Backend:
        if len(backends) == 1:
            return backends[0]
        loads = [self.in_flight.get(backend.id, 0) for backend in backends]
        if conversation is not None:
            mean = sum(loads) / len(loads)
            most = max(mean * LOAD_FACTOR, mean + LOAD_SLACK)
            bearable = [backend for backend, load in zip(backends, loads, strict=True) if load <= most]
            return max(bearable, key=lambda backend: _attraction(conversation, backend.id))
        fewest = min(loads)
        # Ties fall at random, or every gateway replica would favour the same pod.
        return self._rng.choice([each for each, load in zip(backends, loads, strict=True) if load == fewest])

    def acquire(self, backends: Sequence[Backend], conversation: int | None = None) -> Backend:
        chosen = self.choose(backends, conversation)
        self.in_flight[chosen.id] += 1
        return chosen

    def release(self, backend: Backend) -> None:
        self.in_flight[backend.id] -= 1
        if not self.in_flight[backend.id]:
            del self.in_flight[backend.id]


def _attraction(conversation: int, backend_id: str) -> int:
    """Rendezvous hashing: a replica that comes or goes changes no other pair's number."""
    mixed = (zlib.crc32(backend_id.encode()) << 32 | conversation) * _MIXER % 2**64
    return (mixed ^ mixed >> 32) * _MIXER % 2**64
