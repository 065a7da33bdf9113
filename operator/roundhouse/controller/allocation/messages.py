"""What a member asks of its pool, and what the pool tells it in return.

Both are kept only in memory. How many replicas the member may run must outlast a restart, so that is
recorded in the pool's status and nowhere else.
"""

from dataclasses import dataclass

from roundhouse.api.names import Object
from roundhouse.workloads.multinode.worker_pods import WorkerSet


@dataclass(frozen=True)
class AllocationRequest:
    """The replicas that a member asks its pool for."""

    pool_uid: str
    head_template: Object
    """The pod template of a replica's head."""
    devices: int
    """The devices of the head alone."""
    wanted: int
    """How many replicas the member asks for."""
    priority: int
    pinned: bool
    """True if the pool must never preempt the member."""
    wake_timeout: float
    """How many seconds a client's request may wait for the member to start."""
    is_joining: bool
    """True if the member's pods started outside the pool."""
    workers: tuple[WorkerSet, ...] = ()
    is_bound_by_pool: bool = False
    """True if the pods request no devices, so that a pool with sharing must name them."""
    share: int | None = None
    """The bytes of one device that the head asks for. None if it takes whole devices."""
    can_standby: bool = False
    """True if the member's last pod may be suspended instead of stopped, and may stay so with `wanted` 0.

    False if the revision cannot go on standby, or if the member is to have no pod at all.
    """
    nodes_to_avoid: frozenset[str] = frozenset()
    """The nodes on which the member's pod had a hardware fault. They are used only if no other node fits."""
    devices_to_avoid: frozenset[str] = frozenset()
    """The same for single devices, by their UUIDs. Only a pool with sharing knows which device a pod had."""


@dataclass(frozen=True)
class AllocationResult:
    """Says that the pool has decided on a request, and explains any wait."""

    request: AllocationRequest
    """The request that was decided on. The result says nothing about any other request."""
    nodes: frozenset[str] = frozenset()
    """The nodes that could hold the head. Also empty if the pool does not know its nodes."""
    wait_message: str | None = None
    """Why the member's first replica has no devices yet."""
    never_fits: bool = False
    """True if the pool could not hold one replica even if it were empty."""
    awaits_node_check: bool = False
    """True if the pool cannot tell whether it has room until it has checked a node."""
    refusal: str | None = None
    """Why the pool could not change or delete one of the member's pods."""
    is_stored: bool = True
    """False if the pool could not write its decision to its status. No grant is then no denial."""
