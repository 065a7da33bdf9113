"""Decides which pods may start, suspend or resume now, from what the pods on their devices really take.

A holder is a replica that has been granted devices, and a seat is one pod's part of that grant. A holder is
stalled while it cannot use its grant yet. Room is devices on a node, or with sharing bytes on a device.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from roundhouse.api.standby import EngineState
from roundhouse.scheduler import quotas
from roundhouse.scheduler.places import Place, devices_of
from roundhouse.scheduler.sharing.device_use import DeviceUse, memory_to_wake
from roundhouse.scheduler.sharing.placeholders import devices_to_hold
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import EngineAction, EngineOrder, Holder, Seat, StandbyPod
from roundhouse.scheduler.ungate import has_gated_pod


class Obstacle(Enum):
    """What a stalled holder waits for."""

    ROOM = auto()
    """Pods without a grant still use its room, or its part of the pool's capacity."""
    MEMORY = auto()
    """The remainders of stopping pods still take memory that it needs."""
    LIMIT = auto()
    """Pods without a grant still count against its namespace's limit."""
    PLACEHOLDER = auto()
    BUSY_DEVICE = auto()


class Stall(NamedTuple):
    """Why a holder is stalled."""

    obstacle: Obstacle
    busy_with: str = ""
    """For a busy device, the member that starts, suspends or resumes on it."""


@dataclass
class Turns:
    """The holders that must wait, and the orders for the pods that are on their way to standby or back."""

    stalled: dict[HolderId, Stall] = field(default_factory=dict)
    engine_orders: list[EngineOrder] = field(default_factory=list)


_REPEATED_ACTIONS = {EngineState.SUSPENDING: EngineAction.SUSPEND, EngineState.RESUMING: EngineAction.RESUME}
"""A suspend or a resume that has begun is finished first, whatever has been decided since."""


def plan_turns(snapshot: PoolSnapshot) -> Turns:
    """Return who may act on the devices now, and who is stalled.

    Suspends come first, because they free memory. Resumes and starts follow, the oldest holder first.
    """
    waking = [
        holder_id
        for holder_id, holder in snapshot.holders.items()
        if holder.standby_since is not None or any(seat.devices for seat in holder.empty_seats)
    ]
    suspending = [
        standby
        for standby in snapshot.standby.values()
        if (pod := snapshot.pod_in(standby.member, standby.seat)) and not pod.is_suspended
    ]
    if not suspending and not waking:
        return Turns()
    planner = _Planner(snapshot)
    for standby in suspending:
        planner.suspend(standby)
    for holder_id in waking:
        if snapshot.holders[holder_id].standby_since is None:
            planner.start(holder_id)
        else:
            planner.resume(holder_id)
    return planner.turns


