"""Scores the ways to put one replica on nodes, and picks the best.

A seat is one pod's devices on one node. A candidate is a replica that may be preempted, and a victim is a
candidate that was chosen.
"""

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
"""How many arrangements of a replica's pods are scored. A single pod is always tried on every node."""


@dataclass(frozen=True)
class Placement:
    """Seats for one replica, and the holders that must be preempted to free them."""

    seats: tuple[Seat, ...]
    victims: list[Candidate]


class _Cost(NamedTuple):
    """What speaks against a placement. Lower is better, and an earlier field outweighs all later ones."""

    failure_recency: int
    """How recently Kubernetes failed to schedule the member on one of the nodes. 0 means never."""
    stopped_members: int
    """How many members would lose their last replica."""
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

    `requests` says what each pod needs. Returns None if the pods do not fit even with all candidates
    preempted.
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
    """Score a placement.

    `draining` is how many of each node's `free` devices a stopping pod still uses. `failed_nodes` are the
    nodes on which Kubernetes failed to schedule the member, the latest last.
    """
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
    """Return the node's position in `failed_nodes`, counted from 1, or 0 if the node is not listed.

    `failed_nodes` has the latest scheduling failure last, so a higher number means a more recent failure.
    """
    return failed_nodes.index(node) + 1 if node in failed_nodes else 0
