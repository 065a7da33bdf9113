"""Grants devices: first to the queue in its order, and then what is left to the other members.

A member is an endpoint in the pool. A waiter is a member that has queued requests and no devices. A holder is
a replica that has been granted devices, and a seat is one pod's part of that grant. A candidate is a holder
that may be preempted. A drain is the time in which a stopping pod still uses its devices.
"""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from roundhouse.scheduler import messages
from roundhouse.scheduler.eviction_policies import POLICIES
from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.placement import Placement, best_placement
from roundhouse.scheduler.preemption import Candidate, preempt, rank_candidates
from roundhouse.scheduler.snapshot import FreeDevices, HolderId, PoolSnapshot
from roundhouse.scheduler.state import Holder, Waiter, WaitReason, devices_by_node, round_timestamp


@dataclass
class Reservations:
    """The devices that waiters are waiting for, which nobody behind them in the queue may take."""

    nodes: dict[str, str] = field(default_factory=dict)
    """For each reserved node, the first member that reserved it."""
    devices: int = 0
    """Devices under the pool's capacity, beyond those that preemptions on the reserved nodes will free."""

    def unreserved(self, free: FreeDevices) -> FreeDevices:
        """Return the part of `free` that no waiter has reserved."""
        return free.without(self.nodes, self.devices)

    def reserve(self, member: str, placement: Placement, candidates: list[Candidate]) -> None:
        """Reserve the placement's nodes for the waiter named `member`.

        Devices under the pool's capacity are reserved too, as far as preempting the `candidates` on the newly
        reserved nodes would not free enough.
        """
        needed = devices_by_node(placement.seats)
        new_nodes = needed.keys() - self.nodes.keys()
        preemptible = sum(each.devices.total() for each in candidates if new_nodes & each.devices.keys())
        self.devices += max(0, needed.total() - preemptible)
        self.nodes = dict.fromkeys(sorted(needed), member) | self.nodes


# The states of a waiter. `_classify` names the state, and `_serve` acts on it.


class _Ineligible(NamedTuple):
    """The member cannot start on any devices: it never fits, its pods are unknown, or it is backing off."""

    reason: WaitReason
    until: float | None = None
    """When the back-off ends. None if the cause is not a back-off."""


class _Admissible(NamedTuple):
    """The waiter fits now, on free devices or on those of holders that may be preempted now."""

    placement: Placement


class _FitsLater(NamedTuple):
    """The waiter will fit once holders may be preempted, earlier waiters are served, or its old pod stops."""

    placement: Placement


class _Blocked:
    """Waiting will not help: the devices are pinned, of higher priority, outside the pool or cordoned."""


_WaiterState = _Ineligible | _Admissible | _FitsLater | _Blocked


class _Options(NamedTuple):
    """The devices that one waiter may count on, before the reservations of earlier waiters are subtracted."""

    free: FreeDevices
    candidates: list[Candidate]
    """The holders that the waiter may preempt, now or later."""
    changes_at: list[float]
    """The times at which the waiter may preempt more holders."""


def serve_queue(snapshot: PoolSnapshot) -> Reservations:
    """Admit each waiter that fits, in the queue's order. Returns what the other waiters have reserved."""
    _update_queue(snapshot)
    reservations = Reservations()
    ranked = rank_candidates(snapshot) if snapshot.waiters else []
    for waiter in snapshot.queue():
        if isinstance(_serve(snapshot, waiter, ranked, reservations), _Admissible):
            ranked = rank_candidates(snapshot)
    return reservations


def _update_queue(snapshot: PoolSnapshot) -> None:
    """Make the queue list exactly the members that have queued requests, want to run and have no devices."""
    holding = {holder.member for holder in snapshot.holders.values()}
    for name, member in snapshot.members.items():
        if member.waiting_since is None or not member.wanted or name in holding:
            if name in snapshot.waiters:
                snapshot.remove_waiter(name)
        # A waiter keeps its place after its first request has left, for as long as any request is held.
        elif name not in snapshot.waiters:
            snapshot.set_waiter(Waiter(name, round_timestamp(min(member.waiting_since, snapshot.now))))


