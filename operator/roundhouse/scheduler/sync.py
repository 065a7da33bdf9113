"""Brings the grants in line with the pods, nodes and cap as they are now."""

from dataclasses import replace

from roundhouse.scheduler.inputs import ANYWHERE, Member, Part, Pod
from roundhouse.scheduler.placement import best_plan
from roundhouse.scheduler.preemption import candidates, fewest
from roundhouse.scheduler.snapshot import Books, Room, Stage, instant, load_of
from roundhouse.scheduler.state import Grant, Leaver, Seat, Setback

BIND_TIMEOUT = 30
ELASTIC_BIND_TIMEOUT = 20 * 60
# The first and the longest wait, doubling between them.
RETRY_BACKOFF = (5, 5 * 60)
EVICTION_BACKOFF = (5 * 60, 60 * 60)


def keep_up(books: Books) -> None:
    _follow_pods(books)
    for name, numbers in books.replicas().items():
        for number in numbers[books.members[name].wanted :]:
            books.remove(number)
    _expire(books)
    _respect_nodes(books)
    _reseat(books)
    _respect_cap(books)


def _follow_pods(books: Books) -> None:
    """Every pod that holds devices ends up in a grant's seat or among the leavers."""
    known = {(each.member, each.seat.pod): each.seat for each in books.leavers}
    known |= {(grant.member, seat.pod): seat for grant in books.grants.values() for seat in grant.seats}
    replicas = books.replicas()
    books.leavers = []
    strangers: list[tuple[Member, list[Seat]]] = []
    for name, member in books.members.items():
        live: dict[str | None, Seat] = {}
        for pod in sorted(member.pods, key=lambda pod: (pod.ready_since is None, not pod.is_bound, pod.name)):
            seat = _seat_of(books, pod, known.get((name, pod.name)))
            if seat and pod.is_stopping:
                books.leavers.append(Leaver(name, seat))
            elif seat:
                live[pod.name] = seat
        own = {number: books.grants[number] for number in replicas.get(name, ())}
        seated = {seat.pod: live.pop(seat.pod) for g in own.values() for seat in g.seats if seat.pod in live}
        for number, grant in own.items():
            seats = _refilled(books, number, seated, live)
            books.grants[number] = grant if seats == grant.seats else replace(grant, seats=seats)
        unknown = [seat for pod, seat in live.items() if (name, pod) not in known]
        books.leavers += [_leaver(name, seat) for seat in live.values() if seat not in unknown]
        if unknown:
            strangers.append((member, unknown))
    for member, unknown in sorted(strangers, key=lambda each: (not each[0].pinned, -each[0].priority)):
        _adopt(books, member, unknown, member.wanted - len(replicas.get(member.name, ())))


def _seat_of(books: Books, pod: Pod, before: Seat | None) -> Seat | None:
    node = pod.node
    if node is None and before and not pod.is_stopping:
        node = before.node
    if node is None:
        return None
    unbound_since = None
    # Not from the decision to release it: an operator that was away meanwhile has not lifted the gate.
    if pod.node is not None and not pod.is_bound and not pod.is_stopping:
        unbound_since = (
            instant(books.now) if not before or before.unbound_since is None else before.unbound_since
        )
    return Seat(pod.kind, pod.devices, node if books.is_located else ANYWHERE, pod.name, unbound_since)


def _leaver(member: str, seat: Seat) -> Leaver:
    return Leaver(member, replace(seat, unbound_since=None))


def _refilled(
    books: Books, number: int, seated: dict[str | None, Seat], spare: dict[str | None, Seat]
) -> tuple[Seat, ...]:
    """Kubernetes keeps a pod that was meant to go sooner than make a new one."""
    grant = books.grants[number]
    seats = [seated.get(seat.pod) or Seat(seat.kind, seat.devices, seat.node) for seat in grant.seats]
    for index, seat in enumerate(seats):
        for name, other in () if seat.pod else spare.items():
            if other.kind == seat.kind and books.may_seat(
                number, seats, books.pods[grant.member, name or ""]
            ):
                seats[index] = spare.pop(name)
                break
    return tuple(seats)


def _adopt(books: Books, member: Member, seats: list[Seat], most: int) -> None:
    """Pods that began outside the pool, or whose ledger was lost, are not restarted for that."""
    for _ in range(min(most, len(seats))):
        groups = [books.pods[member.name, seat.pod or ""].group for seat in seats]
        rest = [seat for seat, group in zip(seats, groups, strict=True) if group == groups[0]]
        taken = []
        for kind in [part.kind for part in member.parts] or [seat.kind for seat in seats[:1]]:
            if seat := next((seat for seat in rest if seat.kind == kind), None):
                rest.remove(seat)
                taken.append(seat)
        room, load = books.ungranted(), load_of(taken)
        is_promised = any(room.nodes.get(node, devices) < devices for node, devices in load.items())
        if not taken or load.total() > room.total or (is_promised and not member.is_joining):
            break
        books.add(Grant(member.name, tuple(taken), instant(books.now)))
        seats = [seat for seat in seats if seat not in taken]
    books.leavers += [_leaver(member.name, seat) for seat in seats]


