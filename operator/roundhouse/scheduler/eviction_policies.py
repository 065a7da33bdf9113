"""The policies that a pool's `spec.eviction` can name.

A policy only orders members of equal priority. The rules that hold under every policy, such as who may be
preempted at all and from when, are in `preemption.py`.

To add a policy, write its sort key here and enter it in `POLICIES`. Then add its name to `Eviction` in
`api/pool.py`, run `make generate`, and describe it in docs/pools.md.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf

from roundhouse.api.pool import Eviction
from roundhouse.scheduler.inputs import Member


@dataclass(frozen=True)
class EvictionPolicy:
    """The order in which a pool preempts members of equal priority."""

    sort_key: Callable[[Member, str], float]
    """Takes a member and the pool's cursor. The lowest key is preempted first, and ties go by name."""
    moves_cursor: bool = False
    """Whether the pool's status remembers, as its cursor, the last member that was preempted."""


def _least_recently_used(member: Member, cursor: str) -> float:
    """Return a sort key that puts the longest unused member first, and members with running requests last."""
    if member.in_flight:
        return inf
    return -inf if member.last_used is None else member.last_used


def _round_robin(member: Member, cursor: str) -> float:
    """Return a sort key that puts first the members named after `cursor`, the last member preempted."""
    return 0 if member.name > cursor else 1


POLICIES: Mapping[Eviction, EvictionPolicy] = {
    "LeastRecentlyUsed": EvictionPolicy(_least_recently_used),
    "RoundRobin": EvictionPolicy(_round_robin, moves_cursor=True),
}
