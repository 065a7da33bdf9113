"""Compares a shared device's real free memory with what its pods account for. Nothing here does I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from roundhouse.api.objects import Pod
from roundhouse.api.standby import EngineState
from roundhouse.scheduler.inputs import Node, Rules, SlotState
from roundhouse.workloads.standby_pods import standby_of

# Engines leave a margin in their shares, and even an idle device has a little of its memory taken.
_TOLERATED_FRACTION = 0.05


@dataclass(frozen=True)
class HeldDevice:
    """A device that a pool with sharing holds."""

    pool: str
    node: str
    slot: int
    uuid: str
    memory: int
    """The bytes that members may share."""


def held_devices(pool: str, rules: Rules, nodes: Iterable[Node]) -> dict[str, HeldDevice]:
    """Return the devices whose placeholders are ready, by their UUIDs."""
    devices = {}
    limit = rules.sharing.device_memory if rules.sharing else None
    for node in nodes:
        reported = node.check.device_memory if node.check else 0
        memory = min(filter(None, (limit, reported)), default=0)
        for slot in node.slots:
            if slot.state is SlotState.READY:
                devices[slot.uuid] = HeldDevice(pool, node.name, slot.number, slot.uuid, memory)
    return devices


def tolerance(needed: int) -> int:
    """Return by how many bytes a device may be short of `needed`, and still count as having room."""
    return int(needed * _TOLERATED_FRACTION)


def is_suspended(pod: Pod) -> bool:
    return pod.engine_state is EngineState.SUSPENDED


def unaccounted_memory(device: HeldDevice, pods: Sequence[Pod], free: int) -> int:
    """Return the bytes that are neither `free` nor given to the `pods` on the device.

    The result is too low by as much as the pods leave unused of their shares.
    """
    return max(device.memory - free - sum(map(_accounted_memory, pods)), 0)


def _accounted_memory(pod: Pod) -> int:
    """Return the bytes charged to the pod on each device: its share, or its remainder if suspended."""
    standby = standby_of(pod.raw)
    if standby and is_suspended(pod):
        return standby.remainder(len(pod.device_ids))
    return pod.share or 0