def _serve(
    snapshot: PoolSnapshot, waiter: Waiter, ranked: list[Candidate], ahead: Reservations
) -> _WaiterState:
    """Admit the waiter, or record why it waits. Returns the waiter's state.

    `ranked` lists all candidates in the order of preemption. `ahead` holds the reservations of the earlier
    waiters. If this waiter will fit later, its own reservation is added to `ahead`.
    """
    member = snapshot.members[waiter.member]
    options = _options(snapshot, member, ranked)
    state = _classify(snapshot, waiter, options, ahead)
    snapshot.set_waiter(replace(waiter, reserved=()))
    snapshot.request_recheck(waiter.since + member.wake_timeout)  # SlowCycle may turn true then
    if not isinstance(state, _Ineligible):
        for timestamp in options.changes_at:
            snapshot.request_recheck(timestamp)

    match state:
        case _Ineligible(reason, until):
            snapshot.record_wait_reason(member.name, reason)
            if until is not None:
                snapshot.request_recheck(until)
        case _Admissible(placement):
            _admit(snapshot, waiter, placement)
        case _FitsLater(placement):
            reason = messages.queued(snapshot, placement, ahead.nodes, _has_pod_to_stop(snapshot, member))
            snapshot.record_wait_reason(member.name, reason)
            snapshot.set_waiter(replace(waiter, reserved=tuple(sorted(devices_by_node(placement.seats)))))
            ahead.reserve(member.name, placement, options.candidates)
        case _Blocked():
            snapshot.record_wait_reason(member.name, messages.blocked(snapshot, member))
    return state


def _classify(snapshot: PoolSnapshot, waiter: Waiter, options: _Options, ahead: Reservations) -> _WaiterState:
    """Name the waiter's state, given what the waiters ahead of it have reserved."""
    member = snapshot.members[waiter.member]
    if ineligible := _ineligibility(snapshot, member):
        return ineligible

    preemptible_now = [
        candidate
        for candidate in options.candidates
        if candidate.preemptible_at <= snapshot.now and ahead.nodes.keys().isdisjoint(candidate.devices)
    ]
    if placement := _place(snapshot, member, ahead.unreserved(options.free), preemptible_now):
        return _FitsLater(placement) if _has_pod_to_stop(snapshot, member) else _Admissible(placement)
    if placement := _future_placement(snapshot, waiter, options, ahead):
        return _FitsLater(placement)
    return _Blocked()


def _ineligibility(snapshot: PoolSnapshot, member: Member) -> _Ineligible | None:
    """Return why the member cannot start even on free devices, or None if it can."""
    if reason := messages.cannot_fit(snapshot, member):
        return _Ineligible(reason)
    backoff = snapshot.backoffs.get(member.name)
    if backoff and snapshot.now < backoff.retry_at:
        return _Ineligible(messages.backing_off(backoff), until=backoff.retry_at)
    return None


def _options(snapshot: PoolSnapshot, member: Member, ranked: list[Candidate]) -> _Options:
    """Return the free devices and the `ranked` candidates that the member's priority and back-off allow.

    A member is in back-off after Kubernetes failed to schedule its pod. The member then avoids the nodes
    where that happened, if it fits elsewhere. Otherwise it may use those nodes, but preempts nobody until the
    back-off's `evict_at`.
    """
    free = snapshot.free_after_drains()
    candidates = [each for each in ranked if each.member.priority <= member.priority]
    if backoff := snapshot.backoffs.get(member.name):
        elsewhere = free.without(backoff.nodes)
        if _place(snapshot, member, elsewhere, candidates):
            free = elsewhere
        elif snapshot.now < backoff.evict_at:
            return _Options(free, [], [backoff.evict_at])
    return _Options(free, candidates, [each.preemptible_at for each in candidates])


def _future_placement(
    snapshot: PoolSnapshot, waiter: Waiter, options: _Options, ahead: Reservations
) -> Placement | None:
    """Return where the waiter will fit once its candidates may be preempted, or None if it never will.

    The candidates that may be preempted soonest are preferred. A waiter keeps to the nodes that it reserved
    before, because otherwise later waiters could overtake it for ever.
    """
    soonest = sorted(options.candidates, key=lambda each: (max(each.preemptible_at, snapshot.now), each.rank))
    candidates = [replace(candidate, rank=rank) for rank, candidate in enumerate(soonest)]
    anywhere = options.free
    on_own_nodes = anywhere.without(anywhere.by_node.keys() - set(waiter.reserved))
    on_unreserved_nodes = anywhere.without(ahead.nodes)
    for free in (on_own_nodes, on_unreserved_nodes, anywhere):
        if placement := _place(snapshot, snapshot.members[waiter.member], free, candidates):
            return placement
    return None


