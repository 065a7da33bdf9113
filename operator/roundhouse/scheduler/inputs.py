"""What the scheduler is told about a pool. Times are seconds since the epoch."""

from dataclasses import dataclass
from typing import Self

from roundhouse.api.durations import duration_seconds
from roundhouse.api.pool import Eviction, PoolSpec

ANYWHERE = ""
"""The name of the only node of a pool that counts its devices without knowing their nodes.

Elastic pools and pools of DRA devices are like that. A pod that needs no device is also placed on this node.
"""


@dataclass(frozen=True)
class Rules:
    """The parts of the pool's spec that the scheduler follows."""

    eviction: Eviction = "LeastRecentlyUsed"
    min_residency: float = 30
    """The seconds for which a replica is safe from preemption, once it is ready."""
    capacity: int | None = None
    """The most devices that members may hold over all nodes. None means no limit."""
    elastic: bool = False
    """Whether the pool grants up to `capacity` devices without looking at nodes, which an autoscaler adds."""

    @classmethod
    def from_spec(cls, spec: PoolSpec) -> Self:
        return cls(
            eviction=spec.eviction,
            min_residency=duration_seconds(spec.min_residency),
            capacity=spec.capacity,
            elastic=spec.elastic,
        )


@dataclass(frozen=True)
class Node:
    """A node that offers the pool's kind of device."""

    name: str
    devices: int
    """All the devices that the node offers."""
    foreign_devices: int = 0
    """How many of those devices are held by pods outside the pool."""
    is_open: bool = True
    """False while the node is cordoned or unreachable: it takes no pod, and its free devices do not count."""


@dataclass(frozen=True)
class PodRequest:
    """What one pod of a replica needs. Within a replica, pods of one `kind` are interchangeable."""

    kind: str
    devices: int
    nodes: frozenset[str]
    """The nodes that the pod's selector, tolerations and volumes allow."""

    def allows(self, node: str) -> bool:
        """Return whether the pod may run on the node with this name."""
        return node == ANYWHERE or node in self.nodes


@dataclass(frozen=True)
class MemberPod:
    """A member's pod that has not ended. A pod is created with a scheduling gate, which the pool lifts."""

    name: str
    kind: str
    """The pod's role in its replica, which matches the `kind` of a `PodRequest`."""
    devices: int
    node: str | None = None
    """The node that the pod is bound to, or was tied to as its gate was lifted. None while it is gated."""
    is_bound: bool = False
    is_terminating: bool = False
    """A terminating pod holds its devices until it is gone, however long its requests take."""
    ready_since: float | None = None
    group: int | None = None
    """The pod's group, if a replica has several pods. A scale-down removes the highest group first."""


@dataclass(frozen=True)
class Member:
    """An endpoint in the pool, with what it asks for and the pods that it has."""

    name: str
    """The endpoint's full name, `name@namespace`."""
    pod_requests: tuple[PodRequest, ...]
    """What each pod of one replica needs. The pods start together or not at all.

    The tuple is empty while the pods are not known. The member then keeps the devices that it has.
    """
    wanted: int
    """How many replicas the member asks for. With 0 it gives all its devices back."""
    waiting_since: float | None = None
    """When the member's oldest queued request arrived. With None, the member may preempt nobody."""
    in_flight: int = 0
    last_used: float | None = None
    priority: int = 0
    pinned: bool = False
    """Whether the member is never preempted."""
    wake_timeout: float = 600
    is_joining: bool = False
    """Whether the member's pods started outside the pool. They keep their devices if the capacity allows."""
    pods: tuple[MemberPod, ...] = ()
    revision: str = ""
    """A new revision ends the member's back-off."""

    @property
    def devices_per_replica(self) -> int:
        return sum(request.devices for request in self.pod_requests)

    @property
    def has_held_requests(self) -> bool:
        """Whether requests for the member wait in a gateway's queue."""
        return self.waiting_since is not None
