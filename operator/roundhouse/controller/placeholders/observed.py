"""What the operator has observed of a pool's placeholders and check pods, node by node."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from roundhouse.api.names import (
    DEVICE_IDS_ANNOTATION,
    DEVICE_MEMORY_ANNOTATION,
    POOL_UID_LABEL,
    RELEASED_TO_ANNOTATION,
    Object,
)
from roundhouse.api.objects import Pod, creation_order
from roundhouse.api.pool import Pool
from roundhouse.controller.placeholders.interface import DeviceError
from roundhouse.controller.placeholders.readings import Reading
from roundhouse.scheduler.inputs import Node, Slot, SlotState
from roundhouse.workloads.placeholders.pods import COMPONENT_LABEL, NODE_ANNOTATION, NODE_CHECK, SLOT_LABEL


@dataclass(frozen=True)
class Placeholder:
    """A placeholder pod. Once the pod has reported its device, the operator records that in annotations."""

    pod: Pod
    is_in_use: bool = False
    """Whether a member's pod that has not ended is bound to the recorded device."""
    reading: Reading | None = None
    """What the pod has reported, until its device is recorded."""
    reading_problem: str | None = None
    """Why the pod's report is of no use, as the end of a sentence about the pod."""
    is_of_earlier_pool: bool = False
    """Whether a deleted pool of the same name owns the pod. Kubernetes then deletes the pod too."""

    @property
    def node(self) -> str:
        return _node_of(self.pod)

    @property
    def slot(self) -> int:
        return self.pod.int_label(SLOT_LABEL)

    @property
    def uuid(self) -> str:
        """The recorded device's UUID, or "" if none is recorded yet."""
        return "".join(self.pod.device_ids)

    @property
    def device_memory(self) -> int:
        """The recorded device's memory in bytes, or 0 if it is not known."""
        value = self.pod.annotations.get(DEVICE_MEMORY_ANNOTATION, "")
        return int(value) if value.isdecimal() else 0

    @property
    def is_ready(self) -> bool:
        """Whether members can be bound to its device. A container that restarts keeps the device."""
        return bool(self.uuid) and self.pod.is_live and not self.is_of_earlier_pool

    @property
    def is_starting(self) -> bool:
        """Whether the pod has not reported a usable device yet. Its start may have failed."""
        return not self.uuid and not self.pod.is_terminating and not self.is_of_earlier_pool

    @property
    def state(self) -> SlotState:
        if self.is_starting:
            return SlotState.STARTING
        return SlotState.READY if self.is_ready else SlotState.LOST


@dataclass(frozen=True)
class ObservedNode:
    """One node of a pool with sharing, with the pool's own pods there."""

    node: Node
    raw: Object
    """The Node object, as the informer keeps it."""
    placeholders: Sequence[Placeholder] = ()
    check_pods: Sequence[Pod] = ()
    refusal: str | None = None
    """Why the API server has just refused to create one of these pods, with the fix."""
    bound_uuids: Collection[str] = ()
    """The node's devices to which members' pods that have not ended are bound."""

    @property
    def uid(self) -> str:
        return str(self.raw["metadata"].get("uid", ""))

    @property
    def taints(self) -> list[Object]:
        """The taints that a pod must tolerate to start there, without those of a cordon or of pressure."""
        taints = self.raw.get("spec", {}).get("taints") or ()
        return [
            taint
            for taint in taints
            if taint["effect"] == "NoSchedule" and not taint["key"].startswith("node.kubernetes.io/")
        ]

    @cached_property
    def by_slot(self) -> Mapping[int, Placeholder]:
        """The placeholder that stands for each slot: the one in use, else a ready one, else the oldest.

        A placeholder that is going away stands for its slot only while members are on its device.
        """
        chosen: dict[int, Placeholder] = {}
        for each in sorted(self.placeholders, key=_precedence):
            if each.is_in_use or each.is_ready or each.is_starting:
                chosen.setdefault(each.slot, each)
        return chosen

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The node's slots as the scheduler sees them, in the order of their numbers."""
        return tuple(
            Slot(number, each.state, each.uuid, device_memory=each.device_memory)
            for number, each in sorted(self.by_slot.items())
        )

    @property
    def ready(self) -> list[Placeholder]:
        return [each for each in self.by_slot.values() if each.is_ready]

    @property
    def starting(self) -> list[Placeholder]:
        return [each for each in self.by_slot.values() if each.is_starting]

    @property
    def unclaimed_devices(self) -> int:
        """The devices that neither a foreign pod nor a placeholder has asked for. It may be negative."""
        claimed = sum(not each.pod.has_ended for each in self.placeholders)
        return self.node.devices - self.node.foreign_devices - claimed


