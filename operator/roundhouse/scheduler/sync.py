"""Brings the holders in line with the pods, the nodes and the pool's capacity as they are now.

A holder is a replica that has been granted devices. A seat is one pod's part of that grant, on one node, and
is empty until it has its pod. A pod's shape is its kind and its number of devices. To withdraw a holder is to
take back the grant of a replica that cannot start, which is not reported as an eviction.
"""

from dataclasses import replace
from typing import NamedTuple

from roundhouse.scheduler.inputs import ANYWHERE, Member, PodRequest
from roundhouse.scheduler.placement import best_placement
from roundhouse.scheduler.preemption import Candidate, preempt, rank_candidates, select_victims
from roundhouse.scheduler.snapshot import FreeDevices, HolderId, PoolSnapshot, ReplicaStage
from roundhouse.scheduler.state import Backoff, Holder, Seat, devices_by_node, round_timestamp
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
    _enforce_node_sizes(snapshot)
    _move_unsuitable_seats(snapshot)
    _enforce_capacity(snapshot)


def _remove_unwanted_holders(snapshot: PoolSnapshot) -> None:
    """Take back the devices of replicas beyond the number that their member asks for."""
    for name, holder_ids in snapshot.holders_by_member().items():
        for holder_id in holder_ids[snapshot.members[name].wanted :]:
            snapshot.remove_holder(holder_id)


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


def _enforce_node_sizes(snapshot: PoolSnapshot) -> None:
    """Preempt holders on each node that offers fewer devices than its bound pods hold.

    Ungated pods that are not bound yet do not count, since the bind timeout will withdraw their holders.
    """
    overfull = [node for node, free in _free_beside_bound_pods(snapshot).items() if free < 0]
    for node in overfull:
        on_node = []
        for candidate in rank_candidates(snapshot):
            bound = devices_by_node(_bound_seats(snapshot, snapshot.holders[candidate.holder_id]))
            if bound[node]:
                on_node.append(replace(candidate, devices=bound))
        missing = -_free_beside_bound_pods(snapshot)[node]  # victims on earlier nodes may have freed some
        victims = select_victims(on_node, {node: missing}, 0)
        where = "the pool" if node == ANYWHERE else f"node {node}"
        cause = f"because {where} has too few for the pods on it"
        preempt(snapshot, on_node if victims is None else victims, None, cause)


def _bound_seats(snapshot: PoolSnapshot, holder: Holder) -> list[Seat]:
    """Return the holder's seats whose pods Kubernetes has bound to a node."""
    return [seat for seat in holder.seats if (pod := snapshot.pod_in(holder.member, seat)) and pod.is_bound]


def _free_beside_bound_pods(snapshot: PoolSnapshot) -> dict[str, int]:
    """Return, by node, how many devices are held by neither a holder's bound pod nor a pod outside the pool.

    The number is negative on an overfull node. Nodes that take no new pods are left out.
    """
    bound = [seat for holder in snapshot.holders.values() for seat in _bound_seats(snapshot, holder)]
    return snapshot.free_beside(bound).by_node


def _move_unsuitable_seats(snapshot: PoolSnapshot) -> None:
    """Move each empty seat that no longer suits its pod. If there is no room, withdraw the seat's holder.

    A seat stops suiting when its node fills up or stops taking pods, or when the member's pods change their
    shape.
    """
    taken = snapshot.filled_seats()
    moves = []
    for holder_id, holder in snapshot.holders.items():
        kept = holder.filled_seats
        empty = holder.empty_seats
        unseated = []
        for request in _missing_pods(snapshot.members[holder.member], holder):
            if seat := next((seat for seat in empty if _suits(snapshot, seat, request, taken)), None):
                empty.remove(seat)
                kept.append(seat)
                taken.append(seat)
            else:
                unseated.append(request)
        if unseated or empty:
            moves.append(_Move(holder_id, kept, unseated))
    for move in moves:
        _move_or_withdraw(snapshot, move, taken)


