"""The ledger as a pool's status, and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from roundhouse.api import pool_status as stored
from roundhouse.api.durations import seconds_of
from roundhouse.api.names import Object
from roundhouse.api.pool import Pool
from roundhouse.api.status import Condition
from roundhouse.scheduler.conditions import capacity_of, verdicts
from roundhouse.scheduler.inputs import Member, Node, Rules
from roundhouse.scheduler.snapshot import Books, Stage, instant, listed, load_of
from roundhouse.scheduler.state import Decision, Grant, Leaver, Ledger, Place, Seat, Setback

_STATES: dict[Stage, stored.HolderState] = {
    Stage.GATED: "Waiting",
    Stage.RELEASED: "Starting",
    Stage.BOUND: "Loading",
    Stage.READY: "Ready",
}


def granted(status: Object, member: str) -> int:
    holders = status.get("holders")
    if not isinstance(holders, list):
        return 0
    return sum(isinstance(each, dict) and each.get("endpoint") == member for each in holders)


def free_since(status: Object, member: str) -> float | None:
    """Since when the devices of a member that is starting have been free for it."""
    times = (each.loading_since for each in ledger_of(status).grants if each.member == member)
    return min(filter(None, times), default=None)


def ledger_of(status: Object) -> Ledger:
    """Empty if it cannot be read: the planner then gives the running pods their grants again."""
    try:
        read = stored.PoolStatus.model_validate(status | {"conditions": []})
        return Ledger(
            tuple(_grant(each) for each in read.holders),
            tuple(Leaver(each.endpoint, _seat(each)) for each in read.leaving),
            tuple(Place(each.endpoint, _time(each.since), tuple(each.reserved)) for each in read.waiters),
            tuple(_setback(each) for each in read.backoffs),
            read.cursor or "",
        )
    except ValueError:
        return Ledger()


def _grant(holder: stored.Holder) -> Grant:
    return Grant(
        holder.endpoint,
        tuple(_seat(seat) for seat in holder.seats),
        _time(holder.queued_at),
        _time(holder.loading_since) if holder.loading_since else None,
        _time(holder.ready_at) if holder.ready_at else None,
    )


def _seat(seat: stored.Seat) -> Seat:
    unbound_since = _time(seat.unbound_since) if seat.unbound_since else None
    return Seat(seat.kind, seat.devices, seat.node, seat.pod, unbound_since)


def _setback(each: stored.Backoff) -> Setback:
    times = _time(each.retry_at), _time(each.evict_at)
    return Setback(each.endpoint, each.revision, each.failures, tuple(each.nodes), *times)


def _time(stamp: str) -> float:
    return instant(datetime.fromisoformat(stamp).timestamp())


def status_of(
    pool: Pool,
    nodes: Sequence[Node],
    members: Sequence[Member],
    decision: Decision,
    problem: str | None,
    now: float,
) -> Object:
    spec, ledger = pool.spec, decision.ledger
    rules = Rules(spec.eviction, seconds_of(spec.min_residency), spec.capacity, spec.elastic)
    books = Books(rules, nodes, members, ledger, now)
    held = [seat for grant in ledger.grants for seat in grant.seats if seat.pod]
    stalled = [grant.member for grant in ledger.grants if grant.member in decision.waits]
    return stored.PoolStatus(
        observed_generation=pool.metadata.generation,
        conditions=_conditions(pool, books, decision, problem),
        capacity=capacity_of(books),
        used=load_of([*held, *(each.seat for each in ledger.leavers)]).total(),
        holders=[_holder(books, grant) for grant in ledger.grants],
        leaving=[stored.Leaver(endpoint=each.member, **_seat_fields(each.seat)) for each in ledger.leavers],
        waiters=[_waiter(books, decision, place) for place in ledger.queue],
        backoffs=[_backoff(each) for each in ledger.setbacks],
        cursor=ledger.cursor or None,
        holding=_in_short(grant.member for grant in ledger.grants if grant.member not in stalled),
        waiting=_in_short([*dict.fromkeys(stalled), *(place.member for place in ledger.queue)]),
    ).dump()


def _conditions(pool: Pool, books: Books, decision: Decision, problem: str | None) -> list[Condition]:
    before = pool.status.get("conditions")
    since = {
        (each.get("type"), each.get("status")): each.get("lastTransitionTime")
        for each in (before if isinstance(before, list) else ())
        if isinstance(each, dict)
    }
    now = f"{datetime.fromtimestamp(books.now, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=str(reason),
            message=message,
            observed_generation=pool.metadata.generation,
            last_transition_time=since.get((kind, str(holds))) or now,
        )
        for kind, (holds, reason, message) in verdicts(books, decision, problem).items()
    ]


def _holder(books: Books, grant: Grant) -> stored.Holder:
    return stored.Holder(
        endpoint=grant.member,
        devices=grant.devices,
        nodes=[node for node in grant.nodes if node],
        state=_STATES[books.stage(grant)],
        seats=[stored.Seat(**_seat_fields(seat)) for seat in grant.seats],
        queued_at=_stamp(grant.queued_at),
        loading_since=None if grant.loading_since is None else _stamp(grant.loading_since),
        ready_at=None if grant.ready_at is None else _stamp(grant.ready_at),
    )


def _seat_fields(seat: Seat) -> Object:
    return vars(seat) | {"unbound_since": None if seat.unbound_since is None else _stamp(seat.unbound_since)}


def _waiter(books: Books, decision: Decision, place: Place) -> stored.Waiter:
    member, wait = books.members.get(place.member), decision.waits.get(place.member)
    return stored.Waiter(
        endpoint=place.member,
        devices=sum(part.devices for part in member.parts) if member else 0,
        since=_stamp(place.since),
        reserved=list(place.reserved),
        message=wait.message if wait else "",
    )


def _backoff(setback: Setback) -> stored.Backoff:
    return stored.Backoff(
        endpoint=setback.member,
        revision=setback.revision,
        failures=setback.failures,
        nodes=list(setback.nodes),
        retry_at=_stamp(setback.retry_at),
        evict_at=_stamp(setback.evict_at),
    )


def _stamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _in_short(members: Iterable[str]) -> str | None:
    counts = Counter(members)
    names = Counter(member.partition("@")[0] for member in counts)

    def short(member: str) -> str:
        name = member.partition("@")[0]
        return (name if names[name] == 1 else member) + (f" x{counts[member]}" if counts[member] > 1 else "")

    return listed(map(short, counts)) or None
