"""Writes the scheduler's state as a pool's status, and reads it back."""

from collections import Counter
from collections.abc import Iterable

from roundhouse.api import pool_status as api
from roundhouse.api.conditions import ConditionBuilder
from roundhouse.api.names import FullName, Object
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.api.timestamps import format_timestamp, parse_timestamp
from roundhouse.scheduler.conditions import pool_conditions, usable_capacity
from roundhouse.scheduler.inputs import NodeCheck
from roundhouse.scheduler.snapshot import PoolSnapshot, ReplicaStage
from roundhouse.scheduler.state import (
    Backoff,
    Decision,
    Holder,
    Leaver,
    PoolState,
    Seat,
    StandbyPod,
    StopCause,
    Swap,
    Waiter,
    round_timestamp,
)
from roundhouse.scheduler.text import format_names

_HOLDER_STATES: dict[ReplicaStage, api.HolderState] = {
    ReplicaStage.GATED: "Waiting",
    ReplicaStage.RELEASED: "Starting",
    ReplicaStage.BOUND: "Loading",
    ReplicaStage.READY: "Ready",
}


def granted_replicas(status: Object, member: str) -> int:
    """Return how many replicas a pool's status lets the endpoint with the full name `member` run.

    The pool's status is the only record of that number.
    """
    holders = status.get("holders")
    if not isinstance(holders, list):
        return 0
    return sum(isinstance(holder, dict) and holder.get("endpoint") == member for holder in holders)


def standby_pod(status: Object, member: str) -> str | None:
    """Return the name of the pod that a pool's status keeps on standby for `member`, or None.

    The pod is listed from the decision to displace the member until the member is granted a replica
    again, or its standby ends. The member must keep a replica for the pod, which is not a granted one.
    """
    entries = status.get("standby")
    if not isinstance(entries, list):
        return None
    pods = (each.get("pod") for each in entries if isinstance(each, dict) and each.get("endpoint") == member)
    return next(pods, None)


def read_node_checks(status: Object) -> dict[str, NodeCheck]:
    """Return the results of the node checks that a pool's status stores, by node."""
    try:
        nodes = api.PoolStatus.model_validate({"nodes": status.get("nodes", [])}).nodes
        return {
            node.name: NodeCheck(
                node.device_memory, node.problem, _read_time(node.checked_at), node.fingerprint
            )
            for node in nodes
        }
    except ValueError:
        return {}


def read_device_ids(status: Object) -> dict[tuple[str, int], str]:
    """Return the devices' UUIDs that a pool's status stores, by node and slot number."""
    try:
        devices = api.PoolStatus.model_validate({"devices": status.get("devices", [])}).devices
    except ValueError:
        return {}
    return {(device.node, device.slot): device.uuid for device in devices if device.uuid}


def devices_free_since(status: Object, member: str) -> float | None:
    """Return when the devices granted to a starting member became free, from the pool's status.

    Returns None if none of the member's replicas is loading on free devices.
    """
    timestamps = (holder.loading_since for holder in read_state(status).holders if holder.member == member)
    return min(filter(None, timestamps), default=None)


def read_state(status: Object) -> PoolState:
    """Return the state that a pool's status stores.

    An unreadable status gives an empty state. The scheduler then adopts the running pods again.
    """
    try:
        stored = api.PoolStatus.model_validate(status | {"conditions": []})
        return PoolState(
            holders=tuple(map(_read_holder, stored.holders)),
            leavers=tuple(map(_read_leaver, stored.leaving)),
            waiters=tuple(map(_read_waiter, stored.waiters)),
            backoffs=tuple(map(_read_backoff, stored.backoffs)),
            cursor=stored.cursor or "",
            standby=tuple(map(_read_standby_pod, stored.standby)),
            swaps=tuple(map(_read_swap, stored.swaps)),
        )
    except ValueError:
        return PoolState()


def _read_holder(holder: api.Holder) -> Holder:
    return Holder(
        member=holder.endpoint,
        seats=tuple(map(_read_seat, holder.seats)),
        queued_at=_read_time(holder.queued_at),
        loading_since=_read_time(holder.loading_since) if holder.loading_since else None,
        ready_at=_read_time(holder.ready_at) if holder.ready_at else None,
        standby_since=_read_time(holder.standby_since) if holder.standby_since else None,
    )


def _read_seat(seat: api.Seat) -> Seat:
    unbound_since = _read_time(seat.unbound_since) if seat.unbound_since else None
    slots = tuple(seat.slots or ())
    return Seat(
        seat.kind, seat.devices, seat.node, seat.pod, unbound_since, slots, seat.share, seat.memory or 0
    )


def _read_leaver(leaver: api.Leaver) -> Leaver:
    cause = StopCause(Reason(leaver.reason), leaver.message or "") if leaver.reason else None
    return Leaver(leaver.endpoint, _read_seat(leaver), cause)


