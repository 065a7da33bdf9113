"""Chooses the victims that make room for a replica.

A candidate is a replica that may be preempted, and a victim is a candidate that was chosen. Every list of
candidates here is in the order of preemption. A place is a node, or with sharing one device.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from roundhouse.scheduler.places import Place
from roundhouse.scheduler.preemption import Candidate


@dataclass(frozen=True)
class Shortfall:
    """An amount that victims must free: in one place, under the pool's capacity or under a quota's limit."""

    amount: float
    freed_by: Callable[[Candidate], int]
    """Returns how much of the amount preempting a candidate would free."""

    def left_after(self, victims: Iterable[Candidate]) -> float:
        """Return how much is still missing once `victims` are preempted. 0 or less means nothing."""
        return self.amount - sum(map(self.freed_by, victims))


def short_in_place(place: Place, room: int) -> Shortfall:
    """Return a shortfall of `room` in one place, which only a candidate's room in that place reduces."""
    return Shortfall(room, lambda candidate: candidate.room.get(place, 0))


def short_under_capacity(devices: float) -> Shortfall:
    """Return a shortfall of whole devices under the capacity of a pool without sharing."""
    return Shortfall(devices, lambda candidate: sum(candidate.room.values()))


def short_under_limit(namespace: str, parts: float) -> Shortfall:
    """Return a shortfall of `parts` of a device under a namespace's limit, which only its members reduce."""
    return Shortfall(parts, lambda each: each.parts if each.member.namespace == namespace else 0)


def select_victims(
    candidates: Sequence[Candidate], shortfalls: Iterable[Shortfall]
) -> list[Candidate] | None:
    """Return the fewest candidates that cover the shortfalls, in their order, or None if none suffice.

    Extra replicas are taken first, and do not count toward "fewest".
    """
    shortfalls = [shortfall for shortfall in shortfalls if shortfall.amount > 0]
    victims: list[Candidate] = []
    for shortfall in shortfalls:
        useful = [each for each in candidates if shortfall.freed_by(each) and each not in victims]
        victims += [each for each in useful if each.is_extra]
        first_replicas = [each for each in useful if not each.is_extra]
        more = _smallest_cover(first_replicas, shortfall.freed_by, shortfall.left_after(victims))
        if more is None:
            return None
        victims += more

    # Spare each victim that turns out not to be needed, beginning with the last in the order of preemption.
    victims.sort(key=candidates.index)
    for victim in victims[::-1]:
        others = [other for other in victims if other is not victim]
        if all(shortfall.left_after(others) <= 0 for shortfall in shortfalls):
            victims = others
    return victims


def earliest_victims(candidates: Sequence[Candidate], shortfall: Shortfall) -> list[Candidate]:
    """Return victims that cover the shortfall, from as early in `candidates` as possible.

    If no set covers the shortfall, all the candidates that reduce it are returned. The number of victims does
    not matter here, unlike when a queued member preempts: it is better to preempt several holders of low
    priority than one of high priority.
    """
    for end in range(len(candidates) + 1):
        victims = select_victims(candidates[:end], [shortfall])
        if victims is not None:
            return victims
    return [each for each in candidates if shortfall.freed_by(each)]


def clearable_devices(
    candidates: Sequence[Candidate], granted: Mapping[Place, int], kept: Collection[Place] = ()
) -> list[Place]:
    """Return the shared devices that preempting candidates can empty, other than the `kept` devices.

    `granted` is the room that all holders have on each device. The devices are in the order in which they
    would become empty if the candidates were preempted one by one. Only an empty device stops counting under
    the pool's capacity.
    """
    left = dict(granted)
    clearable = []
    for candidate in candidates:
        for place, room in candidate.room.items():
            left[place] -= room
            if not left[place] and place not in kept:
                clearable.append(place)
    return clearable


def _smallest_cover(
    ranked: Sequence[Candidate], freed_by: Callable[[Candidate], int], amount: float
) -> list[Candidate] | None:
    """Return a smallest set of candidates that frees `amount`, or None if all of them free too little.

    `freed_by` gives what one candidate frees. Among sets of the same size, the set whose last candidate comes
    earliest in `ranked` wins.
    """
    if amount <= 0:
        return []
    sizes = sorted(map(freed_by, ranked), reverse=True)
    if sum(sizes) < amount:
        return None
    needed = next(count for count in range(1, len(sizes) + 1) if sum(sizes[:count]) >= amount)
    for end in range(needed, len(ranked) + 1):
        largest = sorted(ranked[:end], key=freed_by, reverse=True)[:needed]
        if sum(map(freed_by, largest)) >= amount:
            return largest
    return None
