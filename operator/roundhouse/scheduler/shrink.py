"""Takes devices back when a node, a device's memory, the pool's capacity or a quota's limit has shrunk.

A holder is a replica that has been granted devices. To withdraw a holder is to take back the grant of a
replica that has not started, which is not reported as an eviction. A place is a node, or with sharing one
device, and room is devices or bytes in a place. Pinned members are never preempted.
"""

from dataclasses import replace

from roundhouse.scheduler import quotas
from roundhouse.scheduler.inputs import ANYWHERE
from roundhouse.scheduler.placement.victims import (
    clearable_devices,
    earliest_victims,
    select_victims,
    short_in_place,
    short_under_capacity,
    short_under_limit,
)
from roundhouse.scheduler.places import PARTS_PER_DEVICE, Place, node_of
from roundhouse.scheduler.preemption import preempt, rank_candidates
from roundhouse.scheduler.reporting.text import format_devices
from roundhouse.scheduler.snapshot import PoolSnapshot, ReplicaStage
from roundhouse.scheduler.state import Holder, Seat


def enforce_place_sizes(snapshot: PoolSnapshot) -> None:
    """Preempt holders in each place that offers less room than its bound pods hold.

    Ungated pods that are not bound yet do not count, since the bind timeout will withdraw their holders.
    """
    for node in snapshot.nodes.values():
        if node.withdrawn_at is not None:
            snapshot.request_recheck(node.withdrawn_at)
    sizes = _sizes_for_running_pods(snapshot)
    if all(room <= sizes.get(place, room) for place, room in snapshot.granted_room.items()):
        return
    overfull = [place for place, free in _free_beside_bound_pods(snapshot).items() if free < 0]
    for place in overfull:
        in_place = []
        for candidate in rank_candidates(snapshot):
            bound = snapshot.places.room_of(_bound_seats(snapshot, snapshot.holders[candidate.holder_id]))
            if place in bound:
                in_place.append(replace(candidate, room=bound))
        missing = -_free_beside_bound_pods(snapshot)[place]  # victims in earlier places may have freed some
        victims = select_victims(in_place, [short_in_place(place, missing)])
        preempt(snapshot, in_place if victims is None else victims, None, _too_small(snapshot, place))


def _too_small(snapshot: PoolSnapshot, place: Place) -> str:
    """Return the end of the message for a member that is preempted because this place is overfull."""
    if place in snapshot.places.withdrawn:
        return f"because node {node_of(place)} has too few for the pods on it"
    if snapshot.places.is_shared:
        return f"because its device on {node_of(place)} has too little memory for the shares on it"
    where = "the pool" if place == ANYWHERE else f"node {place}"
    return f"because {where} has too few for the pods on it"


def _bound_seats(snapshot: PoolSnapshot, holder: Holder) -> list[Seat]:
    """Return the holder's seats whose pods Kubernetes has bound to a node."""
    return [seat for seat in holder.seats if (pod := snapshot.pod_in(holder.member, seat)) and pod.is_bound]


def _free_beside_bound_pods(snapshot: PoolSnapshot) -> dict[Place, int]:
    """Return, by place, how much room is held by neither a holder's bound pod nor a pod outside the pool.

    The number is negative in an overfull place.
    """
    bound = [seat for holder in snapshot.holders.values() for seat in _bound_seats(snapshot, holder)]
    taken = snapshot.places.room_of(bound)
    return {place: size - taken.get(place, 0) for place, size in _sizes_for_running_pods(snapshot).items()}


def _sizes_for_running_pods(snapshot: PoolSnapshot) -> dict[Place, int]:
    """Return, by place, the room that members' pods may keep. A shared device on a closed node has no limit.

    Device memory that nobody accounts for is included, since stopping a member would not bring it back.
    """
    places = snapshot.places
    if not places.is_shared:
        return {node.name: node.devices - node.foreign_devices for node in snapshot.nodes.values()}
    sizes = {place: size + places.foreign_memory(place) for place, size in places.sizes.items()}
    return sizes | dict.fromkeys(sorted(places.withdrawn), 0)


