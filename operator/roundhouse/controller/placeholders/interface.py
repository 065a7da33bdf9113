"""How a pool with sharing gets hold of devices. The pool's reconciler knows nothing else of placeholders."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.node_checks import NodeCheck
from roundhouse.api.objects import Pod
from roundhouse.api.pool import Pool


class DeviceError(RoundhouseError):
    """A device could not be read. The message says why, for an Event or a condition."""


class Slot(NamedTuple):
    """One device as a pool counts it. Which of the node's devices it is becomes known once it is held."""

    node: str
    number: int


@dataclass(frozen=True)
class Device:
    """A device that is held for a pool, so that members can be bound to it."""

    uuid: str
    memory: int
    """Its whole memory in bytes. If the device does not say, this is `sharing.deviceMemory`."""


@dataclass(frozen=True)
class PoolDevices:
    """What is known of one pool's nodes and devices."""

    checks: Mapping[str, NodeCheck] = field(default_factory=dict)
    """By node, the result of its check, for the pool's status. A node that is not checked yet has none."""
    memory: Mapping[str, int] = field(default_factory=dict)
    """For each node that has passed, the bytes that members may share on each of its devices."""
    held: Mapping[Slot, Device] = field(default_factory=dict)
    """The devices that members can be bound to. A slot that was asked for and is missing is on its way."""

    def can_hold_more(self, node: str) -> bool:
        """Return whether further devices of the node can be held. If not, only those in `held` are usable."""
        return node in self.memory and self.checks[node].retry_at is None

    def slots_of(self, pod: Pod) -> tuple[Slot, ...] | None:
        """Return the slots of the devices that the pod is bound to, or None if any is not held any more.

        A pod that has lost a device never gets it back, and must be stopped.
        """
        slots = {device.uuid: slot for slot, device in self.held.items()}
        if not slots.keys() >= set(pod.device_ids):
            return None
        return tuple(slots[uuid] for uuid in pod.device_ids)


class DeviceHolder(Protocol):
    """Keeps devices from Kubernetes' other pods. It queues a pool whenever `observe` has news for it."""

    def observe(self, pool: Pool) -> PoolDevices:
        """Return what is known of the pool's nodes and devices. It is empty for a pool without sharing."""

    async def hold(
        self, pool: Pool, observed: PoolDevices, slots: Collection[Slot], member_nodes: Collection[str]
    ) -> None:
        """Hold these slots, give up the others once their pods have exited, and run the checks that are due.

        Call it after `observed.checks` are stored in the pool's status. It waits for no pod to start.
        `member_nodes` are the nodes that some member may use, which are checked even if they have taints.
        """

    async def release(self, pool_name: str) -> None:
        """Stop the pods on the devices of a pool that was deleted, and then give the devices up."""

    async def free_memory(self, device: Device) -> int | None:
        """Return the device's free bytes at this moment, or None if it does not say. Raises a DeviceError."""