@dataclass(frozen=True)
class PoolPods:
    """The placeholders and check pods of a pool, and of any earlier pool of the same name."""

    placeholders: Sequence[Placeholder] = ()
    check_pods: Sequence[Pod] = ()
    bound_uuids: Mapping[str, set[str]] = field(default_factory=dict)
    """By node, the devices to which members' pods that have not ended are bound."""

    @classmethod
    def parse(
        cls,
        own: Iterable[Object],
        member_pods: Iterable[Object],
        readings: Mapping[str, Reading | DeviceError],
    ) -> Self:
        """Sort the pool's `own` pods by kind. `readings` are the placeholders' first reports, by UID."""
        bound_uuids = _bound_uuids(member_pods)
        placeholders, check_pods = [], []
        for pod in map(Pod.parse, own):
            if pod.label(COMPONENT_LABEL) == NODE_CHECK:
                check_pods.append(pod)
                continue
            result = readings.get(pod.uid)
            placeholder = Placeholder(
                pod,
                is_in_use=any(uuid in bound_uuids.get(_node_of(pod), ()) for uuid in pod.device_ids),
                reading=result if isinstance(result, Reading) else None,
                reading_problem=str(result) if isinstance(result, DeviceError) else None,
            )
            placeholders.append(placeholder)
        return cls(placeholders, check_pods, bound_uuids)

    def on_node(self, pool: Pool, node: Node, raw: Object, refusal: str | None) -> ObservedNode:
        """Return the node with the pool's pods there. `raw` is the Node object.

        The placeholders of an earlier pool of this name count as lost, and hold their devices until they go.
        """
        place = (pool.metadata.uid or "", node.name)
        return ObservedNode(
            node,
            raw,
            placeholders=[
                each if _place_of(each.pod) == place else replace(each, is_of_earlier_pool=True)
                for each in self._placeholders_by_node.get(node.name, ())
            ],
            check_pods=[pod for pod in self.check_pods if _place_of(pod) == place],
            refusal=refusal,
            bound_uuids=self.bound_uuids.get(node.name, ()),
        )

    @cached_property
    def _placeholders_by_node(self) -> Mapping[str, list[Placeholder]]:
        by_node = defaultdict(list)
        for placeholder in self.placeholders:
            by_node[placeholder.node].append(placeholder)
        return by_node


def _bound_uuids(member_pods: Iterable[Object]) -> dict[str, set[str]]:
    """Return, by node, the devices to which pods that have not ended are bound."""
    bound = defaultdict(set)
    for raw in member_pods:
        annotations = raw["metadata"].get("annotations") or {}
        uuids = annotations.get(DEVICE_IDS_ANNOTATION)
        if uuids and raw.get("status", {}).get("phase") not in ("Failed", "Succeeded"):
            node = raw["spec"].get("nodeName") or annotations.get(RELEASED_TO_ANNOTATION, "")
            bound[node].update(uuids.split(","))
    return bound


def _node_of(pod: Pod) -> str:
    """Return the node that a placeholder or check pod is tied to, even before it is scheduled."""
    return pod.annotations.get(NODE_ANNOTATION, "")


def _place_of(pod: Pod) -> tuple[str, str]:
    """Return the UID of the pod's pool, and the pod's node."""
    return pod.label(POOL_UID_LABEL), _node_of(pod)


def _precedence(placeholder: Placeholder) -> tuple[bool, bool, tuple[str, str]]:
    """Return a sort key that puts placeholders in use first, then ready ones, then the oldest."""
    return not placeholder.is_in_use, not placeholder.is_ready, creation_order(placeholder.pod)
