"""Releases gated pods to their seats, as soon as the seats' devices are really free."""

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
    """Give gated pods the empty seats of the holders that are not stalled, and update all holders' times.

    Returns a release for every seated pod that still has its gate, so a release that failed is repeated.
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
    """Return the holder's seats, with a matching pod in each empty one where the member has such a pod.

    `seated` holds the member and name of every pod that has a seat. The newly seated pods are added to it.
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
    """Return the holder with `loading_since` and `ready_at` brought up to date."""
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