def _read_standby_pod(pod: api.StandbyPod) -> StandbyPod:
    return StandbyPod(pod.endpoint, _read_seat(pod), _read_time(pod.since))


def _read_swap(swap: api.Swap) -> Swap:
    return Swap(_read_time(swap.at), swap.endpoint, tuple(swap.displaced), swap.wake)


def _read_waiter(waiter: api.Waiter) -> Waiter:
    return Waiter(waiter.endpoint, _read_time(waiter.since), tuple(waiter.reserved))


def _read_backoff(backoff: api.Backoff) -> Backoff:
    return Backoff(
        member=backoff.endpoint,
        revision=backoff.revision,
        failures=backoff.failures,
        nodes=tuple(backoff.nodes),
        retry_at=_read_time(backoff.retry_at),
        evict_at=_read_time(backoff.evict_at),
    )


def _read_time(text: str) -> float:
    return round_timestamp(parse_timestamp(text))


def build_status(pool: Pool, snapshot: PoolSnapshot, decision: Decision, spec_problem: str | None) -> Object:
    """Return the pool's status, which stores and explains a decision.

    `snapshot` must be built from `decision.state`. `spec_problem` is the message that says why the pool's
    spec is invalid, or None if the spec is valid.
    """
    state = decision.state
    builder = ConditionBuilder(pool.status, pool.metadata.generation, snapshot.now)
    stalled = [holder.member for holder in state.holders if holder.member in decision.wait_reasons]
    return api.PoolStatus(
        observed_generation=pool.metadata.generation,
        conditions=pool_conditions(builder, snapshot, decision, spec_problem),
        capacity=usable_capacity(snapshot),
        used=sum(seat.devices for seat in (*snapshot.filled_seats(), *snapshot.leaving_seats())),
        holders=[_write_holder(snapshot, holder) for holder in state.holders],
        leaving=[api.Leaver(endpoint=leaver.member, **_seat_fields(leaver.seat)) for leaver in state.leavers],
        waiters=[_write_waiter(snapshot, decision, waiter) for waiter in state.waiters],
        backoffs=[_write_backoff(backoff) for backoff in state.backoffs],
        cursor=state.cursor or None,
        holding=_summarize(holder.member for holder in state.holders if holder.member not in stalled),
        waiting=_summarize([*dict.fromkeys(stalled), *(waiter.member for waiter in state.waiters)]),
    ).dump()


def _write_holder(snapshot: PoolSnapshot, holder: Holder) -> api.Holder:
    """Convert a replica's grant of devices to its entry in the pool's status."""
    return api.Holder(
        endpoint=holder.member,
        devices=holder.devices,
        nodes=[node for node in holder.nodes if node],
        state=_HOLDER_STATES[snapshot.stage(holder)],
        seats=[api.Seat(**_seat_fields(seat)) for seat in holder.seats],
        queued_at=_write_time(holder.queued_at),
        loading_since=None if holder.loading_since is None else _write_time(holder.loading_since),
        ready_at=None if holder.ready_at is None else _write_time(holder.ready_at),
        standby_since=None if holder.standby_since is None else _write_time(holder.standby_since),
    )


def _seat_fields(seat: Seat) -> Object:
    """Return the seat as the keyword arguments of the API's `Seat` and `Leaver`."""
    unbound_since = None if seat.unbound_since is None else _write_time(seat.unbound_since)
    return vars(seat) | {
        "unbound_since": unbound_since,
        "slots": list(seat.slots) or None,
        "memory": seat.memory or None,
    }


def _write_waiter(snapshot: PoolSnapshot, decision: Decision, waiter: Waiter) -> api.Waiter:
    """Convert a queued member to its entry in the pool's status, with the reason why it waits."""
    reason = decision.wait_reasons.get(waiter.member)
    return api.Waiter(
        endpoint=waiter.member,
        devices=snapshot.members[waiter.member].devices_per_replica,
        since=_write_time(waiter.since),
        reserved=list(waiter.reserved),
        message=reason.message if reason else "",
    )


def _write_backoff(backoff: Backoff) -> api.Backoff:
    return api.Backoff(
        endpoint=backoff.member,
        revision=backoff.revision,
        failures=backoff.failures,
        nodes=list(backoff.nodes),
        retry_at=_write_time(backoff.retry_at),
        evict_at=_write_time(backoff.evict_at),
    )


def _write_time(timestamp: float) -> str:
    return format_timestamp(timestamp, "milliseconds")


def _summarize(members: Iterable[str]) -> str | None:
    """Return the members for a column of `kubectl get`, as "a x2, b@one, b@two", or None if there are none.

    A member that occurs several times gets a count. The namespace is shown only where two share a name.
    """
    counts = Counter(members)
    short_names = Counter(FullName.parse(member).name for member in counts)
    entries = []
    for member, count in counts.items():
        short_name = FullName.parse(member).name
        name = short_name if short_names[short_name] == 1 else member
        entries.append(f"{name} x{count}" if count > 1 else name)
    return format_names(entries) or None