def _move_or_withdraw(snapshot: PoolSnapshot, move: _Move, taken: list[Seat]) -> None:
    """Seat the holder's unseated pods beside the `taken` seats, or withdraw the holder. Updates `taken`."""
    holder = snapshot.holders[move.holder_id]
    # Even under a capacity that was lowered, the holder may keep as many devices as it had.
    given_up = holder.devices - sum(seat.devices for seat in move.kept)
    ungranted = max(snapshot.free_after_drains().total, 0)
    free = FreeDevices(snapshot.free_beside(taken).by_node, given_up + ungranted)
    if placement := best_placement(snapshot, holder.member, move.unseated, free):
        snapshot.set_seats(move.holder_id, (*move.kept, *placement.seats))
        taken += placement.seats
    else:
        snapshot.withdraw_holder(move.holder_id)
        for seat in move.kept:
            taken.remove(seat)


def _missing_pods(member: Member, holder: Holder) -> list[PodRequest]:
    """Return the requests of the pods that the holder's replica still lacks.

    Normally these come from the member's current requests. They are copied from the holder's empty seats
    instead while the current requests are not known, or while the replica has a pod that matches none of
    them.
    """
    in_old_shape = [
        PodRequest(seat.kind, seat.devices, frozenset([seat.node])) for seat in holder.empty_seats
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
    """Return whether the seat is for the same kind of pod and the same number of devices as the request."""
    return (seat.kind, seat.devices) == (request.kind, request.devices)


def _suits(snapshot: PoolSnapshot, seat: Seat, request: PodRequest, taken: list[Seat]) -> bool:
    """Return whether the pod could start in this empty seat, beside the `taken` seats."""
    if not _has_shape(seat, request):
        return False
    if not seat.devices:
        return seat.node == ANYWHERE
    return request.allows(seat.node) and snapshot.free_beside(taken).by_node.get(seat.node, 0) >= seat.devices


def _enforce_capacity(snapshot: PoolSnapshot) -> None:
    """Bring the granted devices within the pool's capacity.

    Holders that have not started are withdrawn first. If that is not enough, other holders are preempted.
    """
    if _excess(snapshot) <= 0:
        return
    _withdraw_incomplete_pinned_holders(snapshot)
    for candidate in rank_candidates(snapshot):
        holder = snapshot.holders[candidate.holder_id]
        is_unstarted = holder.ready_at is None and snapshot.stage(holder) == ReplicaStage.GATED
        if is_unstarted and _excess(snapshot) > 0:
            snapshot.withdraw_holder(candidate.holder_id)
    victims = _lowest_ranked_victims(rank_candidates(snapshot), _excess(snapshot))
    preempt(snapshot, victims, None, f"because the pool's capacity is {snapshot.capacity}")


def _excess(snapshot: PoolSnapshot) -> float:
    """Return by how many devices the holders exceed the pool's capacity."""
    return -snapshot.free_after_drains().total


def _withdraw_incomplete_pinned_holders(snapshot: PoolSnapshot) -> None:
    """While the pinned holders alone exceed the capacity, withdraw those that lack a pod, newest first.

    Such a holder may not start its missing pod, and so would hold its other devices for nothing.
    """
    pinned = {
        holder_id: holder
        for holder_id, holder in snapshot.holders.items()
        if snapshot.members[holder.member].pinned
    }
    excess = sum(holder.devices for holder in pinned.values()) - snapshot.capacity
    for holder_id, holder in reversed(pinned.items()):
        if excess > 0 and any(seat.devices for seat in holder.empty_seats):
            snapshot.withdraw_holder(holder_id)
            excess -= holder.devices


def _lowest_ranked_victims(ranked: list[Candidate], devices: float) -> list[Candidate]:
    """Return victims that free `devices`, from as early in `ranked` as possible, or else all of `ranked`.

    The number of victims does not matter here, unlike when a queued member preempts: it is better to preempt
    several holders of low priority than one of high priority.
    """
    for end in range(len(ranked) + 1):
        victims = select_victims(ranked[:end], {}, devices)
        if victims is not None:
            return victims
    return ranked
