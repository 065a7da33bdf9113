"""The best place for one replica, and at whose cost."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

from roundhouse.scheduler.inputs import Part
from roundhouse.scheduler.packing import arrangements
from roundhouse.scheduler.preemption import Candidate, fewest
from roundhouse.scheduler.snapshot import Books, Room, load_of
from roundhouse.scheduler.state import Seat

_MOST_COMPARED = 64
"""Arrangements of a replica of several pods. One of a single pod is tried on every node."""


@dataclass(frozen=True)
class Plan:
    seats: tuple[Seat, ...]
    victims: list[Candidate]


def without(room: Room, nodes: Collection[str], devices: float = 0) -> Room:
    return Room({name: free for name, free in room.nodes.items() if name not in nodes}, room.total - devices)


def best_plan(
    books: Books, member: str, parts: Sequence[Part], room: Room, among: Sequence[Candidate] = ()
) -> Plan | None:
    short_in_all = sum(part.devices for part in parts) - room.total
    freed: Counter[str] = Counter()
    for each in among:
        freed.update(each.load)
    if short_in_all > freed.total():
        return None
    failed_on = books.setbacks[member].nodes if member in books.setbacks else ()
    leaving = load_of(each.seat for each in books.leavers)

    def distrust(node: str) -> int:
        return failed_on.index(node) + 1 if node in failed_on else 0

    def cost(plan: Plan) -> tuple[float, ...]:
        load = load_of(plan.seats)
        return (
            max(map(distrust, load), default=0),
            sum(not victim.is_extra for victim in plan.victims),
            len(plan.victims),
            max((victim.rank for victim in plan.victims), default=0),
            any(devices > room.nodes[node] - leaving[node] for node, devices in load.items()),
            len(load),
            # The tightest fit leaves whole nodes for large models.
            sum(room.nodes[node] for node in load),
        )

    likeliest = sorted(room.nodes, key=lambda node: (distrust(node), -room.nodes[node]))
    ways = arrangements(parts, {node: room.nodes[node] + freed[node] for node in likeliest})
    plans = []
    for seats in islice(ways, max(_MOST_COMPARED, len(likeliest))):
        short = {node: devices - room.nodes[node] for node, devices in load_of(seats).items()}
        if (victims := fewest(among, short, short_in_all)) is not None:
            plans.append(Plan(seats, victims))
    return min(plans, key=cost, default=None)
