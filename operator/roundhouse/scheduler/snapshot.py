"""The scheduler's working copy of a pool, which each step of a round reads and changes.

A member is an endpoint in the pool, and a waiter is a member in the queue. A holder is a replica that has
been granted devices. A seat is one pod's part of that grant, on one node. A leaver is a pod that still uses
devices after its grant has ended.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count
from math import inf

from roundhouse.scheduler.inputs import ANYWHERE, Member, MemberPod, Node, Rules
from roundhouse.scheduler.state import (
    Backoff,
    Decision,
    Holder,
    Leaver,
    PodToStop,
    PoolState,
    Preemption,
    Release,
    Seat,
    Waiter,
    WaitReason,
    devices_by_node,
)

HolderId = int
"""Tells holders apart within one snapshot, since the holders of two replicas may be equal."""


class ReplicaStage(IntEnum):
    """How far a replica has started: behind its scheduling gate, released from it, bound to a node, or ready.

    At a scale-down Kubernetes stops the pod at the lowest stage first, whatever its deletion cost.
    """

    GATED = 0
    RELEASED = 1
    BOUND = 2
    READY = 3


@dataclass(frozen=True)
class FreeDevices:
    """How many devices can be had. A number is negative where more are taken than are offered."""

    by_node: dict[str, int]
    """The free devices on each node that takes new pods."""
    total: float
    """The free devices under the pool's capacity. Infinite if the pool sets no capacity."""

    def without(self, nodes: Collection[str], devices: float = 0) -> "FreeDevices":
        """Return what is left without these nodes, and with `devices` fewer under the pool's capacity."""
        by_node = {node: free for node, free in self.by_node.items() if node not in nodes}
        return FreeDevices(by_node, self.total - devices)


