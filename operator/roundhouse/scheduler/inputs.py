"""What the pool planner is told. Times are seconds since the epoch."""

from dataclasses import dataclass

from roundhouse.api.pool import Eviction

ANYWHERE = ""
"""The one node of a pool whose devices are counted and not located: an elastic one, or one of DRA."""


@dataclass(frozen=True)
class Rules:
    eviction: Eviction = "LeastRecentlyUsed"
    min_residency: float = 30
    capacity: int | None = None
    """A cap on the devices held over all nodes."""
    elastic: bool = False


@dataclass(frozen=True)
class Node:
    name: str
    devices: int
    """All that it offers."""
    foreign: int = 0
    """How many of them pods outside the pool hold."""
    is_open: bool = True
    """False while it is cordoned or unreachable: it takes no new pod, and its free devices do not count."""


@dataclass(frozen=True)
class Part:
    """One pod of a replica. Within one, pods of one `kind` are interchangeable."""

    kind: str
    devices: int
    nodes: frozenset[str]
    """Those that its selector, tolerations and volumes allow."""


@dataclass(frozen=True)
class Pod:
    """A member's pod that has not ended. It is made behind a scheduling gate."""

    name: str
    kind: str
    devices: int
    node: str | None = None
    """Where it is bound, or was released to. None while it is gated."""
    is_bound: bool = False
    is_stopping: bool = False
    """It holds its devices until it is gone, however long its requests take."""
    ready_since: float | None = None
    group: int | None = None
    """Its replica, where that has several pods. The highest goes first."""


@dataclass(frozen=True)
class Member:
    name: str
    """`name@namespace`."""
    parts: tuple[Part, ...]
    """What one replica needs, all or nothing. Empty if that is not known: it then keeps what it has."""
    wanted: int
    """Replicas; 0 gives its grants back."""
    waiting_since: float | None = None
    """When its oldest held request came. Only with one may it displace others."""
    in_flight: int = 0
    last_used: float | None = None
    priority: int = 0
    pinned: bool = False
    wake_timeout: float = 600
    is_joining: bool = False
    """Its pods began outside the pool, and get grants where they are if the cap allows."""
    pods: tuple[Pod, ...] = ()
    revision: str = ""
    """A change of it forgets the member's back-off."""
