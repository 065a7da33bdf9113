"""Brings the holders in line with the pods, the nodes and the pool's capacity as they are now.

A holder is a replica that has been granted devices. A seat is one pod's part of that grant, on one node, and
is empty until it has its pod. A pod's shape is its kind, its number of devices and its share. To withdraw a
holder is to take back the grant of a replica that cannot start, which is not reported as an eviction. A place
is a node, or with sharing one device, and room is devices or bytes in a place.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from roundhouse.scheduler import quotas
from roundhouse.scheduler.inputs import ANYWHERE, Member, PodRequest
from roundhouse.scheduler.placement.choose import best_placement
from roundhouse.scheduler.places import FreeRoom, Place, devices_of
from roundhouse.scheduler.sharing.standby import end_unwanted_standbys
from roundhouse.scheduler.shrink import enforce_capacity, enforce_limits, enforce_place_sizes
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot, ReplicaStage
from roundhouse.scheduler.state import Backoff, Holder, Seat, round_timestamp
from roundhouse.scheduler.track_pods import track_pods


class DoublingDelay(NamedTuple):
    """A delay that doubles with each failure, up to a limit."""

    first_seconds: int
    max_seconds: int

    def seconds(self, earlier_failures: int) -> int:
        """Return `first_seconds` doubled for each earlier failure, but at most `max_seconds`."""
        return min(self.first_seconds << min(earlier_failures, 16), self.max_seconds)


BIND_TIMEOUT_SECONDS = 30
ELASTIC_BIND_TIMEOUT_SECONDS = 20 * 60  # long enough for an autoscaler to add a node
RETRY_DELAY = DoublingDelay(5, 5 * 60)
"""How long a member whose pod was not scheduled waits before it is granted devices again."""
PREEMPTION_DELAY = DoublingDelay(5 * 60, 60 * 60)
"""How long such a member waits before it may preempt others on the nodes where it failed."""


class _Move(NamedTuple):
    """A holder whose empty seats no longer suit its pods."""

    holder_id: HolderId
    kept: list[Seat]
    """The seats that stay where they are."""
    unseated: list[PodRequest]
    """The pods that need a new seat."""


def sync_with_cluster(snapshot: PoolSnapshot) -> None:
    """Update the snapshot for everything that has happened since the last decision. This admits no waiter."""
    track_pods(snapshot)
    _remove_unwanted_holders(snapshot)
    _end_backoffs(snapshot)
    _withdraw_unscheduled_holders(snapshot)
    enforce_place_sizes(snapshot)
    _move_unsuitable_seats(snapshot)
    enforce_capacity(snapshot)
    enforce_limits(snapshot)
    end_unwanted_standbys(snapshot)


def _remove_unwanted_holders(snapshot: PoolSnapshot) -> None:
    """Take back the devices of replicas beyond the number that their member asks for.

    A member that wants no replica but may be on standby has lost its last client during a resume. Its pod
    goes back on standby.
    """
    for name, holder_ids in snapshot.holders_by_member().items():
        for holder_id in holder_ids[snapshot.members[name].wanted :]:
            snapshot.remove_holder(holder_id, may_keep_pod=holder_id == holder_ids[0])


def _end_backoffs(snapshot: PoolSnapshot) -> None:
    """End the back-off of each member that has a new revision, or a replica that has just become ready."""
    for name, backoff in list(snapshot.backoffs.items()):
        has_started = any(
            holder.member == name and holder.ready_at is None and snapshot.stage(holder) == ReplicaStage.READY
            for holder in snapshot.holders.values()
        )
        if has_started or backoff.revision != snapshot.members[name].revision:
            snapshot.remove_backoff(name)


def _withdraw_unscheduled_holders(snapshot: PoolSnapshot) -> None:
    """Withdraw each holder with an ungated pod that Kubernetes has not bound to a node in time.

    The holder's member then backs off before it is tried again.
    """
    timeout = ELASTIC_BIND_TIMEOUT_SECONDS if snapshot.rules.elastic else BIND_TIMEOUT_SECONDS
    for holder_id, holder in list(snapshot.holders.items()):
        failed_nodes = set()
        for seat in holder.seats:
            if seat.unbound_since is None:
                continue
            deadline = seat.unbound_since + timeout
            if deadline <= snapshot.now:
                failed_nodes.add(seat.node)
            else:
                snapshot.request_recheck(deadline)
        if failed_nodes:
            snapshot.set_backoff(_next_backoff(snapshot, snapshot.members[holder.member], failed_nodes))
            snapshot.withdraw_holder(holder_id)


def _next_backoff(snapshot: PoolSnapshot, member: Member, failed_nodes: set[str]) -> Backoff:
    """Return the member's back-off after one more failure to be scheduled, on `failed_nodes`."""
    previous = snapshot.backoffs.get(member.name) or Backoff(
        member.name, member.revision, failures=0, nodes=(), retry_at=0, evict_at=0
    )
    earlier_nodes = [node for node in previous.nodes if node not in failed_nodes and node in snapshot.nodes]
    # A retry on free devices does not put off the time at which the member may preempt again.
    evict_at = previous.evict_at
    if evict_at <= snapshot.now:
        evict_at = round_timestamp(snapshot.now + PREEMPTION_DELAY.seconds(previous.failures))
    return replace(
        previous,
        failures=previous.failures + 1,
        nodes=(*earlier_nodes, *sorted(failed_nodes)),
        retry_at=round_timestamp(snapshot.now + RETRY_DELAY.seconds(previous.failures)),
        evict_at=evict_at,
    )