class PoolSnapshot:
    """A pool's inputs and its state at the time `now`.

    The attributes are for reading. Only the methods under "Changes" alter the state.
    """

    def __init__(
        self, rules: Rules, nodes: Sequence[Node], members: Sequence[Member], state: PoolState, now: float
    ) -> None:
        if rules.elastic:
            nodes = [Node(ANYWHERE, rules.capacity or 0)]
        self.rules = rules
        self.now = now
        self.capacity = inf if rules.capacity is None else rules.capacity
        self.nodes: Mapping[str, Node] = {node.name: node for node in sorted(nodes, key=_name)}
        self.members: Mapping[str, Member] = {member.name: member for member in sorted(members, key=_name)}
        self._pods = {(member.name, pod.name): pod for member in members for pod in member.pods}

        # The entries of members that have left the pool are dropped here.
        self._ids = count()
        self._holders = {next(self._ids): each for each in state.holders if each.member in self.members}
        self._leavers = [each for each in state.leavers if each.member in self.members]
        self._waiters = {each.member: each for each in state.waiters if each.member in self.members}
        self._backoffs = {each.member: each for each in state.backoffs if each.member in self.members}
        self._cursor = state.cursor
        self._preemptions: list[Preemption] = []
        self._wait_reasons: dict[str, WaitReason] = {}
        self._recheck_at: float | None = None

        self.holders: Mapping[HolderId, Holder] = self._holders
        """The replicas that have been granted devices, the oldest grant first."""
        self.leavers: Sequence[Leaver] = self._leavers
        self.waiters: Mapping[str, Waiter] = self._waiters
        self.backoffs: Mapping[str, Backoff] = self._backoffs
        self.preemptions: Sequence[Preemption] = self._preemptions

    # Questions

    @property
    def cursor(self) -> str:
        """The name of the member that was preempted last, under a policy that takes members in turn."""
        return self._cursor

    def queue(self) -> list[Waiter]:
        """Return the waiters in the order in which they are served: by priority, then by arrival."""
        return sorted(
            self._waiters.values(), key=lambda waiter: (-self.members[waiter.member].priority, waiter.since)
        )

    def is_open(self, node: str) -> bool:
        """Return whether the node exists and takes new pods."""
        return node in self.nodes and self.nodes[node].is_open

    def failed_nodes(self, member: str) -> tuple[str, ...]:
        """Return the nodes on which Kubernetes failed to schedule the member's pod, the latest last."""
        backoff = self._backoffs.get(member)
        return backoff.nodes if backoff else ()

    def pod_in(self, member: str, seat: Seat) -> MemberPod | None:
        """Return the member's pod in this seat, or None if the seat is empty or the pod has gone."""
        return self._pods.get((member, seat.pod or ""))

    def stage(self, holder: Holder) -> ReplicaStage:
        """Return how far a replica has started, which is the stage of its least advanced pod."""
        stages = (_stage_of(self.pod_in(holder.member, seat)) for seat in holder.seats)
        return min(stages, default=ReplicaStage.GATED)

    def ready_since(self, holder: Holder) -> float | None:
        """Return when the last of the holder's pods became ready, or None unless all of them are ready."""
        timestamps = []
        for seat in holder.seats:
            pod = self.pod_in(holder.member, seat)
            if pod is None or pod.ready_since is None:
                return None
            timestamps.append(pod.ready_since)
        return max(timestamps, default=None)

    def holders_by_member(self) -> dict[str, list[HolderId]]:
        """Return the ids of the holders by member, for the members that have any.

        Each list ends with the holder that a scale-down removes first.
        """
        found: dict[str, list[HolderId]] = {}
        for holder_id, holder in self._holders.items():
            found.setdefault(holder.member, []).append(holder_id)
        for holder_ids in found.values():
            if len(holder_ids) > 1:
                holder_ids.sort(key=self._scale_down_order)
        return found

    def is_in_right_group(self, pod: MemberPod, holder_id: HolderId, seats: Iterable[Seat]) -> bool:
        """Return whether the pod's group lets the pod join the holder, whose seats are now `seats`.

        A group is the set of pods of one multi-pod replica. All pods of a holder must be of one group, and a
        group has only one holder. If two groups were mixed, neither could change its pods or their devices
        before the other.
        """
        if pod.group is None:
            return True
        member = self._holders[holder_id].member
        own_group = self._group_in(member, seats)
        if own_group is not None:
            return own_group == pod.group
        return not any(
            self._group_in(member, other.seats) == pod.group
            for other_id, other in self._holders.items()
            if other_id != holder_id and other.member == member
        )

    def pods_to_stop(self) -> list[PodToStop]:
        """Return the pods of leavers that are not terminating yet."""
        found = []
        for leaver in self._leavers:
            pod = self.pod_in(leaver.member, leaver.seat)
            if pod and not pod.is_terminating:
                found.append(PodToStop(leaver.member, pod.name))
        return found

    def granted_seats(self) -> list[Seat]:
        """Return the seats of all holders, filled or empty."""
        return [seat for holder in self._holders.values() for seat in holder.seats]

    def filled_seats(self) -> list[Seat]:
        """Return the holders' seats that have a pod."""
        return [seat for seat in self.granted_seats() if seat.pod]

    def leaving_seats(self) -> list[Seat]:
        """Return the seats of the pods that still use devices after their grant has ended."""
        return [leaver.seat for leaver in self._leavers]

    def free_beside(self, seats: Iterable[Seat]) -> FreeDevices:
        """Return what would be free if only these seats, and the pods outside the pool, took devices."""
        taken = devices_by_node(seats)
        by_node = {
            name: node.devices - node.foreign_devices - taken.get(name, 0)
            for name, node in self.nodes.items()
            if node.is_open
        }
        return FreeDevices(by_node, self.capacity - taken.total())

    def free_after_drains(self) -> FreeDevices:
        """Return the devices that no holder has been granted. Leavers may still be using them."""
        return self.free_beside(self.granted_seats())

    def free_now(self) -> FreeDevices:
        """Return the devices that no holder has been granted and no leaver uses."""
        return self.free_beside([*self.granted_seats(), *self.leaving_seats()])

    def to_decision(self, releases: Iterable[Release]) -> Decision:
        """Return the current state and everything that this round has recorded, as a decision.

        `releases` are the orders to lift pods' scheduling gates.
        """
        state = PoolState(
            holders=tuple(self._holders.values()),
            leavers=tuple(sorted(self._leavers, key=lambda leaver: (leaver.member, leaver.seat.pod or ""))),
            waiters=tuple(self.queue()),
            backoffs=tuple(self._backoffs[member] for member in sorted(self._backoffs)),
            cursor=self._cursor,
        )
        return Decision(
            state=state,
            preemptions=tuple(self._preemptions),
            releases=tuple(releases),
            pods_to_stop=tuple(sorted(self.pods_to_stop())),
            wait_reasons=self._wait_reasons,
            recheck_at=self._recheck_at,
        )

    def _group_in(self, member: str, seats: Iterable[Seat]) -> int | None:
        """Return the group number of the first pod in these seats that is not terminating.

        Returns None if there is no such pod, or if the member's replicas are single pods.
        """
        pods = (self.pod_in(member, seat) for seat in seats)
        return next((pod.group for pod in pods if pod and not pod.is_terminating), None)

    def _scale_down_order(self, holder_id: HolderId) -> tuple[float, int]:
        """Return a sort key that puts last the replica that a scale-down stops first."""
        holder = self._holders[holder_id]
        group = self._group_in(holder.member, holder.seats)
        return inf if group is None else group, -self.stage(holder)

    # Changes

    def add_holder(self, holder: Holder) -> None:
        """Grant devices to a replica, and take its member out of the queue."""
        self._holders[next(self._ids)] = holder
        self._waiters.pop(holder.member, None)

    def replace_holder(self, holder_id: HolderId, holder: Holder) -> None:
        self._holders[holder_id] = holder

    def set_seats(self, holder_id: HolderId, seats: tuple[Seat, ...]) -> None:
        holder = self._holders[holder_id]
        if seats != holder.seats:
            self._holders[holder_id] = replace(holder, seats=seats)

    def remove_holder(self, holder_id: HolderId) -> Holder:
        """Take a replica's devices back, and return its holder. Its pods become leavers."""
        holder = self._holders.pop(holder_id)
        self.add_leavers(holder.member, holder.filled_seats)
        return holder

    def withdraw_holder(self, holder_id: HolderId) -> None:
        """Remove a holder that cannot start.

        If the replica was never ready, its member returns to the place in the queue that it had before.
        """
        holder = self.remove_holder(holder_id)
        if holder.ready_at is None:
            self.return_to_queue(holder.member, holder.queued_at)

    def add_leavers(self, member: str, seats: Iterable[Seat]) -> None:
        """Record that the pods in these seats have lost their grant but still have their devices."""
        self._leavers.extend(Leaver(member, replace(seat, unbound_since=None)) for seat in seats)

    def clear_leavers(self) -> None:
        self._leavers.clear()

    def set_waiter(self, waiter: Waiter) -> None:
        self._waiters[waiter.member] = waiter

    def remove_waiter(self, member: str) -> None:
        del self._waiters[member]

    def return_to_queue(self, name: str, since: float) -> None:
        """Queue the member as of `since`, if it has queued requests, wants to run and has no holder left."""
        member = self.members[name]
        has_holder = any(holder.member == name for holder in self._holders.values())
        if member.has_held_requests and member.wanted and not has_holder:
            self.set_waiter(Waiter(name, since))

    def set_backoff(self, backoff: Backoff) -> None:
        self._backoffs[backoff.member] = backoff

    def remove_backoff(self, member: str) -> None:
        del self._backoffs[member]

    def move_cursor(self, member: str) -> None:
        """Record `member` as the last member preempted, under a policy that takes members in turn."""
        self._cursor = member

    def record_preemption(self, preemption: Preemption) -> None:
        self._preemptions.append(preemption)

    def record_wait_reason(self, member: str, reason: WaitReason) -> None:
        self._wait_reasons[member] = reason

    def request_recheck(self, timestamp: float) -> None:
        """Ask for another decision at this time. Of the times in the future, the earliest counts."""
        if self.now < timestamp < (self._recheck_at or inf):
            self._recheck_at = timestamp


def _name(item: Node | Member) -> str:
    return item.name


def _stage_of(pod: MemberPod | None) -> ReplicaStage:
    """Return how far a seat's pod has started. An empty seat, given as None, counts as gated."""
    if pod is None:
        return ReplicaStage.GATED
    if pod.ready_since is not None:
        return ReplicaStage.READY
    return ReplicaStage.BOUND if pod.is_bound else ReplicaStage.RELEASED
