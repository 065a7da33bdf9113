"""Writes the scheduler's state as a pool's status, and reads it back."""

from collections import Counter
from collections.abc import Iterable, Sequence

from roundhouse.api import pool_status as api
from roundhouse.api.conditions import ConditionBuilder
from roundhouse.api.names import FullName, Object
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.api.timestamps import format_timestamp, parse_timestamp
from roundhouse.scheduler.inputs import NodeCheck, SlotState
from roundhouse.scheduler.places import node_of
from roundhouse.scheduler.reporting.conditions import pool_conditions, unusable, usable_capacity
from roundhouse.scheduler.reporting.text import format_names
from roundhouse.scheduler.sharing.standby import host_memory_of, host_memory_of_holders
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

_HOLDER_STATES: dict[ReplicaStage, api.HolderState] = {
    ReplicaStage.GATED: "Waiting",
    ReplicaStage.RELEASED: "Starting",
    ReplicaStage.BOUND: "Loading",
    ReplicaStage.READY: "Ready",
}
_DEVICE_STATES: dict[SlotState, api.DeviceState] = {
    SlotState.STARTING: "Starting",
    SlotState.READY: "Ready",
    SlotState.LOST: "Lost",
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
                node.device_memory,
                node.problem,
                _read_time(node.checked_at),
                node.fingerprint,
                node.placeholder_problem,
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


def status_for_unreadable_spec(pool: Object, problem: str, now: float) -> Object:
    """Return the status of a pool whose spec cannot be parsed. All but its conditions stay as they are."""
    status: Object = pool.get("status") or {}
    generation = pool["metadata"].get("generation", 0)
    conditions = unusable(ConditionBuilder(status, generation, now), Reason.INVALID_SPEC, problem)
    return status | api.PoolStatus(observed_generation=generation, conditions=conditions).dump()


def build_status(
    pool: Pool,
    snapshot: PoolSnapshot,
    decision: Decision,
    spec_problem: str | None,
    refusals: Sequence[str] = (),
) -> Object:
    """Return the pool's status, which stores and explains a decision.

    `snapshot` must be built from `decision.state`. `spec_problem` is the message that says why the pool's
    spec is invalid, or None if the spec is valid. `refusals` are the messages about refused writes to pods.
    """
    state = decision.state
    builder = ConditionBuilder(pool.status, pool.metadata.generation, snapshot.now)
    # A resuming holder never counts as stalled, so that the steps of a swap do not change the status.
    starting = (holder.member for holder in state.holders if holder.standby_since is None)
    stalled = [member for member in starting if member in decision.wait_reasons]
    seats_with_pods = [*snapshot.filled_seats(), *(each.seat for each in snapshot.ungranted_pods())]
    return api.PoolStatus(
        observed_generation=pool.metadata.generation,
        conditions=pool_conditions(builder, snapshot, decision, spec_problem, refusals),
        capacity=usable_capacity(snapshot),
        used=snapshot.places.count_devices(snapshot.places.room_of(seats_with_pods)),
        holders=[_write_holder(snapshot, holder) for holder in state.holders],
        leaving=[_write_leaver(leaver) for leaver in state.leavers],
        standby=[_write_standby_pod(snapshot, standby) for standby in state.standby],
        waiters=[_write_waiter(snapshot, decision, waiter) for waiter in state.waiters],
        backoffs=[_write_backoff(backoff) for backoff in state.backoffs],
        devices=_write_devices(snapshot),
        nodes=_write_nodes(snapshot),
        swaps=[_write_swap(swap) for swap in state.swaps],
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
        state=_HOLDER_STATES[snapshot.stage(holder)] if holder.standby_since is None else "Resuming",
        seats=[api.Seat(**_seat_fields(seat)) for seat in holder.seats],
        queued_at=_write_time(holder.queued_at),
        loading_since=None if holder.loading_since is None else _write_time(holder.loading_since),
        ready_at=None if holder.ready_at is None else _write_time(holder.ready_at),
        standby_since=None if holder.standby_since is None else _write_time(holder.standby_since),
    )


def _write_leaver(leaver: Leaver) -> api.Leaver:
    """Convert a pod that must stop to its entry in the pool's status."""
    reason, message = (leaver.cause.reason, leaver.cause.message) if leaver.cause else (None, None)
    return api.Leaver(endpoint=leaver.member, reason=reason, message=message, **_seat_fields(leaver.seat))


def _write_standby_pod(snapshot: PoolSnapshot, standby: StandbyPod) -> api.StandbyPod:
    """Convert a pod on standby to its entry in the pool's status, with the memory that it keeps."""
    return api.StandbyPod(
        endpoint=standby.member,
        since=_write_time(standby.since),
        remainder=snapshot.remainder_of(standby),
        host_memory=host_memory_of(snapshot, standby),
        **_seat_fields(standby.seat),
    )


def _write_devices(snapshot: PoolSnapshot) -> list[api.Device]:
    """Return an entry for each device that has a placeholder pod, with the memory that is given out on it."""
    return [
        api.Device(
            node=node_of(place),
            slot=slot.number,
            state=_DEVICE_STATES[slot.state],
            uuid=slot.uuid or None,
            memory=snapshot.places.device_memory(node_of(place)),
            used=snapshot.granted_memory[place] + sum(map(snapshot.remainder_of, snapshot.standby_on(place))),
        )
        for place, slot in snapshot.places.slots.items()
    ]


def _write_nodes(snapshot: PoolSnapshot) -> list[api.CheckedNode]:
    """Return an entry for each node that has been checked, with the host memory that standby takes on it."""
    host_memory = host_memory_of_holders(snapshot)
    for standby in snapshot.standby.values():
        host_memory[standby.seat.node] += host_memory_of(snapshot, standby)
    return [
        api.CheckedNode(
            name=node.name,
            device_memory=check.device_memory,
            problem=check.problem,
            placeholder_problem=check.placeholder_problem,
            checked_at=_write_time(check.checked_at),
            fingerprint=check.fingerprint,
            standby_memory_used=host_memory[node.name],
        )
        for node in snapshot.nodes.values()
        if (check := node.check)
    ]


def _write_swap(swap: Swap) -> api.Swap:
    at = _write_time(swap.at)
    return api.Swap(at=at, endpoint=swap.member, displaced=list(swap.displaced), wake=swap.wake)


def _seat_fields(seat: Seat) -> Object:
    """Return the seat as the keyword arguments of the API's `Seat`, `Leaver` and `StandbyPod`."""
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