def withdraw_blocked_starts(snapshot: PoolSnapshot) -> None:
    """Withdraw each holder whose pod is about to start or resume on a shared device that cannot take it.

    Such a device has been found fuller than the accounts say, or its node has closed. The newest holders are
    withdrawn first, and pods that are running stay.
    """
    for holder_id, holder in reversed(list(snapshot.holders.items())):
        devices = [
            place
            for seat in holder.seats
            if (pod := snapshot.pod_in(holder.member, seat)) and (pod.node is None or pod.is_suspended)
            for place in devices_of(seat)
        ]
        if any(snapshot.granted_memory[place] > snapshot.places.sizes.get(place, 0) for place in devices):
            snapshot.withdraw_holder(holder_id)


def _move_unsuitable_seats(snapshot: PoolSnapshot) -> None:
    """Move each empty seat that no longer suits its pod. If there is no room, withdraw the seat's holder.

    A seat stops suiting when its place fills up or stops taking pods, or when the member's pods change their
    shape.
    """
    taken = Counter(snapshot.places.room_of(snapshot.filled_seats()))
    moves = []
    for holder_id, holder in snapshot.holders.items():
        kept = holder.filled_seats
        empty = holder.empty_seats
        unseated = []
        for request in _missing_pods(snapshot.members[holder.member], holder):
            if seat := next((seat for seat in empty if _suits(snapshot, seat, request, taken)), None):
                empty.remove(seat)
                kept.append(seat)
                taken.update(snapshot.places.room_of([seat]))
            else:
                unseated.append(request)
        if unseated or empty:
            moves.append(_Move(holder_id, kept, unseated))
    for move in moves:
        _move_or_withdraw(snapshot, move, taken)


def _move_or_withdraw(snapshot: PoolSnapshot, move: _Move, taken: Counter[Place]) -> None:
    """Seat the holder's unseated pods beside the `taken` room, or withdraw the holder. Updates `taken`."""
    holder = snapshot.holders[move.holder_id]
    member = snapshot.members[holder.member]
    places = snapshot.places
    # Even under a capacity that was lowered, the holder may keep as many devices as it had.
    allowed_devices = max(snapshot.capacity, places.count_devices(snapshot.granted_room))
    snapshot.set_seats(move.holder_id, tuple(move.kept))
    free = FreeRoom(
        snapshot.free_beside(taken).by_place,
        allowed_devices - places.count_devices(snapshot.granted_room),
        quotas.left_under_limit(snapshot, member.namespace),
    )
    if placement := best_placement(snapshot, member, move.unseated, free):
        snapshot.set_seats(move.holder_id, (*move.kept, *placement.seats))
        taken.update(placement.room)
    else:
        snapshot.withdraw_holder(move.holder_id)
        taken.subtract(places.room_of(move.kept))


def _missing_pods(member: Member, holder: Holder) -> list[PodRequest]:
    """Return the requests of the pods that the holder's replica still lacks.

    Normally these come from the member's current requests. They are copied from the holder's empty seats
    instead while the current requests are not known, or while the replica has a pod that matches none of
    them.
    """
    in_old_shape = [
        PodRequest(seat.kind, seat.devices, frozenset([seat.node]), seat.share) for seat in holder.empty_seats
    ]
    if not member.pod_requests:
        return in_old_shape
    missing = list(member.pod_requests)
    for seat in holder.filled_seats:
        request = next((request for request in missing if _has_shape(seat, request)), None)
        if request is None:
            return in_old_shape
        missing.remove(request)
    return missing


def _has_shape(seat: Seat, request: PodRequest) -> bool:
    """Return whether the seat is for the same kind of pod, number of devices and share as the request."""
    return (seat.kind, seat.devices, seat.share) == (request.kind, request.devices, request.share)


def _suits(snapshot: PoolSnapshot, seat: Seat, request: PodRequest, taken: Counter[Place]) -> bool:
    """Return whether the pod could start in this empty seat, beside the `taken` room."""
    if not _has_shape(seat, request):
        return False
    if not seat.devices:
        return seat.node == ANYWHERE
    places = snapshot.places
    # The seat is out of date if the pool's `sharing` or its `deviceMemory` has changed.
    if bool(seat.slots) != places.is_shared or seat.memory != places.memory_for(seat.share, seat.node):
        return False
    return request.allows(seat.node) and all(
        max(taken[place] + room, seat.memory) <= places.sizes.get(place, 0)
        for place, room in places.room_of([seat]).items()
    )
