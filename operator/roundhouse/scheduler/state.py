"""What the scheduler keeps between decisions, and what it decides. Times are seconds since the epoch.

The stored types have the names of their counterparts in the pool's status (`api/pool_status.py`).
`status.py` converts between the two.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


def round_timestamp(timestamp: float) -> float:
    """Round to the milliseconds that the status stores, so that a restarted operator decides the same."""
    return round(timestamp, 3)


@dataclass(frozen=True)
class Seat:
    """The devices on one node that are assigned to one pod. The seat is empty until it has its pod."""

    kind: str
    """The role in the replica of the pod that the seat is for, such as the head."""
    devices: int
    node: str
    pod: str | None = None
    """The name of the seat's pod, or None while the seat is empty.

    It is set with the decision to lift the pod's scheduling gate. From then on the devices count as used,
    even if the pod still looks gated.
    """
    unbound_since: float | None = None
    """Since when the released pod has waited for Kubernetes' scheduler to bind it."""


def devices_by_node(seats: Iterable[Seat]) -> Counter[str]:
    """Return how many devices the seats take on each node. Seats without devices add no node."""
    devices: Counter[str] = Counter()
    for seat in seats:
        if seat.devices:
            devices[seat.node] += seat.devices
    return devices


@dataclass(frozen=True)
class Holder:
    """One replica that has been granted devices. A member has one holder for each replica that may run."""

    member: str
    seats: tuple[Seat, ...]
    queued_at: float
    """When the member joined the queue. The member returns to that place if the replica cannot start."""
    loading_since: float | None = None
    """When the devices became free. None again once the replica is ready and has served the held requests."""
    ready_at: float | None = None
    """When the replica was first ready. `minResidency` counts from here, so flapping cannot prolong it."""

    @property
    def devices(self) -> int:
        return sum(seat.devices for seat in self.seats)

    @property
    def nodes(self) -> list[str]:
        """The sorted names of the nodes on which the replica has devices."""
        return sorted(devices_by_node(self.seats))

    @property
    def filled_seats(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.pod]

    @property
    def empty_seats(self) -> list[Seat]:
        return [seat for seat in self.seats if not seat.pod]


@dataclass(frozen=True)
class Leaver:
    """A pod that still has devices but belongs to no holder: it is terminating, or about to be stopped."""

    member: str
    seat: Seat


@dataclass(frozen=True)
class Waiter:
    """A member in the pool's queue: requests for it wait at a gateway, and it has no devices."""

    member: str
    since: float
    reserved: tuple[str, ...] = ()
    """The nodes on which nobody behind this waiter gets devices."""


@dataclass(frozen=True)
class Backoff:
    """The back-off of a member whose pod Kubernetes' scheduler did not bind, although devices were free."""

    member: str
    revision: str
    failures: int
    nodes: tuple[str, ...]
    """The nodes on which the pod was not bound, the latest last."""
    retry_at: float
    """Until this time the member is granted no devices."""
    evict_at: float
    """Until this time the member takes only free devices on those nodes, and preempts nobody there."""


@dataclass(frozen=True)
class PoolState:
    """Everything that the next decision needs from the last one. It is stored in the pool's status."""

    holders: tuple[Holder, ...] = ()
    leavers: tuple[Leaver, ...] = ()
    waiters: tuple[Waiter, ...] = ()
    """The queue, in the order in which it is served."""
    backoffs: tuple[Backoff, ...] = ()
    cursor: str = ""
    """The last member that the RoundRobin policy preempted."""


@dataclass(frozen=True)
class Preemption:
    """A member that loses one or more replicas. Users see it as an `Evicted` Event."""

    victim: str
    preemptor: str | None
    """The member that gets the devices, or None if the pool or a node has shrunk."""
    message: str


@dataclass(frozen=True)
class Release:
    """An order to lift a pod's scheduling gate and tie the pod to a node."""

    member: str
    pod: str
    node: str


@dataclass(frozen=True, order=True)
class PodToStop:
    """A pod that has lost its seat and is not terminating yet."""

    member: str
    pod: str


@dataclass(frozen=True)
class WaitReason:
    """Why a member's first replica cannot start yet."""

    message: str
    never_fits: bool = False
    """Whether the member would not fit even if the pool were empty."""
    not_before: float | None = None
    """When the `minResidency` of the holders that the member waits for ends, if that is known."""


@dataclass(frozen=True)
class Decision:
    """The scheduler's result: the state to store, and then the actions to take."""

    state: PoolState
    preemptions: tuple[Preemption, ...] = ()
    releases: tuple[Release, ...] = ()
    pods_to_stop: tuple[PodToStop, ...] = ()
    wait_reasons: Mapping[str, WaitReason] = field(default_factory=dict)
    """Why each waiting member cannot start, by the member's name."""
    recheck_at: float | None = None
    """The next time at which the decision or the status may change with no change in the cluster."""
