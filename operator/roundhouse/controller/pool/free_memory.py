"""Reads a shared device's real free memory before a pod starts or resumes there.

A device is *short* if it has less free memory than the pod needs. If it stays short, the first suspects are
the pods that were suspended there since its memory last added up. They lose their standby. If that does not
help, the missing memory is reported to the scheduler as *foreign*, which means taken by no member. No further
member is then evicted for that memory, and the device is polled until the memory is free again.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from roundhouse.api.names import SUSPENSION_ANNOTATION
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import format_quantity
from roundhouse.controller import clock
from roundhouse.controller.background import BackgroundTasks
from roundhouse.controller.placeholders.interface import DeviceError, DeviceHolder
from roundhouse.controller.pool.device_accounts import (
    HeldDevice,
    is_suspended,
    tolerance,
    unaccounted_memory,
)
from roundhouse.scheduler.inputs import Node

SHORT_SECONDS = 10
"""How long a device may be short. A driver frees the memory of an ended process only after a moment."""
_FIRST_PAUSE_SECONDS = 0.01
_MAX_PAUSE_SECONDS = 0.5
_WATCH_SECONDS = 5
_MASKED_SECONDS = 300


@dataclass
class _Shortage:
    """A device that has stayed too full, and the task that watches it."""

    device: HeldDevice
    foreign_memory: int
    watch: asyncio.Task[None]


@dataclass(frozen=True)
class _Start:
    """The check of a gated pod's devices. Its task ends once they have room, or have stayed short."""

    pool: str
    devices: tuple[HeldDevice, ...]
    task: asyncio.Task[None]
    has_room: bool = False


