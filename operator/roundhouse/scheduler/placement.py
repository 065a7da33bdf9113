"""Scores the ways to seat one replica, and picks the best together with its victims."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from roundhouse.scheduler.inputs import PodRequest
from roundhouse.scheduler.packing import arrangements
from roundhouse.scheduler.preemption import Candidate, select_victims
from roundhouse.scheduler.snapshot import FreeDevices, PoolSnapshot
from roundhouse.scheduler.state import Seat, devices_by_node

_MAX_COMPARED_ARRANGEMENTS = 64
"""The limit for a replica of several pods. A replica of one pod is always tried on every node."""


@dataclass(frozen=True)
class Placement:
    """Seats for one replica, and the holders that must be preempted to free them."""

    seats: tuple[Seat, ...]
    victims: list[Candidate]


class _Cost(NamedTuple):
    """What speaks against a placement. Lower is better, and an earlier field outweighs all later ones."""

    failure_recency: int
    stopped_members: int
    victims: int
    highest_victim_rank: int
    waits_for_drain: bool
    nodes: int
    free_devices_on_nodes: int
    """Choosing the tightest fit leaves whole nodes for large models."""


def best_placement(
    snapshot: PoolSnapshot,
    member: str,
    requests: Sequence[PodRequest],
    free: FreeDevices,
    candidates: Sequence[Candidate] = (),
) -> Placement | None:
    """Return the cheapest way to seat the member's pods on `free` devices and those of `candidates`.

    Returns None if there is no way.
    """
    short_in_total = sum(request.devices for request in requests) - free.total
    preemptible: Counter[str] = Counter()
    for candidate in candidates:
        preemptible.update(candidate.devices)
    if short_in_total > preemptible.total():
        return None

    # Only the first arrangements are compared, so the most promising nodes come first.
    failed_nodes = snapshot.failed_nodes(member)
    nodes = sorted(free.by_node, key=lambda node: (_failure_recency(node, failed_nodes), -free.by_node[node]))
    obtainable = {node: free.by_node[node] + preemptible[node] for node in nodes}
    placements = []
    for seats in islice(arrangements(requests, obtainable), max(_MAX_COMPARED_ARRANGEMENTS, len(nodes))):
        short_by_node = {node: need - free.by_node[node] for node, need in devices_by_node(seats).items()}
        victims = select_victims(candidates, short_by_node, short_in_total)
        if victims is not None:
            placements.append(Placement(seats, victims))

    draining = devices_by_node(snapshot.leaving_seats())
    return min(placements, key=lambda each: _cost(each, free, draining, failed_nodes), default=None)


def _cost(
    placement: Placement, free: FreeDevices, draining: Counter[str], failed_nodes: Sequence[str]
) -> _Cost:
    """Score a placement. `draining` is how many of each node's free devices a leaver still uses."""
    needed = devices_by_node(placement.seats)
    return _Cost(
        failure_recency=max((_failure_recency(node, failed_nodes) for node in needed), default=0),
        stopped_members=sum(not victim.is_extra for victim in placement.victims),
        victims=len(placement.victims),
        highest_victim_rank=max((victim.rank for victim in placement.victims), default=0),
        waits_for_drain=any(need > free.by_node[node] - draining[node] for node, need in needed.items()),
        nodes=len(needed),
        free_devices_on_nodes=sum(free.by_node[node] for node in needed),
    )


def _failure_recency(node: str, failed_nodes: Sequence[str]) -> int:
    """Return 0 if scheduling never failed on the node, or else a number that grows with recency."""
    return failed_nodes.index(node) + 1 if node in failed_nodes else 0
