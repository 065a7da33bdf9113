"""The planner's working copy of a ledger, with the sums that every step needs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count
from math import inf

from roundhouse.scheduler.inputs import ANYWHERE, Member, Node, Part, Pod, Rules
from roundhouse.scheduler.state import Displacement, Grant, Leaver, Ledger, Place, Seat, Wait


class Stage(IntEnum):
    """How far a replica has come. At a scale-down Kubernetes takes the lowest first, whatever the hint."""

    GATED = 0
    RELEASED = 1
    BOUND = 2
    READY = 3


@dataclass(frozen=True)
class Room:
    """Devices to be had on each open node, and under the cap."""

    nodes: dict[str, int]
    total: float


def instant(time: float) -> float:
    """As precise as the status stores it, so that a successor decides alike."""
    return round(time, 3)


def load_of(seats: Iterable[Seat]) -> Counter[str]:
    load: Counter[str] = Counter()
    for seat in seats:
        if seat.devices:
            load[seat.node] += seat.devices
    return load


def nodes_in_effect(rules: Rules, nodes: Sequence[Node]) -> Sequence[Node]:
    return [Node(ANYWHERE, rules.capacity or 0)] if rules.elastic else nodes


class Books:
    def __init__(
        self, rules: Rules, nodes: Sequence[Node], members: Sequence[Member], ledger: Ledger, now: float
    ) -> None:
        self.rules = rules
        self.now = now
        self.cap = inf if rules.capacity is None else rules.capacity
        self.nodes = {node.name: node for node in sorted(nodes_in_effect(rules, nodes), key=lambda n: n.name)}
        self.is_located = ANYWHERE not in self.nodes
        self.members = {member.name: member for member in sorted(members, key=lambda m: m.name)}
        self.pods = {(member.name, pod.name): pod for member in members for pod in member.pods}

        # Grants are numbered because two replicas' may be equal.
        self._numbers = count()
        self.grants = {next(self._numbers): each for each in ledger.grants if each.member in self.members}
        self.leavers = [each for each in ledger.leavers if each.member in self.members]
        self.queue = {each.member: each for each in ledger.queue if each.member in self.members}
        self.setbacks = {each.member: each for each in ledger.setbacks if each.member in self.members}
        self.cursor = ledger.cursor

        self.evictions: list[Displacement] = []
        self.waits: dict[str, Wait] = {}
        self.recheck_at: float | None = None

    def ledger(self) -> Ledger:
        return Ledger(
            tuple(self.grants.values()),
            tuple(sorted(self.leavers, key=lambda each: (each.member, each.seat.pod or ""))),
            tuple(self.line()),
            tuple(self.setbacks[name] for name in sorted(self.setbacks)),
            self.cursor,
        )

    def line(self) -> list[Place]:
        return sorted(self.queue.values(), key=lambda each: (-self.members[each.member].priority, each.since))

    def is_due(self, time: float) -> bool:
        """If it is not, the planner asks to be run again then."""
        if self.now < time < (self.recheck_at or inf):
            self.recheck_at = time
        return time <= self.now

    def may_use(self, part: Part, node: str) -> bool:
        return node == ANYWHERE or node in part.nodes

    def is_open(self, node: str) -> bool:
        return node in self.nodes and self.nodes[node].is_open

    def pod_in(self, member: str, seat: Seat) -> Pod | None:
        return self.pods.get((member, seat.pod or ""))

    def stage(self, grant: Grant) -> Stage:
        return min((_stage(self.pod_in(grant.member, seat)) for seat in grant.seats), default=Stage.GATED)

    def ready_since(self, grant: Grant) -> float | None:
        times = [pod and pod.ready_since for pod in (self.pod_in(grant.member, seat) for seat in grant.seats)]
        known = [time for time in times if isinstance(time, int | float)]
        return max(known) if known and len(known) == len(times) else None

    def replicas(self) -> dict[str, list[int]]:
        """Each holder's grants, the one to keep longest first."""
        found: dict[str, list[int]] = {}
        for number, grant in self.grants.items():
            found.setdefault(grant.member, []).append(number)
        for numbers in found.values():
            if len(numbers) > 1:
                numbers.sort(key=lambda number: self._keeping_order(self.grants[number]))
        return found

    def may_seat(self, number: int, seats: Iterable[Seat], pod: Pod) -> bool:
        """A grant keeps to one group, or neither of two could change its shape before the other."""
        if pod.group is None:
            return True
        member = self.grants[number].member
        if (own := self._group_in(member, seats)) is not None:
            return own == pod.group
        others = (each for other, each in self.grants.items() if other != number and each.member == member)
        return all(self._group_in(member, each.seats) != pod.group for each in others)

    def _group_in(self, member: str, seats: Iterable[Seat]) -> int | None:
        pods = (self.pod_in(member, seat) for seat in seats)
        return next((pod.group for pod in pods if pod and not pod.is_stopping), None)

    def _keeping_order(self, grant: Grant) -> tuple[float, int]:
        group = self._group_in(grant.member, grant.seats)
        return inf if group is None else group, -self.stage(grant)

    def live_leavers(self) -> list[Leaver]:
        return [
            each
            for each in self.leavers
            if (pod := self.pod_in(each.member, each.seat)) and not pod.is_stopping
        ]

    def seats(self) -> list[Seat]:
        return [seat for grant in self.grants.values() for seat in grant.seats]

    def room_beside(self, seats: Iterable[Seat]) -> Room:
        load = load_of(seats)
        free = {
            name: node.devices - node.foreign - load.get(name, 0)
            for name, node in self.nodes.items()
            if node.is_open
        }
        return Room(free, self.cap - load.total())

    def ungranted(self) -> Room:
        """What is free once the leavers are gone."""
        return self.room_beside(self.seats())

    def vacant(self) -> Room:
        """What is free now, and promised to nobody."""
        return self.room_beside([*self.seats(), *(each.seat for each in self.leavers)])

    def add(self, grant: Grant) -> None:
        self.grants[next(self._numbers)] = grant
        self.queue.pop(grant.member, None)

    def remove(self, number: int) -> Grant:
        grant = self.grants.pop(number)
        self.leavers += [
            Leaver(grant.member, replace(seat, unbound_since=None)) for seat in grant.seats if seat.pod
        ]
        return grant

    def withdraw(self, number: int) -> None:
        """A grant that came to nothing: its member keeps its place."""
        grant = self.remove(number)
        if grant.ready_at is None:
            self._requeue(grant.member, grant.queued_at)

    def evict(self, numbers: Iterable[int], newcomer: str | None, why: str) -> None:
        """The victims go to the back of the queue, however old their requests are."""
        chosen: dict[str, list[int]] = {}
        for number in numbers:
            chosen.setdefault(self.grants[number].member, []).append(number)
        replicas = self.replicas()
        for name, own in chosen.items():
            # Kubernetes would stop a replica that is further behind in the chosen one's stead.
            furthest = max(self.stage(self.grants[number]) for number in own)
            going = [n for n in replicas[name] if n in own or self.stage(self.grants[n]) < furthest]
            devices = sum(self.remove(number).devices for number in going)
            what = "was evicted" if len(going) == len(replicas[name]) else "was scaled down"
            message = f"{name} {what} and gives up {counted(devices)} {why}"
            self.evictions.append(Displacement(name, newcomer, message))
            self._requeue(name, instant(self.now))

    def _requeue(self, name: str, since: float) -> None:
        member = self.members[name]
        holds = any(grant.member == name for grant in self.grants.values())
        if member.waiting_since is not None and member.wanted and not holds:
            self.queue[name] = Place(name, since)


def _stage(pod: Pod | None) -> Stage:
    if pod is None:
        return Stage.GATED
    if pod.ready_since is not None:
        return Stage.READY
    return Stage.BOUND if pod.is_bound else Stage.RELEASED


def counted(devices: int) -> str:
    return "1 device" if devices == 1 else f"{devices} devices"


def listed(names: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(names))
    rest = f" and {len(unique) - most} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + rest
