"""Matches the members' pods to seats, so that every pod with devices is a holder's or a leaver."""

from roundhouse.scheduler.inputs import ANYWHERE, Member, MemberPod
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import Holder, Seat, devices_by_node, round_timestamp

_StoredSeats = dict[tuple[str, str | None], Seat]
"""The seats of the last decision, by member and pod."""


def track_pods(snapshot: PoolSnapshot) -> None:
    """Update the holders' seats and the leavers to the pods as they are now, and adopt unknown pods."""
    stored: _StoredSeats = {(leaver.member, leaver.seat.pod): leaver.seat for leaver in snapshot.leavers}
    for holder in snapshot.holders.values():
        stored |= {(holder.member, seat.pod): seat for seat in holder.seats}
    holders_by_member = snapshot.holders_by_member()
    snapshot.clear_leavers()

    unknown_by_member: dict[str, list[Seat]] = {}
    for name, member in snapshot.members.items():
        live, terminating = _current_seats(snapshot, member, stored)
        spare = _update_holders(snapshot, holders_by_member.get(name, []), live)
        snapshot.add_leavers(name, terminating)
        snapshot.add_leavers(name, [seat for seat in spare if (name, seat.pod) in stored])
        unknown_by_member[name] = [seat for seat in spare if (name, seat.pod) not in stored]

    for member in sorted(snapshot.members.values(), key=lambda each: (not each.pinned, -each.priority)):
        missing_replicas = member.wanted - len(holders_by_member.get(member.name, ()))
        _adopt(snapshot, member, unknown_by_member[member.name], missing_replicas)


def _current_seats(
    snapshot: PoolSnapshot, member: Member, stored: _StoredSeats
) -> tuple[list[Seat], list[Seat]]:
    """Return the seats that the member's live pods take, ready pods first, and those of terminating pods."""
    live: list[Seat] = []
    terminating: list[Seat] = []
    for pod in sorted(member.pods, key=lambda pod: (pod.ready_since is None, not pod.is_bound, pod.name)):
        if seat := _current_seat(snapshot, pod, stored.get((member.name, pod.name))):
            (terminating if pod.is_terminating else live).append(seat)
    return live, terminating


def _current_seat(snapshot: PoolSnapshot, pod: MemberPod, stored: Seat | None) -> Seat | None:
    """Return the seat that the pod takes, or None for a gated pod that has not been given one."""
    node = pod.node
    if node is None and stored and not pod.is_terminating:
        node = stored.node
    if node is None:
        return None
    if ANYWHERE in snapshot.nodes:
        node = ANYWHERE

    # The wait for a binding counts from when the pod is seen without its gate, not from the decision to
    # release it: an operator that was away in between has not lifted the gate.
    unbound_since = None
    if pod.node is not None and not pod.is_bound and not pod.is_terminating:
        unbound_since = stored.unbound_since if stored else None
        if unbound_since is None:
            unbound_since = round_timestamp(snapshot.now)
    return Seat(pod.kind, pod.devices, node, pod.name, unbound_since)


def _update_holders(snapshot: PoolSnapshot, holder_ids: list[HolderId], live: list[Seat]) -> list[Seat]:
    """Give one member's holders the current seats of its `live` pods. Returns the seats that are spare.

    A seat whose pod has gone becomes empty, or goes to a spare pod of the same kind. Kubernetes keeps a pod
    that was meant to stop, if it can, rather than create a new one.
    """
    live_by_pod = {seat.pod: seat for seat in live}
    seated_pods = {seat.pod for holder_id in holder_ids for seat in snapshot.holders[holder_id].seats}
    spare = [seat for seat in live if seat.pod not in seated_pods]
    for holder_id in holder_ids:
        seats = [
            live_by_pod.get(seat.pod) or Seat(seat.kind, seat.devices, seat.node)
            for seat in snapshot.holders[holder_id].seats
        ]
        for index, seat in enumerate(seats):
            if not seat.pod and (found := _find_spare(snapshot, holder_id, seats, seat.kind, spare)):
                spare.remove(found)
                seats[index] = found
        snapshot.set_seats(holder_id, tuple(seats))
    return spare


def _find_spare(
    snapshot: PoolSnapshot, holder_id: HolderId, seats: list[Seat], kind: str, spare: list[Seat]
) -> Seat | None:
    """Return the first spare seat of this kind whose pod may join the holder, which now has `seats`."""
    member = snapshot.holders[holder_id].member
    for seat in spare:
        pod = snapshot.pod_in(member, seat)
        if pod and seat.kind == kind and snapshot.is_in_right_group(pod, holder_id, seats):
            return seat
    return None


def _adopt(snapshot: PoolSnapshot, member: Member, unknown: list[Seat], max_replicas: int) -> None:
    """Make holders for running pods that the stored state does not know. Those left over become leavers.

    Such pods started outside the pool, or the pool's status was lost. Neither is a reason to restart them.
    """
    for _ in range(min(max_replicas, len(unknown))):
        seats = _first_replica(snapshot, member, unknown)
        if not seats or not _may_adopt(snapshot, member, seats):
            break
        snapshot.add_holder(Holder(member.name, tuple(seats), queued_at=round_timestamp(snapshot.now)))
        unknown = [seat for seat in unknown if seat not in seats]
    snapshot.add_leavers(member.name, unknown)


def _first_replica(snapshot: PoolSnapshot, member: Member, seats: list[Seat]) -> list[Seat]:
    """Return as much of one replica as `seats` has: from the first seat's group, one seat for each pod."""
    if not seats:
        return []

    def group_of(seat: Seat) -> int | None:
        pod = snapshot.pod_in(member.name, seat)
        return pod.group if pod else None

    available = [seat for seat in seats if group_of(seat) == group_of(seats[0])]
    kinds = [request.kind for request in member.pod_requests] or [seats[0].kind]
    replica = []
    for kind in kinds:
        if seat := next((seat for seat in available if seat.kind == kind), None):
            available.remove(seat)
            replica.append(seat)
    return replica


def _may_adopt(snapshot: PoolSnapshot, member: Member, seats: list[Seat]) -> bool:
    """Return whether the seats fit the pool's capacity, and take no device that a holder was promised.

    A joining member's pods stay even on promised devices.
    """
    free = snapshot.free_after_drains()
    needed = devices_by_node(seats)
    if needed.total() > free.total:
        return False
    is_promised = any(free.by_node.get(node, devices) < devices for node, devices in needed.items())
    return member.is_joining or not is_promised