def _admit(snapshot: PoolSnapshot, waiter: Waiter, placement: Placement) -> None:
    """Preempt the placement's victims, and grant its seats to the waiter.

    Under a policy that evicts members in turn, the pool's cursor moves to the last member that was stopped.
    """
    preempt(snapshot, placement.victims, waiter.member, f"for {waiter.member}")
    stopped = [victim.member.name for victim in placement.victims if not victim.is_extra]
    if stopped and POLICIES[snapshot.rules.eviction].moves_cursor:
        snapshot.move_cursor(stopped[-1])
    snapshot.add_holder(Holder(waiter.member, placement.seats, queued_at=waiter.since))


def reassign_stalled_holder(
    snapshot: PoolSnapshot, stalled: list[HolderId], reservations: Reservations
) -> bool:
    """Move the first of the `stalled` holders that fits on devices that are free now.

    A stalled holder waits for stopping pods to leave its devices. A holder moves only if it has no pod yet
    and was never ready. Returns whether a holder moved.
    """
    for holder_id in stalled:
        holder = snapshot.holders[holder_id]
        member = snapshot.members[holder.member]
        has_started = holder.ready_at is not None or holder.filled_seats
        if has_started or not member.pod_requests:
            continue
        # The holder's own devices count as free under the pool's capacity, since it gives them up.
        free = reservations.unreserved(snapshot.free_now())
        free = free.without(snapshot.failed_nodes(member.name), -holder.devices)
        if placement := _place(snapshot, member, free, []):
            snapshot.set_seats(holder_id, placement.seats)
            return True
    return False


def grant_leftovers(snapshot: PoolSnapshot, reservations: Reservations) -> None:
    """Grant the free, unreserved devices to members outside the queue. This preempts nobody.

    Members that have no replica are served first. Further replicas follow, one to each member in turn.
    """
    replicas = Counter(holder.member for holder in snapshot.holders.values())

    def order(member: Member) -> tuple[bool, int, int, str]:
        """Put members without a replica first, then higher priorities, then those with fewer replicas."""
        return replicas[member.name] > 0, -member.priority, replicas[member.name], member.name

    wanting = [
        member
        for name, member in snapshot.members.items()
        if member.wanted > replicas[name] and name not in snapshot.waiters
    ]
    wanting.sort(key=order)
    free = reservations.unreserved(snapshot.free_now())
    while wanting:
        member = wanting.pop(0)
        ineligible = _ineligibility(snapshot, member)
        if ineligible and ineligible.until is not None:
            snapshot.request_recheck(ineligible.until)
        may_start = not ineligible and not _has_pod_to_stop(snapshot, member)
        if may_start and (placement := _place(snapshot, member, free, [])):
            snapshot.add_holder(Holder(member.name, placement.seats, queued_at=round_timestamp(snapshot.now)))
            replicas[member.name] += 1
            free = reservations.unreserved(snapshot.free_now())
            if member.wanted > replicas[member.name]:
                insort(wanting, member, key=order)
        elif not replicas[member.name]:
            reason = ineligible.reason if ineligible else messages.no_held_request(member)
            snapshot.record_wait_reason(member.name, reason)


def _place(
    snapshot: PoolSnapshot, member: Member, free: FreeDevices, candidates: list[Candidate]
) -> Placement | None:
    """Return the best placement of one replica of the member on `free` devices and those of `candidates`.

    Returns None if the replica does not fit.
    """
    return best_placement(snapshot, member.name, member.pod_requests, free, candidates)


def _has_pod_to_stop(snapshot: PoolSnapshot, member: Member) -> bool:
    """Return whether a pod of the member has lost its seat and is not terminating yet.

    Such a member gets no new holder. That would undo its scale-down, and the old pod would stay on devices
    that are promised to another member.
    """
    return any(pod.member == member.name for pod in snapshot.pods_to_stop())