class _Planner:
    """Decides for one pod after another whether it may act now. Room given to one is lost to later ones."""

    def __init__(self, snapshot: PoolSnapshot) -> None:
        self.turns = Turns()
        self._snapshot = snapshot
        self._places = places = snapshot.places
        self._use = DeviceUse(snapshot) if places.is_shared else None
        self._to_suspend: dict[Place, str] = {}
        """The member that has yet to suspend on each device."""
        self._held_devices = devices_to_hold(snapshot) if places.is_shared else set()

        seats = [(holder.member, seat) for holder in snapshot.holders.values() for seat in holder.seats]
        seats += [(each.member, each.seat) for each in snapshot.ungranted_pods()]
        in_use = [
            (member, seat)
            for member, seat in seats
            if (pod := snapshot.pod_in(member, seat)) and not pod.is_suspended
        ]
        free = snapshot.free_beside(places.room_of(seat for _, seat in in_use))
        self._free_room = Counter(free.by_place)
        self._free_devices = free.devices
        self._parts: Counter[str] = Counter()
        if snapshot.rules.quotas:
            for member, seat in in_use:
                self._parts[snapshot.members[member].namespace] += places.parts_of(seat, seat.node)

    def suspend(self, standby: StandbyPod) -> None:
        """Order the next step of a standby pod that is not suspended yet, unless the pod must wait."""
        member, seat = standby.member, standby.seat
        pod = self._snapshot.pod_in(member, seat)
        if pod is None or self._use is None:
            return
        self._to_suspend |= dict.fromkeys(devices_of(seat), member)
        if pod.is_awake and self._use.has_start(seat):
            return  # It cannot suspend before the start ends, which may take minutes, so it keeps serving.
        if pod.engine_state in _REPEATED_ACTIONS:
            self._order(member, seat, _REPEATED_ACTIONS[pod.engine_state])
        elif pod.is_awake or not pod.is_drained:
            self._order(member, seat, EngineAction.DRAIN)
        elif not self._use.busy_with(seat) and self._use.try_to_take_host_memory(pod, seat.node):
            self._use.mark_busy(member, seat)
            self._order(member, seat, EngineAction.SUSPEND)

    def resume(self, holder_id: HolderId) -> None:
        """Order the next step of a holder whose pod returns from standby, or record why it is stalled."""
        holder = self._snapshot.holders[holder_id]
        seat = holder.seats[0]
        pod = self._snapshot.pod_in(holder.member, seat)
        if pod is None or pod.is_awake:
            return
        if pod.engine_state in _REPEATED_ACTIONS:
            self._order(holder.member, seat, _REPEATED_ACTIONS[pod.engine_state])
        elif pod.engine_state is EngineState.DRAINING:
            self._cancel_drain(holder_id)
        elif stall := self._stall(holder, [seat]):
            self._keep_waiting(holder_id, [seat], stall)
        else:
            self._take(holder, [seat], makes_busy=True)
            self._order(holder.member, seat, EngineAction.RESUME)

    def start(self, holder_id: HolderId) -> None:
        """Let a holder fill its empty seats, or record why it is stalled."""
        holder = self._snapshot.holders[holder_id]
        seats = holder.empty_seats
        if stall := self._stall(holder, seats) or self._stall_for_suspend(seats):
            self._keep_waiting(holder_id, seats, stall)
        else:
            # A holder whose pod is never made must not keep its neighbours waiting.
            self._take(holder, seats, makes_busy=has_gated_pod(self._snapshot, holder_id))

    def _cancel_drain(self, holder_id: HolderId) -> None:
        """Order a holder's draining pod back into service, unless an older holder still lacks its room."""
        holder = self._snapshot.holders[holder_id]
        seat = holder.seats[0]
        namespace = self._snapshot.members[holder.member].namespace
        if any(self._free_room[place] < 0 for place in devices_of(seat)):
            self.turns.stalled[holder_id] = Stall(Obstacle.ROOM)
        elif self._parts[namespace] > quotas.limit(self._snapshot, namespace):
            self.turns.stalled[holder_id] = Stall(Obstacle.LIMIT)
        else:
            self._order(holder.member, seat, EngineAction.CANCEL_DRAIN)

    def _keep_waiting(self, holder_id: HolderId, seats: Sequence[Seat], stall: Stall) -> None:
        """Record that the holder is stalled, and reserve what its `seats` need against younger holders.

        The reservation covers the namespace's limit and, with sharing, the room on the devices. Otherwise two
        members that swap quickly could leave one of them draining for ever. Whole devices on a node are not
        reserved: those that are free go to the oldest holder for which they are enough.
        """
        self.turns.stalled[holder_id] = stall
        holder = self._snapshot.holders[holder_id]
        if self._places.is_shared:
            self._take(holder, seats, makes_busy=False)
        else:
            self._parts[self._snapshot.members[holder.member].namespace] += self._places.parts_of_seats(seats)

    def _stall(self, holder: Holder, seats: Sequence[Seat]) -> Stall | None:
        """Return why the holder cannot have awake pods in these seats now, or None if it can."""
        room = self._places.room_of(seats)
        if self._places.is_shared:
            is_within_capacity = self._held_devices.issuperset(room)
        else:
            is_within_capacity = sum(room.values()) <= self._free_devices
        if not is_within_capacity or any(need > self._free_room[each] for each, need in room.items()):
            return Stall(Obstacle.ROOM)
        namespace = self._snapshot.members[holder.member].namespace
        parts = self._parts[namespace] + self._places.parts_of_seats(seats)
        if parts > quotas.limit(self._snapshot, namespace):
            return Stall(Obstacle.LIMIT)
        return next(filter(None, (self._stall_on_devices(holder, seat) for seat in seats)), None)

    def _stall_on_devices(self, holder: Holder, seat: Seat) -> Stall | None:
        """Return what is in the way on a seat's shared devices although their room is free, or None."""
        if self._use is None:
            return None
        if not all(map(self._places.is_ready, devices_of(seat))):
            return Stall(Obstacle.PLACEHOLDER)
        if not self._use.has_memory(seat, memory_to_wake(self._snapshot.pod_in(holder.member, seat), seat)):
            return Stall(Obstacle.MEMORY)
        other = self._use.busy_with(seat)
        return Stall(Obstacle.BUSY_DEVICE, other) if other else None

    def _stall_for_suspend(self, seats: Sequence[Seat]) -> Stall | None:
        """Return a stall if a pod has yet to suspend on one of the seats' devices.

        A cold start there would delay the suspend for minutes, and with it the member that needs the memory.
        """
        for seat in seats:
            for place in devices_of(seat):
                if place in self._to_suspend:
                    return Stall(Obstacle.BUSY_DEVICE, self._to_suspend[place])
        return None

    def _take(self, holder: Holder, seats: Sequence[Seat], makes_busy: bool) -> None:
        """Count the holder's seats as in use. `makes_busy` says that a pod starts or resumes in them now."""
        for place, room in self._places.room_of(seats).items():
            self._free_room[place] -= room
        self._free_devices -= sum(seat.devices for seat in seats)
        self._parts[self._snapshot.members[holder.member].namespace] += self._places.parts_of_seats(seats)
        if self._use is None:
            return
        for seat in seats:
            self._use.take_memory(seat, memory_to_wake(self._snapshot.pod_in(holder.member, seat), seat))
            if makes_busy:
                self._use.mark_busy(holder.member, seat)

    def _order(self, member: str, seat: Seat, action: EngineAction) -> None:
        order = EngineOrder(member, seat.pod or "", action, seat.node, seat.slots, seat.memory)
        self.turns.engine_orders.append(order)
