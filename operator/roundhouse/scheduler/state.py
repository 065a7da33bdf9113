"""What the scheduler keeps between decisions, and what it decides. Times are seconds since the epoch.

The stored types have the names of their counterparts in the pool's status (`api/pool_status.py`).
`reporting/status.py` converts between the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from roundhouse.api.pool_status import Wake
from roundhouse.api.status import Reason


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
    slots: tuple[int, ...] = ()
    """In a pool with sharing, the number of each of the seat's devices on the node."""
    share: int | None = None
    """The bytes of its one device that the pod asks for. None if the pod takes whole devices."""
    memory: int = 0
    """In a pool with sharing, the bytes that the pod may use on each of its devices."""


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
    standby_since: float | None = None
    """While the replica's pod returns from standby: when that standby began. None once the pod is awake."""

    @property
    def devices(self) -> int:
        return sum(seat.devices for seat in self.seats)

    @property
    def nodes(self) -> list[str]:
        """The sorted names of the nodes on which the replica has devices."""
        return sorted({seat.node for seat in self.seats if seat.devices})

    @property
    def filled_seats(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.pod]

    @property
    def empty_seats(self) -> list[Seat]:
        return [seat for seat in self.seats if not seat.pod]


@dataclass(frozen=True)
class StopCause:
    """Why the pool itself deletes a pod, as the reason and the message of an Event."""

    reason: Reason
    message: str


@dataclass(frozen=True)
class Leaver:
    """A pod that still has devices but belongs to no holder: it is terminating, or about to be stopped."""

    member: str
    seat: Seat
    cause: StopCause | None = None
    """Set if the pod must be deleted. With None, the member's scale-down stops the pod."""


@dataclass(frozen=True)
class StandbyPod:
    """The pod of a preempted member that keeps its process: it is suspended, or on its way there."""

    member: str
    seat: Seat
    since: float
    """When the member was preempted."""


@dataclass(frozen=True)
class Swap:
    """A record of one member getting devices for which others were evicted."""

    at: float
    member: str
    displaced: tuple[str, ...]
    wake: Wake
    """Whether the member started cold, or resumed from standby."""


@dataclass(frozen=True)
class Waiter:
    """A member in the pool's queue: requests for it wait at a gateway, and it has no devices."""

    member: str
    since: float
    reserved: tuple[str, ...] = ()
    """The nodes, or with sharing the devices, on which nobody behind this waiter gets room."""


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
    standby: tuple[StandbyPod, ...] = ()
    """At most one pod for each member, the longest on standby first."""
    swaps: tuple[Swap, ...] = ()
    """The most recent swaps, the oldest first."""


@dataclass(frozen=True)
class Preemption:
    """A member that loses one or more replicas. Users see it as an `Evicted` Event."""

    victim: str
    preemptor: str | None
    """The member that gets the devices, or None if the pool, a node or a quota has shrunk."""
    message: str


@dataclass(frozen=True)
class Release:
    """An order to lift a pod's scheduling gate and tie the pod to a node."""

    member: str
    pod: str
    node: str
    slots: tuple[int, ...] = ()
    """In a pool with sharing, the slots of the pod's devices. Their placeholders are ready."""
    device_ids: tuple[str, ...] = ()
    """The UUIDs of those devices."""
    share: int = 0
    """The bytes that the pod may use on each of those devices."""
    device_memory: int = 0
    """The whole memory of one of those devices, in bytes, as the device reports it."""


class EngineAction(Enum):
    """A step on a pod's way to standby or back. Each is ordered again until the pod's state shows it done."""

    DRAIN = auto()
    """Take an awake pod out of service, or go on collecting the gateways' acknowledgements of its drain."""
    CANCEL_DRAIN = auto()
    """Put a draining pod back in service. Its engine was never suspended."""
    SUSPEND = auto()
    RESUME = auto()


@dataclass(frozen=True)
class EngineOrder:
    """An order to move a pod towards standby or back. No other start, suspend or resume is in its way."""

    member: str
    pod: str
    action: EngineAction
    node: str
    slots: tuple[int, ...]
    share: int
    """The bytes that the pod may use on each of its devices while it is awake."""


@dataclass(frozen=True, order=True)
class PodToStop:
    """A pod that has lost its seat and is not terminating yet."""

    member: str
    pod: str
    cause: StopCause | None = field(default=None, compare=False)
    """Set if the operator must delete the pod and post an Event. With None, a scale-down stops the pod."""


@dataclass(frozen=True)
class WaitReason:
    """Why a member's first replica cannot start yet."""

    message: str
    never_fits: bool = False
    """Whether the member would not fit even if the pool were empty."""
    not_before: float | None = None
    """When the `minResidency` of the holders that the member waits for ends, if that is known."""
    awaits_node_check: bool = False
    """Whether the member may get room as soon as the pool has checked a node."""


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
    engine_orders: tuple[EngineOrder, ...] = ()
    placeholders: frozenset[tuple[str, int]] = frozenset()
    """The slots that need a placeholder pod, as (node, number)."""