def _expire(books: Books) -> None:
    for name, setback in list(books.setbacks.items()):
        has_started = any(
            grant.member == name and grant.ready_at is None and books.stage(grant) == Stage.READY
            for grant in books.grants.values()
        )
        if has_started or setback.revision != books.members[name].revision:
            del books.setbacks[name]
    timeout = ELASTIC_BIND_TIMEOUT if books.rules.elastic else BIND_TIMEOUT
    for number, grant in list(books.grants.items()):
        nodes = [
            seat.node
            for seat in grant.seats
            if seat.unbound_since is not None and books.is_due(seat.unbound_since + timeout)
        ]
        if nodes:
            books.setbacks[grant.member] = _setback(books, books.members[grant.member], nodes)
            books.withdraw(number)


def _setback(books: Books, member: Member, nodes: list[str]) -> Setback:
    before = books.setbacks.get(member.name) or Setback(member.name, member.revision, 0, (), 0, 0)

    def after(backoff: tuple[int, int]) -> float:
        return instant(books.now + min(backoff[0] << min(before.failures, 16), backoff[1]))

    return replace(
        before,
        failures=before.failures + 1,
        nodes=(*(n for n in before.nodes if n not in nodes and n in books.nodes), *sorted(set(nodes))),
        retry_at=after(RETRY_BACKOFF),
        # Retries on free devices do not put off the next real turn.
        evict_at=before.evict_at if books.now < before.evict_at else after(EVICTION_BACKOFF),
    )


def _respect_nodes(books: Books) -> None:
    """A node that offers less than its pods hold. One that was released and is not bound will expire."""

    def bound(grant: Grant) -> list[Seat]:
        return [seat for seat in grant.seats if (pod := books.pod_in(grant.member, seat)) and pod.is_bound]

    def room() -> Room:
        return books.room_beside(seat for grant in books.grants.values() for seat in bound(grant))

    for node in [node for node, free in room().nodes.items() if free < 0]:
        loads = [(each, load_of(bound(books.grants[each.number]))) for each in candidates(books)]
        among = [replace(each, load=load) for each, load in loads if load[node]]
        victims = fewest(among, {node: -room().nodes[node]}, 0)
        why = f"because {f'node {node}' if node else 'the pool'} has too few for the pods on it"
        books.evict((each.number for each in (among if victims is None else victims)), None, why)


def _reseat(books: Books) -> None:
    """An empty seat stays if it still can, or else moves, or else costs the grant."""
    booked = [seat for seat in books.seats() if seat.pod]
    moving: list[tuple[int, list[Seat], list[Part]]] = []
    for number, grant in books.grants.items():
        member = books.members[grant.member]
        kept = [seat for seat in grant.seats if seat.pod]
        empty = [seat for seat in grant.seats if not seat.pod]
        missing = []
        for part in _unfilled(member, grant):
            seat = next((seat for seat in empty if _suits(books, seat, part, booked)), None)
            if seat:
                empty.remove(seat)
                kept.append(seat)
                booked.append(seat)
            else:
                missing.append(part)
        if missing or empty:
            moving.append((number, kept, missing))
    for number, kept, missing in moving:
        grant = books.grants[number]
        room = books.room_beside(booked)
        # Under a cap that was lowered it may still keep as many as it had.
        had = grant.devices - sum(seat.devices for seat in kept)
        spare = books.cap - sum(each.devices for each in books.grants.values())
        plan = best_plan(books, grant.member, missing, Room(room.nodes, had + max(spare, 0)))
        if plan:
            books.grants[number] = replace(grant, seats=(*kept, *plan.seats))
            booked += plan.seats
        else:
            books.withdraw(number)
            for seat in kept:
                booked.remove(seat)


def _unfilled(member: Member, grant: Grant) -> list[Part]:
    """A replica keeps its old shape while a pod of that shape runs, or the new one is not known."""
    parts = list(member.parts)
    for seat in grant.seats:
        if seat.pod:
            part = next((p for p in parts if (p.kind, p.devices) == (seat.kind, seat.devices)), None)
            if part is None:
                break
            parts.remove(part)
    else:
        if member.parts:
            return parts
    return [Part(seat.kind, seat.devices, frozenset([seat.node])) for seat in grant.seats if not seat.pod]


def _suits(books: Books, seat: Seat, part: Part, booked: list[Seat]) -> bool:
    if (seat.kind, seat.devices) != (part.kind, part.devices):
        return False
    if not seat.devices:
        return seat.node == ANYWHERE
    return (
        books.may_use(part, seat.node) and books.room_beside(booked).nodes.get(seat.node, 0) >= seat.devices
    )


def _respect_cap(books: Books) -> None:
    if books.ungranted().total >= 0:
        return
    # A pinned replica that lacks a pod and may not start one would hold its other devices for nothing.
    pinned = {number: grant for number, grant in books.grants.items() if books.members[grant.member].pinned}
    excess = sum(grant.devices for grant in pinned.values()) - books.cap
    for number, grant in reversed(pinned.items()):
        if excess > 0 and any(seat.devices and not seat.pod for seat in grant.seats):
            books.withdraw(number)
            excess -= grant.devices
    for each in candidates(books):
        grant = books.grants[each.number]
        if books.ungranted().total < 0 and grant.ready_at is None and books.stage(grant) == Stage.GATED:
            books.withdraw(each.number)
    among = candidates(books)
    # By rank alone: to spare a high priority, it is worth stopping several lower ones.
    sets = (fewest(among[:end], {}, -books.ungranted().total) for end in range(len(among) + 1))
    victims = next((each for each in sets if each is not None), among)
    books.evict((each.number for each in victims), None, f"because the pool's capacity is {books.cap}")
