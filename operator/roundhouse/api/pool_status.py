"""What the operator reports about a pool.

It is also the scheduler's only record of who holds which devices, which the next operator reads.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from roundhouse.api.base import ApiModel
from roundhouse.api.status import Condition, Timestamp

HolderState = Literal["Waiting", "Starting", "Loading", "Ready"]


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


class Holder(_PoolStatusModel):
    endpoint: str
    """As `name@namespace`. It has one entry for each replica."""
    devices: int
    """Over all pods of the replica."""
    nodes: list[str] = []
    """Where the devices are."""
    state: HolderState
    """`Waiting` until its devices are free and its pods made, `Starting` until they are scheduled, then
    `Loading` and `Ready`."""
    seats: list[Seat]
    """One for each pod."""
    queued_at: Timestamp
    """The place in the queue that it goes back to if its pods cannot be scheduled."""
    loading_since: Timestamp | None = None
    """When its devices were free. Absent once it has served the requests that waited."""
    ready_at: Timestamp | None = None
    """When it was first ready; `minResidency` counts from here."""


class Leaver(Seat):
    endpoint: str
    """As `name@namespace`."""


class Waiter(_PoolStatusModel):
    endpoint: str
    """As `name@namespace`."""
    devices: int
    """What one replica needs."""
    since: Timestamp
    """When it joined the queue."""
    reserved: list[str] = []
    """Nodes on which nobody behind it starts."""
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
    """The devices that members' pods hold, stopping ones included."""
    holders: list[Holder] = []
    """The replicas that may run."""
    leaving: list[Leaver] = []
    """Pods that hold devices until they have finished their requests."""
    waiters: list[Waiter] = []
    """Members with held requests and no devices, in the order in which they are served."""
    backoffs: list[Backoff] = []
    """Members whose pods were not scheduled although devices were free."""
    cursor: str | None = None
    """The member that `RoundRobin` evicted last. The next by name goes next."""
    holding: str | None = None
    """The holders in short."""
    waiting: str | None = None
    """In short, the members whose devices are not free yet."""
