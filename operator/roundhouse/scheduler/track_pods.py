"""Matches the members' pods to seats, so that every pod with devices belongs to a holder or is a leaver.

A holder is a replica that has been granted devices. A seat is one pod's part of that grant, on one node. A
leaver is a pod that still uses devices after its grant has ended.
"""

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
    """Return the seats of the member's live pods, ready pods first, and the seats of its terminating pods."""
    live: list[Seat] = []
    terminating: list[Seat] = []
    for pod in sorted(member.pods, key=lambda pod: (pod.ready_since is None, not pod.is_bound, pod.name)):
        if seat := _current_seat(snapshot, pod, stored.get((member.name, pod.name))):
            (terminating if pod.is_terminating else live).append(seat)
    return live, terminating


def _current_seat(snapshot: PoolSnapshot, pod: MemberPod, stored: Seat | None) -> Seat | None:
    """Return the seat that the pod takes now, or None for a gated pod that has not been given a seat.

    `stored` is the pod's seat in the last decision, if it had one.
    """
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
    """Update one member's holders with `live`, the current seats of its pods that are not terminating.

    Returns the spare seats: those of `live` that belong to no holder. A holder's seat whose pod has gone
    becomes empty, or goes to a spare pod of the same kind. The reason is that Kubernetes keeps a pod that was
    meant to stop, if it can, rather than create a new pod.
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
    """Return the first of the `spare` seats whose pod is of this kind and may join the holder, or None.

    `seats` are the holder's seats as updated so far, which decide the group that the pod must belong to.
    """
    member = snapshot.holders[holder_id].member
    for seat in spare:
        pod = snapshot.pod_in(member, seat)
        if pod and seat.kind == kind and snapshot.is_in_right_group(pod, holder_id, seats):
            return seat
    return None


def _adopt(snapshot: PoolSnapshot, member: Member, unknown: list[Seat], max_replicas: int) -> None:
    """Make up to `max_replicas` holders from `unknown`, the seats of pods that the stored state lacks.

    Such pods started outside the pool, or the pool's status was lost. Neither is a reason to restart them.
    The pods that are left over become leavers.
    """
    for _ in range(min(max_replicas, len(unknown))):
        seats = _first_replica(snapshot, member, unknown)
        if not seats or not _may_adopt(snapshot, member, seats):
            break
        snapshot.add_holder(Holder(member.name, tuple(seats), queued_at=round_timestamp(snapshot.now)))
        unknown = [seat for seat in unknown if seat not in seats]
    snapshot.add_leavers(member.name, unknown)


def _first_replica(snapshot: PoolSnapshot, member: Member, seats: list[Seat]) -> list[Seat]:
    """Pick from `seats` the seats of one replica: one for each pod that a replica of the member has.

    Only seats whose pods are in the same group as the first seat's pod are picked. If some of the replica's
    pods are missing, the result is shorter.
    """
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
    """Return whether the seats fit the pool's capacity, and take no device that a holder was granted.

    A member whose pods started before it joined the pool only has to fit the capacity.
    """
    free = snapshot.free_after_drains()
    needed = devices_by_node(seats)
    if needed.total() > free.total:
        return False
    is_promised = any(free.by_node.get(node, devices) < devices for node, devices in needed.items())
    return member.is_joining or not is_promised