def enforce_capacity(snapshot: PoolSnapshot) -> None:
    """Bring the granted devices within the pool's capacity.

    Holders that have not started are withdrawn first. If that is not enough, other holders are preempted.
    """
    if _excess(snapshot) <= 0:
        return
    _withdraw_incomplete_pinned_holders(snapshot)
    for candidate in rank_candidates(snapshot):
        if _is_unstarted(snapshot, snapshot.holders[candidate.holder_id]) and _excess(snapshot) > 0:
            snapshot.withdraw_holder(candidate.holder_id)
    ranked = rank_candidates(snapshot)
    if snapshot.places.is_shared:
        cleared = set(clearable_devices(ranked, snapshot.granted_room)[: max(0, int(_excess(snapshot)))])
        victims = [each for each in ranked if not cleared.isdisjoint(each.room)]
    else:
        victims = earliest_victims(ranked, short_under_capacity(_excess(snapshot)))
    preempt(snapshot, victims, None, f"because the pool's capacity is {snapshot.capacity}")


def _excess(snapshot: PoolSnapshot) -> float:
    """Return by how many devices the holders exceed the pool's capacity."""
    return snapshot.places.count_devices(snapshot.granted_room) - snapshot.capacity


def _is_unstarted(snapshot: PoolSnapshot, holder: Holder) -> bool:
    """Return whether the holder was never ready, and still lacks a pod."""
    return holder.ready_at is None and snapshot.stage(holder) == ReplicaStage.GATED


def _withdraw_incomplete_pinned_holders(snapshot: PoolSnapshot) -> None:
    """While the pinned holders alone exceed the capacity, withdraw those that lack a pod, newest first.

    Such a holder may not start its missing pod, and so would hold its other devices for nothing.
    """
    pinned = {
        holder_id: holder
        for holder_id, holder in snapshot.holders.items()
        if snapshot.members[holder.member].pinned
    }
    for holder_id, holder in reversed(list(pinned.items())):
        room = snapshot.places.room_of(seat for each in pinned.values() for seat in each.seats)
        is_incomplete = any(seat.devices for seat in holder.empty_seats)
        if is_incomplete and snapshot.places.count_devices(room) > snapshot.capacity:
            snapshot.withdraw_holder(holder_id)
            del pinned[holder_id]


def enforce_limits(snapshot: PoolSnapshot) -> None:
    """Bring each namespace within its quota's limit.

    Holders that have not started are withdrawn first, the newest first. If that is not enough, other holders
    are preempted. Last go the pinned holders that lack a pod, which the limit would never let start.
    """
    for namespace in snapshot.rules.quotas:
        if quotas.left_under_limit(snapshot, namespace) >= 0:
            continue
        _withdraw_above_limit(snapshot, namespace, pinned=False)
        shortfall = short_under_limit(namespace, -quotas.left_under_limit(snapshot, namespace))
        limit = format_devices(quotas.limit(snapshot, namespace) / PARTS_PER_DEVICE)
        cause = f"because the limit of its namespace is {limit}"
        preempt(snapshot, earliest_victims(rank_candidates(snapshot), shortfall), None, cause)
        _withdraw_above_limit(snapshot, namespace, pinned=True)


def _withdraw_above_limit(snapshot: PoolSnapshot, namespace: str, pinned: bool) -> None:
    """While the namespace exceeds its limit, withdraw its holders that lack a pod, the newest first.

    `pinned` says whether this applies to the holders of its pinned members, or to those of the others.
    """
    for holder_id, holder in reversed(list(snapshot.holders.items())):
        member = snapshot.members[holder.member]
        is_eligible = (member.namespace, member.pinned) == (namespace, pinned) and holder.empty_seats
        if is_eligible and quotas.left_under_limit(snapshot, namespace) < 0:
            snapshot.withdraw_holder(holder_id)
