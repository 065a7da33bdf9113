"""What the pool planner remembers, and what it decides. Times are seconds since the epoch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Seat:
    """The devices for one pod."""

    kind: str
    devices: int
    node: str
    pod: str | None = None
    """Set when a pod is released to it, so that a view which still shows the pod gated books it anyway."""
    unbound_since: float | None = None


@dataclass(frozen=True)
class Grant:
    """The right to run one replica."""

    member: str
    seats: tuple[Seat, ...]
    queued_at: float
    """The place that the member goes back to if this comes to nothing."""
    loading_since: float | None = None
    """From when its devices were free, until it is ready and has served those who waited."""
    ready_at: float | None = None
    """When it was first ready. Residency counts from here, so a flapping pod cannot prolong it."""

    @property
    def devices(self) -> int:
        return sum(seat.devices for seat in self.seats)

    @property
    def nodes(self) -> list[str]:
        return sorted({seat.node for seat in self.seats if seat.devices})


@dataclass(frozen=True)
class Leaver:
    """A pod that holds devices under no grant: it is stopping, or is about to be stopped."""

    member: str
    seat: Seat


@dataclass(frozen=True)
class Place:
    member: str
    since: float
    reserved: tuple[str, ...] = ()
    """Nodes on which nobody behind it gets a grant."""


@dataclass(frozen=True)
class Setback:
    """The back-off of a member whose pod the scheduler did not place."""

    member: str
    revision: str
    failures: int
    nodes: tuple[str, ...]
    """Where it failed, the latest last."""
    retry_at: float
    evict_at: float
    """Until then it takes only free devices on those nodes."""


@dataclass(frozen=True)
class Ledger:
    """All that a successor needs."""

    grants: tuple[Grant, ...] = ()
    leavers: tuple[Leaver, ...] = ()
    queue: tuple[Place, ...] = ()
    setbacks: tuple[Setback, ...] = ()
    cursor: str = ""
    """The last member that RoundRobin evicted."""


@dataclass(frozen=True)
class Displacement:
    victim: str
    newcomer: str | None
    """None when the pool or a node has shrunk."""
    message: str


@dataclass(frozen=True)
class Release:
    member: str
    pod: str
    node: str


@dataclass(frozen=True)
class Doomed:
    member: str
    pod: str


@dataclass(frozen=True)
class Wait:
    message: str
    never_fits: bool = False
    not_before: float | None = None
    """When the residency of those it waits for ends, if that is known."""


@dataclass(frozen=True)
class Decision:
    ledger: Ledger
    evictions: tuple[Displacement, ...] = ()
    releases: tuple[Release, ...] = ()
    doomed: tuple[Doomed, ...] = ()
    waits: dict[str, Wait] = field(default_factory=dict)
    recheck_at: float | None = None
    """When time alone may change the decision or the status."""
