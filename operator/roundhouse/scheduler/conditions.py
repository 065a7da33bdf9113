"""Works out the capacity and the conditions that a pool's status shows."""

from math import ceil

from roundhouse.api.conditions import ConditionBuilder
from roundhouse.api.durations import format_duration
from roundhouse.api.status import Condition, Reason
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Decision
from roundhouse.scheduler.text import format_names


def usable_capacity(snapshot: PoolSnapshot) -> int:
    """Return how many devices the pool's members can have.

    On a closed node, which takes no new pods, only the devices that members' pods already use count.
    """
    on_open_nodes = sum(max(0, free) for free in snapshot.free_beside([]).by_node.values())
    on_closed_nodes = sum(seat.devices for seat in snapshot.filled_seats() if not snapshot.is_open(seat.node))
    return int(min(on_open_nodes + on_closed_nodes, snapshot.capacity))


def pool_conditions(
    builder: ConditionBuilder, snapshot: PoolSnapshot, decision: Decision, spec_problem: str | None
) -> list[Condition]:
    """Return the pool's Ready and Degraded conditions.

    `spec_problem` is the message that says why the pool's spec is invalid, or None if the spec is valid.
    """
    if spec_problem:
        return _unusable(builder, Reason.INVALID_SPEC, spec_problem)
    if not usable_capacity(snapshot):
        return _unusable(builder, Reason.NO_DEVICES, _why_no_devices(snapshot))

    ready = builder.build("Ready", True, Reason.SERVING, "")
    late = [*_late_holders(snapshot, decision), *_late_waiters(snapshot, decision)]
    if not late:
        return [ready, builder.build("Degraded", False, Reason.HEALTHY, "")]
    names = format_names(f"{name} ({format_duration(snapshot.members[name].wake_timeout)})" for name in late)
    message = (
        f"the queue is not served within the wakeTimeout of {names};"
        " add devices, lower minResidency or raise scaling.wakeTimeout"
    )
    return [ready, builder.build("Degraded", True, Reason.SLOW_CYCLE, message)]


def _unusable(builder: ConditionBuilder, reason: Reason, message: str) -> list[Condition]:
    """Return Ready=False and Degraded=True, both with this reason and message."""
    return [builder.build("Ready", False, reason, message), builder.build("Degraded", True, reason, message)]


def _why_no_devices(snapshot: PoolSnapshot) -> str:
    """Return the message that says why the pool has no device for its members."""
    offering = [node for node in snapshot.nodes.values() if node.devices]
    if not offering:
        return "no node of the pool offers its devices; check nodeSelector, and that the device plugin runs"
    if not any(node.is_open for node in offering):
        names = format_names(node.name for node in offering)
        return f"its nodes are cordoned, not ready or have no healthy device: {names}"
    return "pods outside the pool hold all of its devices"


def _late_holders(snapshot: PoolSnapshot, decision: Decision) -> list[str]:
    """Return the members that were granted devices, but still wait for them after their wake timeout."""
    late = []
    for name in snapshot.holders_by_member():
        member = snapshot.members[name]
        if name not in decision.wait_reasons or member.waiting_since is None:
            continue
        if snapshot.now >= member.waiting_since + member.wake_timeout:
            late.append(name)
    return late


def _late_waiters(snapshot: PoolSnapshot, decision: Decision) -> list[str]:
    """Return the queued members that have passed their wake timeout, or are forecast to pass it.

    The forecast assumes that loading takes no time, and that the devices of unpinned members change hands
    once in every `minResidency`. Members that can never fit are left out.
    """
    pinned = sum(each.devices for each in snapshot.holders.values() if snapshot.members[each.member].pinned)
    shared_devices = max(1, usable_capacity(snapshot) - pinned)
    queued_devices = 0
    late = []
    for waiter in snapshot.queue():
        member = snapshot.members[waiter.member]
        reason = decision.wait_reasons.get(waiter.member)
        if reason is None or reason.never_fits:
            continue
        earliest_start = max(waiter.since, reason.not_before or 0)
        if waiter.reserved:
            queued_devices += member.devices_per_replica
            turns_ahead = ceil(queued_devices / shared_devices) - 1
            earliest_start += turns_ahead * snapshot.rules.min_residency
        if max(snapshot.now, earliest_start) >= waiter.since + member.wake_timeout:
            late.append(member.name)
    return late
