"""What the operator reports about a pool.

It is also the scheduler's only record of who holds which devices, which the next operator reads.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from roundhouse.api.base import ApiModel
from roundhouse.api.status import Condition, Timestamp

HolderState = Literal["Waiting", "Starting", "Loading", "Resuming", "Ready"]
DeviceState = Literal["Starting", "Ready", "Lost"]
Wake = Literal["Cold", "Standby"]
Bytes = Annotated[int, Field(ge=0, json_schema_extra={"format": "int64"})]


class _PoolStatusModel(ApiModel):
    # Unknown fields are ignored, so that an operator that was downgraded can still read who holds devices.
    model_config = ConfigDict(validate_by_name=True, extra="ignore")


class Seat(_PoolStatusModel):
    kind: str
    """The pod's role in its replica."""
    devices: Annotated[int, Field(ge=0)]
    """The devices that the pod takes."""
    node: str = ""
    """Where. Absent when that is left to the scheduler."""
    pod: str | None = None
    """The pod, once its scheduling gate may be lifted. A worker's has the start of its UID too."""
    unbound_since: Timestamp | None = None
    """Since when the pod has waited for the scheduler."""
    slots: list[int] | None = None
    """With `sharing`: which of the node's devices, as in `devices`."""
    share: Bytes | None = None
    """The bytes of one device that the pod asks for. Absent when it takes whole devices."""
    memory: Bytes | None = None
    """With `sharing`: the bytes that the pod may use on each of its devices while it is awake."""


class Holder(_PoolStatusModel):
    endpoint: str
    """As `name@namespace`. It has one entry for each replica."""
    devices: int
    """Over all pods of the replica."""
    nodes: list[str] = []
    """Where the devices are."""
    state: HolderState
    """`Waiting` until its devices are free and its pods made, `Starting` until they are scheduled, then
    `Loading` and `Ready`. `Resuming` while its pod returns from standby."""
    seats: list[Seat]
    """One for each pod."""
    queued_at: Timestamp
    """The place in the queue that it goes back to if its pods cannot be scheduled."""
    loading_since: Timestamp | None = None
    """When its devices were free. Absent once it has served the requests that waited."""
    ready_at: Timestamp | None = None
    """When it was first ready; `minResidency` counts from here."""
    standby_since: Timestamp | None = None
    """While it is `Resuming`: when its pod had been displaced."""


class Leaver(Seat):
    endpoint: str
    """As `name@namespace`."""
    reason: str | None = None
    """Why the pool deletes the pod. Absent when its endpoint scales down."""
    message: str | None = None
    """The same in words."""


class StandbyPod(Seat):
    endpoint: str
    """As `name@namespace`."""
    since: Timestamp
    """When it was displaced. The pod's `engine-state` label says whether it is suspended yet."""
    remainder: Bytes = 0
    """The bytes that it keeps on each of its devices while it is suspended."""
    host_memory: Bytes = 0
    """The bytes of the node's `standbyMemory` that it takes."""


class Device(_PoolStatusModel):
    node: str
    """The node that has the device."""
    slot: int
    """Its number on that node, counted from 0."""
    state: DeviceState
    """The state of the placeholder pod that holds it."""
    uuid: str | None = None
    """As its placeholder reported it."""
    memory: Bytes = 0
    """The bytes that members may share."""
    used: Bytes = 0
    """The bytes that are given out: the holders' shares, and the remainders of members on standby."""


class CheckedNode(_PoolStatusModel):
    name: str
    """The node's name."""
    device_memory: Bytes = 0
    """The bytes that its smallest device reports."""
    problem: str | None = None
    """Why it is left out, and the fix. Absent when it passed the check."""
    placeholder_problem: str | None = None
    """Why it refuses a further placeholder pod, and the fix. The devices that the pool holds stay in use."""
    checked_at: Timestamp
    """When the check ended."""
    fingerprint: str = ""
    """Identifies what was checked. The node is checked again when that changes."""
    standby_memory_used: Bytes = 0
    """The bytes of `standbyMemory` that members' pods take."""


class Swap(_PoolStatusModel):
    at: Timestamp
    """When it was decided."""
    endpoint: str
    """The member that got the devices, as `name@namespace`."""
    displaced: list[str]
    """The members that gave them up."""
    wake: Wake
    """Whether the member that got the devices starts cold, or resumes from standby."""


class Waiter(_PoolStatusModel):
    endpoint: str
    """As `name@namespace`."""
    devices: int
    """What one replica needs."""
    since: Timestamp
    """When it joined the queue."""
    reserved: list[str] = []
    """Nodes on which nobody behind it starts. With `sharing` they are devices, as `node/slot`."""
    message: str = ""
    """Whom it waits for, and why."""


class Backoff(_PoolStatusModel):
    endpoint: str
    """As `name@namespace`."""
    revision: str = ""
    """The revision whose pod was not scheduled. Another ends the back-off."""
    failures: Annotated[int, Field(ge=0)]
    """How often in a row."""
    nodes: list[str] = []
    """Where, the latest last."""
    retry_at: Timestamp
    """When it is tried again."""
    evict_at: Timestamp
    """Until when it takes only free devices on those nodes."""


class PoolStatus(_PoolStatusModel):
    observed_generation: int | None = None
    """The generation of the spec that this status speaks of."""
    conditions: Annotated[
        list[Condition],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = []
    """`Ready` and `Degraded`."""
    capacity: int | None = None
    """The devices that members can have: what its nodes offer less what other pods hold, up to
    `spec.capacity`."""
    used: int | None = None
    """The devices that members' pods hold, stopping ones included. A shared device counts once."""
    holders: list[Holder] = []
    """The replicas that may run."""
    leaving: list[Leaver] = []
    """Pods that hold devices until they have finished their requests."""
    standby: list[StandbyPod] = []
    """Displaced members that keep their pod, the longest on standby first."""
    waiters: list[Waiter] = []
    """Members with held requests and no devices, in the order in which they are served."""
    backoffs: list[Backoff] = []
    """Members whose pods were not scheduled although devices were free."""
    devices: list[Device] = []
    """With `sharing`: the devices that the pool holds."""
    nodes: list[CheckedNode] = []
    """With `sharing`: the nodes that have been checked."""
    swaps: list[Swap] = []
    """The most recent swaps, the oldest first."""
    cursor: str | None = None
    """The member that `RoundRobin` evicted last. The next by name goes next."""
    holding: str | None = None
    """The holders in short."""
    waiting: str | None = None
    """In short, the members whose devices are not free yet."""
