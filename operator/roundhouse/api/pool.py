"""The AcceleratorPool."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from roundhouse.api.base import (
    DNS_LABEL,
    ApiModel,
    Count,
    DnsLabel,
    FreeForm,
    ObjectName,
    Quantity,
    Text,
    cel_rules,
)
from roundhouse.api.durations import Duration
from roundhouse.api.endpoint import Priority

Eviction = Literal["LeastRecentlyUsed", "RoundRobin"]
NamespaceOrAll = Annotated[str, StringConstraints(pattern=rf"^(\*|{DNS_LABEL})$", max_length=63)]

_NEEDS_CAPACITY = "an elastic pool needs capacity"
_NEEDS_DEVICES = "a pool shares devices, so its type cannot be cpu"
_NEEDS_KNOWN_NODES = "a pool with sharing holds devices on nodes that exist, so it cannot be elastic"
_GUARANTEE_ABOVE_LIMIT = "guaranteed cannot be above limit"

DeviceAmount = Annotated[float, Field(ge=0, le=1_000_000)]
"""A number of devices, which may be a fraction."""


class PoolAccelerator(ApiModel):
    type: DnsLabel
    """A profile, as in an endpoint. Members that name none take this one."""

    model_config = cel_rules(("self.type != 'cpu'", _NEEDS_DEVICES))

    @model_validator(mode="after")
    def _has_devices(self) -> Self:
        """Refuse the type `cpu`, which has no devices to share."""
        if self.type == "cpu":
            raise ValueError(_NEEDS_DEVICES)
        return self


class Sharing(ApiModel):
    device_memory: Quantity | None = None
    """The memory of one device that members may share. When absent, what each device reports."""
    standby_memory: Quantity | None = None
    """The host memory on each node for models on standby. When absent, no model goes on standby."""


class Quota(ApiModel):
    namespace: DnsLabel
    """The namespace whose members it applies to."""
    guaranteed: DeviceAmount = 0
    """Devices that the namespace gets on demand. Others may borrow them while they are unused."""
    limit: DeviceAmount | None = None
    """The most devices that the namespace holds at once."""

    model_config = cel_rules(
        (
            "!has(self.guaranteed) || !has(self.limit) || self.guaranteed <= self.limit",
            _GUARANTEE_ABOVE_LIMIT,
        )
    )

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        """Refuse a guarantee that the limit would never let the namespace use."""
        if self.limit is not None and self.guaranteed > self.limit:
            raise ValueError(_GUARANTEE_ABOVE_LIMIT)
        return self


class PoolSpec(ApiModel):
    accelerator: PoolAccelerator
    """The devices that it shares."""
    node_selector: dict[str, str] = {}
    """Its nodes; all when empty. Members' pods get this selector."""
    namespaces: Annotated[list[NamespaceOrAll], Field(min_length=1, max_length=1024)]
    """Whose endpoints may join; `"*"` for all."""
    eviction: Eviction = "LeastRecentlyUsed"
    """Who goes when all devices are taken: the model unused for longest (the default), or with `RoundRobin`
    the next in the cycle."""
    min_residency: Duration = "30s"
    """How long a model stays once it is ready, before it can be displaced; 30s when absent."""
    max_priority: Priority = 0
    """The highest `pool.priority` that a member may claim; 0 when absent."""
    allow_pinned: bool = False
    """Whether members may set `pool.pinned`."""
    capacity: Count | None = None
    """The most devices that members hold together. When absent, all that its nodes have free."""
    elastic: bool = False
    """Count on `capacity` devices whatever nodes exist, so that Pending pods call on a node autoscaler."""
    sharing: Sharing | None = None
    """Gives out device memory, so that members can share a device and go on standby. Turning it on or off
    gives the members a new revision."""
    yield_after_idle: Duration | None = None
    """A member that has been idle this long may be displaced by a member of lower priority."""
    quotas: Annotated[
        list[Quota],
        Field(
            max_length=1024,
            json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["namespace"]},
        ),
    ] = []
    """How many devices each namespace is guaranteed, and how many it may hold. Both may be fractions."""

    model_config = cel_rules(
        ("!has(self.elastic) || !self.elastic || has(self.capacity)", _NEEDS_CAPACITY),
        ("!has(self.elastic) || !self.elastic || !has(self.sharing)", _NEEDS_KNOWN_NODES),
    )

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        """Refuse an elastic pool without `capacity` or with `sharing`, and two quotas for one namespace."""
        if self.elastic and self.capacity is None:
            raise ValueError(_NEEDS_CAPACITY)
        if self.elastic and self.sharing:
            raise ValueError(_NEEDS_KNOWN_NODES)
        if len({quota.namespace for quota in self.quotas}) < len(self.quotas):
            raise ValueError("quotas has one namespace twice")
        return self


class PoolMetadata(ApiModel):
    model_config = ConfigDict(extra="ignore")

    name: ObjectName
    uid: Text | None = None
    generation: int = 0


class Pool(ApiModel):
    api_version: Literal["roundhouse.dev/v1alpha1"]
    kind: Literal["AcceleratorPool"]
    metadata: PoolMetadata
    spec: PoolSpec
    status: FreeForm = {}
