"""The scheduler's entry point: decides who gets a pool's devices. docs/pools.md states the rules."""

from collections.abc import Sequence
from dataclasses import replace

from roundhouse.scheduler import messages
from roundhouse.scheduler.admission import grant_leftovers, reassign_stalled_holder, serve_queue
from roundhouse.scheduler.inputs import Member, Node, Rules
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import Decision, PoolState, Preemption
from roundhouse.scheduler.sync import sync_with_cluster
from roundhouse.scheduler.ungate import release_pods, stalled_holders

_MAX_ROUNDS = 16


def schedule(
    rules: Rules, nodes: Sequence[Node], members: Sequence[Member], state: PoolState, now: float
) -> Decision:
    """Return the pool's next state, and the actions that follow from it.

    `state` is the result of the last decision. A later step of a round can make room for an earlier step, so
    rounds repeat until the state is stable. If the state is not stable after `_MAX_ROUNDS`, the decision asks
    for a recheck in one second.
    """
    preemptions: list[Preemption] = []
    for _ in range(_MAX_ROUNDS):
        decision = _run_round(PoolSnapshot(rules, nodes, members, state, now))
        preemptions += decision.preemptions
        if decision.state == state:
            return replace(decision, preemptions=tuple(preemptions))
        state = decision.state
    return replace(decision, preemptions=tuple(preemptions), recheck_at=now + 1)


def _run_round(snapshot: PoolSnapshot) -> Decision:
    """Make one pass over the pool, and return the decision that results.

    A round updates the snapshot from the cluster, serves the queue, grants the devices that are left, and
    lifts the scheduling gates of the pods that can start.
    """
    sync_with_cluster(snapshot)
    reservations = serve_queue(snapshot)
    has_reassigned = reassign_stalled_holder(snapshot, stalled_holders(snapshot), reservations)
    # Devices that a preemption or a reassignment leaves over go to the queue first, in the next round.
    if not has_reassigned and not snapshot.preemptions:
        grant_leftovers(snapshot, reservations)
    stalled = stalled_holders(snapshot)
    releases = release_pods(snapshot, stalled)
    _explain_stalled_members(snapshot, stalled)
    return snapshot.to_decision(releases)


def _explain_stalled_members(snapshot: PoolSnapshot, stalled: list[HolderId]) -> None:
    """Record a wait reason for each member whose replicas are all `stalled`.

    A stalled replica has been granted devices that other pods still use.
    """
    for name, holder_ids in snapshot.holders_by_member().items():
        if not all(holder_id in stalled for holder_id in holder_ids):
            continue
        snapshot.record_wait_reason(name, messages.draining(snapshot, snapshot.holders[holder_ids[0]]))
        member = snapshot.members[name]
        if member.waiting_since is not None:
            snapshot.request_recheck(member.waiting_since + member.wake_timeout)  # SlowCycle may turn true
