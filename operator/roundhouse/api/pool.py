"""The AcceleratorPool."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from roundhouse.api.base import DNS_LABEL, ApiModel, Count, DnsLabel, FreeForm, ObjectName, Text, cel_rules
from roundhouse.api.durations import Duration
from roundhouse.api.endpoint import Priority

Eviction = Literal["LeastRecentlyUsed", "RoundRobin"]
NamespaceOrAll = Annotated[str, StringConstraints(pattern=rf"^(\*|{DNS_LABEL})$", max_length=63)]

_NEEDS_CAPACITY = "an elastic pool needs capacity"
_NEEDS_DEVICES = "a pool shares devices, so its type cannot be cpu"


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

    model_config = cel_rules(("!has(self.elastic) || !self.elastic || has(self.capacity)", _NEEDS_CAPACITY))

    @model_validator(mode="after")
    def _require_capacity_if_elastic(self) -> Self:
        """Refuse an elastic pool that has no `capacity`."""
        if self.elastic and self.capacity is None:
            raise ValueError(_NEEDS_CAPACITY)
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
