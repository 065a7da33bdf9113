"""Hands out grants: to the queue in its order, and what nobody there needs to the rest."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field, replace

from roundhouse.scheduler import messages as wording
from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.placement import Plan, best_plan, without
from roundhouse.scheduler.preemption import Candidate, candidates
from roundhouse.scheduler.snapshot import Books, Room, instant, load_of
from roundhouse.scheduler.state import Grant, Place, Wait


@dataclass
class Reservations:
    """What those ahead in the queue are waiting for."""

    nodes: dict[str, str] = field(default_factory=dict)
    """Each with the first member that reserved it."""
    devices: int = 0
    """Under the cap, beyond what evictions on those nodes will free."""

    def leave(self, room: Room) -> Room:
        return without(room, self.nodes, self.devices)


def serve_queue(books: Books) -> Reservations:
    _enqueue(books)
    reservations = Reservations()
    ranked = candidates(books) if books.queue else []
    for place in books.line():
        if _serve(books, place, ranked, reservations):
            ranked = candidates(books)
    return reservations


def _enqueue(books: Books) -> None:
    holders = {grant.member for grant in books.grants.values()}
    waiting = {
        name: instant(min(member.waiting_since, books.now))
        for name, member in books.members.items()
        if member.waiting_since is not None and member.wanted and name not in holders
    }
    # A place outlasts the request that earned it, for as long as any request is held.
    books.queue = {name: place for name, place in books.queue.items() if name in waiting}
    for name, since in waiting.items():
        books.queue.setdefault(name, Place(name, since))


def _serve(books: Books, place: Place, ranked: list[Candidate], ahead: Reservations) -> bool:
    """Gives it a grant, or else reserves what it needs and says why it waits."""
    member = books.members[place.member]
    books.queue[member.name] = replace(place, reserved=())
    books.is_due(place.since + member.wake_timeout)
    if wait := _obstacle(books, member):
        books.waits[member.name] = wait
        return False

    among = [each for each in ranked if each.member.priority <= member.priority]
    room = books.ungranted()
    if setback := books.setbacks.get(member.name):
        elsewhere = without(room, setback.nodes)
        if best_plan(books, member.name, member.parts, elsewhere, among):
            room = elsewhere
        elif not books.is_due(setback.evict_at):
            among = []

    due = [each for each in among if books.is_due(each.evictable_at)]
    unclaimed = [each for each in due if ahead.nodes.keys().isdisjoint(each.load)]
    plan = best_plan(books, member.name, member.parts, ahead.leave(room), unclaimed)
    if plan and not _is_leaving(books, member):
        books.evict((each.number for each in plan.victims), member.name, f"for {member.name}")
        if books.rules.eviction == "RoundRobin":
            turns = [each.member.name for each in plan.victims if not each.is_extra]
            books.cursor = turns[-1] if turns else books.cursor
        books.add(Grant(member.name, plan.seats, place.since))
        return True

    plan = plan or _prospect(books, place, room, among, ahead)
    if plan is None:
        books.waits[member.name] = wording.blocked(books, member)
        return False
    nodes = sorted(load_of(plan.seats))
    books.waits[member.name] = wording.queued(books, plan, ahead.nodes, _is_leaving(books, member))
    books.queue[member.name] = replace(place, reserved=tuple(nodes))
    own = [each for each in among if any(node in each.load and node not in ahead.nodes for node in nodes)]
    ahead.devices += max(0, load_of(plan.seats).total() - sum(each.load.total() for each in own))
    ahead.nodes = dict.fromkeys(nodes, member.name) | ahead.nodes
    return False


def _prospect(
    books: Books, place: Place, room: Room, among: list[Candidate], ahead: Reservations
) -> Plan | None:
    """Where it will fit in time. It keeps to its choice, or others could slip in for ever."""
    member = books.members[place.member]
    soonest = sorted(among, key=lambda each: (max(each.evictable_at, books.now), each.rank))
    among = [replace(each, rank=rank) for rank, each in enumerate(soonest)]
    chosen = without(room, room.nodes.keys() - set(place.reserved))
    for choice in (chosen, without(room, ahead.nodes), room):
        if plan := best_plan(books, member.name, member.parts, choice, among):
            return plan
    return None


def _obstacle(books: Books, member: Member) -> Wait | None:
    if wait := wording.impossible(books, member):
        return wait
    setback = books.setbacks.get(member.name)
    if setback and not books.is_due(setback.retry_at):
        return wording.backing_off(setback)
    return None


def _is_leaving(books: Books, member: Member) -> bool:
    """A grant now would undo the scale-down, and the pod would stay on devices promised to another."""
    return any(each.member == member.name for each in books.live_leavers())


def hasten(books: Books, stalled: list[int], reservations: Reservations) -> bool:
    """Moves a new grant that waits for a drain to devices that have come free elsewhere."""
    for number in stalled:
        grant = books.grants[number]
        member = books.members[grant.member]
        if member.parts and grant.ready_at is None and not any(seat.pod for seat in grant.seats):
            failed_on = books.setbacks[member.name].nodes if member.name in books.setbacks else ()
            room = without(reservations.leave(books.vacant()), failed_on, -grant.devices)
            if plan := best_plan(books, member.name, member.parts, room):
                books.grants[number] = replace(grant, seats=plan.seats)
                return True
    return False


def share_rest(books: Books, reservations: Reservations) -> None:
    """First replicas that no request waits for, then further replicas, one each in turn."""
    held = Counter(grant.member for grant in books.grants.values())
    wanting = [m for name, m in books.members.items() if m.wanted > held[name] and name not in books.queue]
    room = reservations.leave(books.vacant())

    def turn(member: Member) -> tuple[bool, int, int, str]:
        return held[member.name] > 0, -member.priority, held[member.name], member.name

    wanting.sort(key=turn)
    while wanting:
        member = wanting.pop(0)
        wait = _obstacle(books, member)
        may_start = not wait and not _is_leaving(books, member)
        if may_start and (plan := best_plan(books, member.name, member.parts, room)):
            books.add(Grant(member.name, plan.seats, instant(books.now)))
            held[member.name] += 1
            room = reservations.leave(books.vacant())
            if member.wanted > held[member.name]:
                insort(wanting, member, key=turn)
        elif not held[member.name]:
            books.waits[member.name] = wait or wording.unasked(member)
