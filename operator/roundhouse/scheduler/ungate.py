"""Releases pods, by lifting their scheduling gates, as soon as their seats' devices are really free.

A holder is a replica that has been granted devices. A seat is one pod's part of that grant, on one node, and
is empty until it has its pod.
"""

from dataclasses import replace

from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import Holder, Release, Seat, devices_by_node, round_timestamp


def stalled_holders(snapshot: PoolSnapshot) -> list[HolderId]:
    """Return the holders that cannot fill their empty seats yet, because other pods still use the devices.

    Devices that are free go to the oldest holder for which they are enough.
    """
    free = snapshot.free_beside([*snapshot.filled_seats(), *snapshot.leaving_seats()])
    free_by_node = dict(free.by_node)
    free_in_total = free.total
    stalled = []
    for holder_id, holder in snapshot.holders.items():
        needed = devices_by_node(holder.empty_seats)
        if not needed:
            continue
        fits_nodes = all(devices <= free_by_node.get(node, 0) for node, devices in needed.items())
        if not fits_nodes or needed.total() > free_in_total:
            stalled.append(holder_id)
            continue
        free_in_total -= needed.total()
        for node, devices in needed.items():
            free_by_node[node] -= devices
    return stalled


def release_pods(snapshot: PoolSnapshot, stalled: list[HolderId]) -> list[Release]:
    """Put gated pods in the holders' empty seats, and return the orders to lift their gates.

    The `stalled` holders, whose devices are not free yet, get no pods. Every holder's `loading_since` and
    `ready_at` are updated. There is an order for every seated pod that still has its gate, so a failed order
    is repeated.
    """
    seated = {(holder.member, seat.pod) for holder in snapshot.holders.values() for seat in holder.seats}
    seated |= {(leaver.member, leaver.seat.pod) for leaver in snapshot.leavers}
    releases = []
    for holder_id in snapshot.holders:
        is_stalled = holder_id in stalled
        if not is_stalled:
            snapshot.set_seats(holder_id, _seat_gated_pods(snapshot, holder_id, seated))
        holder = _with_current_times(snapshot, snapshot.holders[holder_id], is_stalled)
        snapshot.replace_holder(holder_id, holder)
        for seat in holder.seats:
            pod = snapshot.pod_in(holder.member, seat)
            if pod and pod.node is None:
                releases.append(Release(holder.member, pod.name, seat.node))
    return releases


def _seat_gated_pods(
    snapshot: PoolSnapshot, holder_id: HolderId, seated: set[tuple[str, str | None]]
) -> tuple[Seat, ...]:
    """Return the holder's seats, with each empty seat filled if the member has a matching unseated pod.

    `seated` holds a (member, pod name) pair for every pod that has a seat. This function adds the pods that
    it seats.
    """
    holder = snapshot.holders[holder_id]
    seats = list(holder.seats)
    for index, seat in enumerate(seats):
        if seat.pod:
            continue
        matching = [
            pod.name
            for pod in snapshot.members[holder.member].pods
            if (pod.kind, pod.devices) == (seat.kind, seat.devices)
            and not pod.is_terminating
            and (holder.member, pod.name) not in seated
            and snapshot.is_in_right_group(pod, holder_id, seats)
        ]
        if matching:
            seated.add((holder.member, min(matching)))
            seats[index] = replace(seat, pod=min(matching))
    return tuple(seats)


def _with_current_times(snapshot: PoolSnapshot, holder: Holder, is_stalled: bool) -> Holder:
    """Return the holder with `loading_since` and `ready_at` brought up to date.

    Loading begins once the holder is not stalled, which means that its devices are free. Loading ends once
    the replica is ready and no request for it is queued any more.
    """
    ready_since = snapshot.ready_since(holder)
    if ready_since is None:
        if holder.loading_since is None and not is_stalled:
            return replace(holder, loading_since=round_timestamp(snapshot.now))
        return holder

    if holder.ready_at is None:
        holder = replace(holder, ready_at=round_timestamp(min(ready_since, snapshot.now)))
    if holder.loading_since is not None and not snapshot.members[holder.member].has_held_requests:
        holder = replace(holder, loading_since=None)
    return holder
