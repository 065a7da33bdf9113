"""What members ask of their pools, and the answers. Kept in memory: only grants must outlast a restart."""

from dataclasses import dataclass

from roundhouse.api.names import Object
from roundhouse.workloads.multinode.worker_pods import WorkerSet


@dataclass(frozen=True)
class Claim:
    pool_uid: str
    pod: Object
    """The template of a replica's head."""
    devices: int
    wanted: int
    priority: int
    pinned: bool
    wake_timeout: float
    is_joining: bool
    workers: tuple[WorkerSet, ...] = ()


@dataclass(frozen=True)
class Answer:
    claim: Claim
    """What it answers. To any other claim it says nothing."""
    granted: int
    nodes: frozenset[str] = frozenset()
    """Those that could hold a replica; empty also where the pool does not know its nodes."""
    wait: str | None = None
    """Why its first replica has no devices yet."""
    never_fits: bool = False