class FreeMemory:
    """Checks devices in background tasks, and queues a device's pool when it has news.

    `pods_on` returns the pods that are bound to any of the given UUIDs and have not ended.
    """

    def __init__(
        self,
        holder: DeviceHolder,
        pods_on: Callable[[Collection[str]], list[Pod]],
        background: BackgroundTasks,
        enqueue_pool: Callable[[str], None],
    ) -> None:
        self._holder = holder
        self._pods_on = pods_on
        self._background = background
        self._enqueue_pool = enqueue_pool
        self._starts: dict[str, _Start] = {}
        """By the pod's UID."""
        self._shortages: dict[str, _Shortage] = {}
        """By the device's UUID."""
        self._trusted: dict[HeldDevice, set[str]] = {}
        """For each device, the ids of the suspensions that are known to have freed their memory."""
        self._suspects: dict[HeldDevice, dict[str, str]] = {}
        """For each device, the pods that are blamed for its last shortage, each with a message, by UID."""
        self._warnings: dict[str, list[str]] = {}
        """By pool."""

    def with_foreign_memory(self, nodes: Sequence[Node]) -> list[Node]:
        """Return the nodes, with the memory that was found missing entered in each device's slot."""
        if not self._shortages:
            return list(nodes)
        missing = {uuid: shortage.foreign_memory for uuid, shortage in self._shortages.items()}
        return [
            replace(node, slots=tuple(replace(s, foreign_memory=missing.get(s.uuid, 0)) for s in node.slots))
            for node in nodes
        ]

    def short_slots(self, pool: str) -> set[tuple[str, int]]:
        """Return the node and slot of each of the pool's devices that is too full.

        The pool must keep holding them. Otherwise the device plugin could hand them out again in new slots.
        """
        devices = (shortage.device for shortage in self._shortages.values())
        return {(device.node, device.slot) for device in devices if device.pool == pool}

    def failure_of(self, pod: Pod) -> str | None:
        """Return why the pod must lose its standby, if it is blamed for a shortage."""
        return next((blamed[pod.uid] for blamed in self._suspects.values() if pod.uid in blamed), None)

    def take_warnings(self, pool: str) -> list[str]:
        """Return a message for each of the pool's devices that could not be read since the last call."""
        return self._warnings.pop(pool, [])

    def keep_only(self, pool: str, devices: Mapping[str, HeldDevice], gated_pods: Collection[str]) -> None:
        """Forget the pool's devices and gated pods, except for these. The pods are given by their UIDs."""
        for uid, start in list(self._starts.items()):
            if start.pool == pool and uid not in gated_pods:
                self._starts.pop(uid).task.cancel()
        for uuid, shortage in list(self._shortages.items()):
            if shortage.device.pool == pool and shortage.device != devices.get(uuid):
                self._shortages.pop(uuid).watch.cancel()
        for by_device in (self._trusted, self._suspects):
            for device in list(by_device):
                if device.pool == pool and device != devices.get(device.uuid):
                    del by_device[device]

    def may_start(self, pod: Pod, devices: Sequence[HeldDevice], needed: int) -> bool:
        """Return whether each device was found to have `needed` bytes free for this gated pod.

        The first call begins the check and returns False. The pool is queued once the check has ended.
        """
        start = self._starts.get(pod.uid)
        if start and start.devices == tuple(devices):
            return start.has_room
        if start:
            start.task.cancel()
        task = self._background.start_essential(self._check_start(pod.uid, devices, needed))
        self._starts[pod.uid] = _Start(devices[0].pool, tuple(devices), task)
        return False

    async def wait_for_room(self, devices: Sequence[HeldDevice], needed: int) -> bool:
        """Return True as soon as each device has `needed` bytes free, or False if any of them stays short."""
        return all(await asyncio.gather(*(self._wait_for_room_on(device, needed) for device in devices)))

    async def _check_start(self, pod_uid: str, devices: Sequence[HeldDevice], needed: int) -> None:
        """Record that the pod's devices have room. If they have none, the next `may_start` checks again."""
        has_room = await self.wait_for_room(devices, needed)
        start = self._starts.pop(pod_uid)
        if has_room:
            self._starts[pod_uid] = replace(start, has_room=True)
        self._enqueue_pool(start.pool)

    async def _wait_for_room_on(self, device: HeldDevice, needed: int) -> bool:
        """Read the device until it has room. After `SHORT_SECONDS`, act on the shortage and return False."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + SHORT_SECONDS
        pause = _FIRST_PAUSE_SECONDS
        while True:
            reading = await self._read(device)
            if not isinstance(reading, DeviceError) and reading >= needed - tolerance(needed):
                self._trust_suspended_pods(device, reading, needed)
                return True
            if loop.time() >= deadline:
                self._act_on_shortage(device, reading, needed)
                return False
            await asyncio.sleep(pause)
            pause = min(pause * 2, _MAX_PAUSE_SECONDS)

    async def _read(self, device: HeldDevice) -> int | DeviceError:
        """Return the device's free bytes, or the error that prevented reading them.

        A device that does not report its free memory counts as completely free.
        """
        try:
            free = await self._holder.free_memory(device.node, device.uuid)
        except DeviceError as error:
            return error
        return device.memory if free is None else free

    def _trust_suspended_pods(self, device: HeldDevice, free: int, needed: int) -> None:
        """Record that the device's suspended pods have freed their memory, so that they are never blamed.

        Nothing is recorded unless the pods' shares and remainders explain all the memory that is not `free`,
        within the tolerance for a pod that needs `needed` bytes.
        """
        pods = self._pods_on([device.uuid])
        if unaccounted_memory(device, pods, free) <= tolerance(needed):
            self._trusted[device] = {_suspension_id(pod) for pod in pods if is_suspended(pod)}

    def _act_on_shortage(self, device: HeldDevice, reading: int | DeviceError, needed: int) -> None:
        """Find the cause for a device that has stayed short of `needed` bytes.

        `reading` is the device's free bytes, or the error from reading them. The suspended pods that are not
        known to have freed their memory are blamed. If there are none, or the device cannot be read, the
        missing memory is reported to the scheduler.
        """
        pods = self._pods_on([device.uuid])
        if isinstance(reading, DeviceError):
            warning = (
                f"device {device.uuid} on {device.node} counts as full, as its free memory cannot be read"
            )
            self._warnings.setdefault(device.pool, []).append(f"{warning}: {reading}")
            self._report(device, pods, 0, needed)
            return
        if any(pod.is_terminating and not pod.is_overdue(clock.now()) for pod in pods):
            return  # The memory may yet come free.
        trusted = self._trusted.get(device, ())
        suspects = [p for p in pods if p.is_live and is_suspended(p) and _suspension_id(p) not in trusted]
        if suspects:
            sizes = f"has {format_quantity(reading)} free, although {format_quantity(needed)} should be"
            message = f"its engine may not have freed its memory: the device {sizes}"
            self._suspects[device] = {pod.uid: message for pod in suspects}
        else:
            self._report(device, pods, reading, needed)

    def _report(self, device: HeldDevice, pods: Sequence[Pod], free: int, needed: int) -> None:
        """Record the device's missing memory for the scheduler, and watch the device."""
        if earlier := self._shortages.get(device.uuid):
            earlier.watch.cancel()
        watch = self._background.start_essential(self._watch(device, _uids_of_awake(pods), tolerance(needed)))
        self._shortages[device.uuid] = _Shortage(device, unaccounted_memory(device, pods, free), watch)

    async def _watch(self, device: HeldDevice, first_pods: set[str], tolerated: int) -> None:
        """Keep the device's missing memory up to date, until no more than `tolerated` bytes are missing.

        `first_pods` are the UIDs of the pods that were awake when the shortage was found. A pod that wakes
        later may leave part of its share unused, which hides that much of the shortage. So for
        `_MASKED_SECONDS`, readings are ignored while such a pod is awake.
        """
        loop = asyncio.get_running_loop()
        masked_until = loop.time() + _MASKED_SECONDS
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            reading = await self._read(device)
            pods = self._pods_on([device.uuid])
            is_masked = loop.time() < masked_until and not _uids_of_awake(pods) <= first_pods
            if isinstance(reading, DeviceError) or is_masked:
                continue
            missing = unaccounted_memory(device, pods, reading)
            if missing <= tolerated:
                del self._shortages[device.uuid]
                self._enqueue_pool(device.pool)
                return
            shortage = self._shortages[device.uuid]
            if abs(missing - shortage.foreign_memory) > tolerated:
                shortage.foreign_memory = missing
                self._enqueue_pool(device.pool)


def _suspension_id(pod: Pod) -> str:
    return pod.annotations.get(SUSPENSION_ANNOTATION, "")


def _uids_of_awake(pods: Sequence[Pod]) -> set[str]:
    """Return the UIDs of the pods that are not suspended, and so are charged their whole share."""
    return {pod.uid for pod in pods if not is_suspended(pod)}
