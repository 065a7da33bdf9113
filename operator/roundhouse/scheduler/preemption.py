"""Who may be evicted, from when, and who goes first."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.snapshot import Books, load_of
from roundhouse.scheduler.state import Grant

SERVING_GRACE = 30
"""How long a ready holder is kept for held requests that do not reach it."""


@dataclass(frozen=True, eq=False)
class Candidate:
    number: int
    member: Member
    load: Counter[str]
    rank: int
    """The lowest goes first."""
    is_extra: bool
    is_ready: bool
    evictable_at: float


def candidates(books: Books) -> list[Candidate]:
    """Every grant that is not pinned, by rank."""
    extras = {number for numbers in books.replicas().values() for number in numbers[1:]}

    def order(number: int) -> tuple[bool, int, float, str, int]:
        member = books.members[books.grants[number].member]
        return number not in extras, member.priority, _turn(books, member), member.name, -number

    found = []
    for rank, number in enumerate(sorted(books.grants, key=order)):
        grant = books.grants[number]
        member = books.members[grant.member]
        if not member.pinned:
            ready_since = books.ready_since(grant)
            is_extra = number in extras
            time = -inf if is_extra else _evictable_at(books, member, grant, ready_since)
            load = load_of(grant.seats)
            found.append(Candidate(number, member, load, rank, is_extra, ready_since is not None, time))
    return found


def _turn(books: Books, member: Member) -> float:
    if books.rules.eviction == "RoundRobin":
        return member.name <= books.cursor
    if member.in_flight:
        return inf
    return -inf if member.last_used is None else member.last_used


def _evictable_at(books: Books, member: Member, grant: Grant, ready_since: float | None) -> float:
    overdue_at = inf if grant.loading_since is None else grant.loading_since + member.wake_timeout
    if ready_since is None:
        return overdue_at if member.waiting_since is not None or member.in_flight else -inf
    resident_until = (ready_since if grant.ready_at is None else grant.ready_at) + books.rules.min_residency
    if member.waiting_since is None:
        return resident_until
    return max(resident_until, min(ready_since, overdue_at) + SERVING_GRACE)


def fewest(among: Sequence[Candidate], short: dict[str, int], short_in_all: float) -> list[Candidate] | None:
    """Victims that free what each node is short of, and what the cap is. Extra replicas do not count."""
    needs: list[tuple[Callable[[Candidate], int], float]] = [
        (_on(node), devices) for node, devices in short.items() if devices > 0
    ]
    if short_in_all > 0:
        needs.append((lambda each: each.load.total(), short_in_all))
    chosen: list[Candidate] = []
    for frees, devices in needs:
        chosen += [each for each in among if each.is_extra and frees(each) and each not in chosen]
        others = [each for each in among if frees(each) and each not in chosen]
        more = _cover(others, frees, devices - sum(map(frees, chosen)))
        if more is None:
            return None
        chosen += more
    for each in sorted(chosen, key=lambda each: -each.rank):
        rest = [other for other in chosen if other is not each]
        if all(sum(map(frees, rest)) >= devices for frees, devices in needs):
            chosen = rest
    return sorted(chosen, key=lambda each: each.rank)


def _on(node: str) -> Callable[[Candidate], int]:
    return lambda each: each.load.get(node, 0)


def _cover(
    ranked: Sequence[Candidate], frees: Callable[[Candidate], int], devices: float
) -> list[Candidate] | None:
    """Of the smallest sets that are enough, the one that reaches least far down the ranking."""
    if devices <= 0:
        return []
    sizes = sorted(map(frees, ranked), reverse=True)
    if sum(sizes) < devices:
        return None
    least = next(number for number in range(1, len(sizes) + 1) if sum(sizes[:number]) >= devices)
    sets = (sorted(ranked[:end], key=frees, reverse=True)[:least] for end in range(least, len(ranked) + 1))
    return next(each for each in sets if sum(map(frees, each)) >= devices)
