"""The scheduler's entry point: decides who gets a pool's devices. docs/pools.md states the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from roundhouse.scheduler.admission import serve_queue
from roundhouse.scheduler.inputs import Member, Node, Rules
from roundhouse.scheduler.leftovers import grant_leftovers, leave_faulty_hardware, reassign_stalled_holder
from roundhouse.scheduler.places import node_of, slot_of
from roundhouse.scheduler.reporting import messages
from roundhouse.scheduler.reporting.thrashing import thrashing_changes_at
from roundhouse.scheduler.sharing.placeholders import devices_to_hold
from roundhouse.scheduler.sharing.standby import enforce_standby_limits
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import Decision, PoolState, Preemption
from roundhouse.scheduler.sync import sync_with_cluster, withdraw_blocked_starts
from roundhouse.scheduler.turns import Stall, plan_turns
from roundhouse.scheduler.ungate import release_pods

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
            break
        state = decision.state
    else:
        decision = replace(decision, recheck_at=now + 1)
    return replace(decision, preemptions=tuple(_mention_standby(each, state) for each in preemptions))


def _run_round(snapshot: PoolSnapshot) -> Decision:
    """Make one pass over the pool, and return the decision that results.

    A round updates the snapshot from the cluster, serves the queue, grants the room that is left, and decides
    who stays on standby. It then decides which pods may start, suspend or resume now.
    """
    sync_with_cluster(snapshot)
    leave_faulty_hardware(snapshot)
    reservations = serve_queue(snapshot)
    has_reassigned = reassign_stalled_holder(snapshot, reservations)
    # Room that a preemption or a reassignment leaves over goes to the queue first, in the next round.
    if not has_reassigned and not snapshot.preemptions:
        grant_leftovers(snapshot, reservations)
    withdraw_blocked_starts(snapshot)
    enforce_standby_limits(snapshot)

    turns = plan_turns(snapshot)
    releases = release_pods(snapshot, turns.stalled)
    _explain_stalled_members(snapshot, turns.stalled)
    snapshot.request_recheck(thrashing_changes_at(snapshot.swaps, snapshot.now))
    return Decision(
        state=snapshot.to_state(),
        preemptions=tuple(snapshot.preemptions),
        releases=tuple(releases),
        pods_to_stop=tuple(sorted(snapshot.pods_to_stop())),
        wait_reasons=snapshot.wait_reasons,
        recheck_at=snapshot.recheck_at,
        engine_orders=tuple(turns.engine_orders),
        placeholders=frozenset((node_of(place), slot_of(place)) for place in devices_to_hold(snapshot)),
    )


def _explain_stalled_members(snapshot: PoolSnapshot, stalled: Mapping[HolderId, Stall]) -> None:
    """Record a wait reason for each member whose replicas are all `stalled`.

    A stalled replica has been granted devices that it cannot use yet.
    """
    for name in dict.fromkeys(snapshot.holders[holder_id].member for holder_id in stalled):
        holder_ids = snapshot.holders_of(name)
        if not all(holder_id in stalled for holder_id in holder_ids):
            continue
        reason = messages.stalled(snapshot, snapshot.holders[holder_ids[0]], stalled[holder_ids[0]])
        snapshot.record_wait_reason(name, reason)
        member = snapshot.members[name]
        if member.waiting_since is not None:
            snapshot.request_recheck(member.waiting_since + member.wake_timeout)  # SlowCycle may turn true


def _mention_standby(preemption: Preemption, state: PoolState) -> Preemption:
    """Return the preemption, with a message that says so if its victim is on standby in `state`."""
    if any(standby.member == preemption.victim for standby in state.standby):
        return replace(preemption, message=f"{preemption.message}; its pod goes on standby")
    return preemption
