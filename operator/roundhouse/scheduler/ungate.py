"""Releases pods, by lifting their scheduling gates, as soon as their seats' devices are really free.

A holder is a replica that has been granted devices. A seat is one pod's part of that grant, on one node, and
is empty until it has its pod.
"""

from collections.abc import Collection
from dataclasses import replace

from roundhouse.scheduler.places import devices_of
from roundhouse.scheduler.sharing.stop_causes import suits_pool
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import Holder, Release, Seat, round_timestamp


def release_pods(snapshot: PoolSnapshot, stalled: Collection[HolderId]) -> list[Release]:
    """Put gated pods in the holders' empty seats, and return the orders to lift their gates.

    The `stalled` holders, whose devices are not free yet, get no pods. Every holder's `loading_since` and
    `ready_at` are updated. There is an order for every seated pod that still has its gate, so a failed order
    is repeated.
    """
    releases = []
    for holder_id in snapshot.holders:
        is_stalled = holder_id in stalled
        if not is_stalled:
            snapshot.set_seats(holder_id, _with_gated_pods(snapshot, holder_id))
        holder = _with_current_times(snapshot, snapshot.holders[holder_id], is_stalled)
        snapshot.replace_holder(holder_id, holder)
        for seat in holder.seats:
            pod = snapshot.pod_in(holder.member, seat)
            if pod and pod.node is None and all(map(snapshot.places.is_ready, devices_of(seat))):
                releases.append(_release(snapshot, holder.member, pod.name, seat))
    return releases


def has_gated_pod(snapshot: PoolSnapshot, holder_id: HolderId) -> bool:
    """Return whether the holder's member has a gated pod for one of the holder's empty seats."""
    return _with_gated_pods(snapshot, holder_id) != snapshot.holders[holder_id].seats


def _release(snapshot: PoolSnapshot, member: str, pod: str, seat: Seat) -> Release:
    """Return the order to lift the gate of a member's pod, which with sharing names the seat's devices."""
    slots = [snapshot.places.slots[place] for place in devices_of(seat)]
    if not slots:
        return Release(member, pod, seat.node)
    check = snapshot.nodes[seat.node].check
    node_device_memory = check.device_memory if check else snapshot.places.device_memory(seat.node)
    # An engine uses the same fraction of each of its devices. That fraction is worked out from the largest
    # device, so that the engine stays within its share on all of them.
    device_memory = max(slot.device_memory or node_device_memory for slot in slots)
    device_ids = tuple(slot.uuid for slot in slots)
    return Release(member, pod, seat.node, seat.slots, device_ids, seat.memory, device_memory)


def _with_gated_pods(snapshot: PoolSnapshot, holder_id: HolderId) -> tuple[Seat, ...]:
    """Return the holder's seats, with each empty seat filled if the member has a matching unseated pod."""
    holder = snapshot.holders[holder_id]
    if all(seat.pod for seat in holder.seats):
        return holder.seats
    seated = snapshot.seated_pods(holder.member)
    seats = list(holder.seats)
    for index, seat in enumerate(seats):
        if seat.pod:
            continue
        matching = [
            pod.name
            for pod in snapshot.members[holder.member].pods
            if (pod.kind, pod.devices, pod.share) == (seat.kind, seat.devices, seat.share)
            and not pod.is_terminating
            and pod.name not in seated
            and suits_pool(snapshot, pod)
            and snapshot.is_in_right_group(pod, holder_id, seats)
        ]
        if matching:
            seated.add(min(matching))
            seats[index] = replace(seat, pod=min(matching))
    return tuple(seats)


def _with_current_times(snapshot: PoolSnapshot, holder: Holder, is_stalled: bool) -> Holder:
    """Return the holder with `loading_since` and `ready_at` brought up to date.

    Loading begins once the holder is not stalled, which means that its devices are free. Loading ends once
    the replica is ready and no request for it is queued any more. A resume is not loading.
    """
    if holder.standby_since is not None:
        return holder
    ready_since = snapshot.ready_since(holder)
    if ready_since is None:
        if holder.loading_since is None and not is_stalled:
            return replace(holder, loading_since=round_timestamp(snapshot.now))
        # On a shared device, another member may begin to start while this holder still has no pod. The holder
        # is then stalled again, and that wait must not count as loading.
        if is_stalled and snapshot.places.is_shared and not holder.filled_seats:
            return replace(holder, loading_since=None)
        return holder

    if holder.ready_at is None:
        holder = replace(holder, ready_at=round_timestamp(min(ready_since, snapshot.now)))
    if holder.loading_since is not None and not snapshot.members[holder.member].has_held_requests:
        holder = replace(holder, loading_since=None)
    return holder
