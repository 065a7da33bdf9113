"""The ways to put a replica's pods on nodes."""

from collections.abc import Iterator, Sequence

from roundhouse.scheduler.inputs import ANYWHERE, Part
from roundhouse.scheduler.state import Seat

# This is bin packing, so the search must end somewhere. Pods of one size never come near it.
_MOST_DEAD_ENDS = 2_000


def arrangements(parts: Sequence[Part], room: dict[str, int]) -> Iterator[tuple[Seat, ...]]:
    """Those on the nodes that come first in `room` come first. A pod with no devices is the scheduler's."""
    needy = sorted((part for part in parts if part.devices), key=lambda part: (-part.devices, part.kind))
    unpinned = tuple(Seat(part.kind, 0, ANYWHERE) for part in parts if not part.devices)
    left = dict(room)

    def choices(index: int, earlier: list[str]) -> list[str]:
        part = needy[index]
        # Like pods are placed in the nodes' order only, which leaves out mere permutations.
        names = earlier if index and part == needy[index - 1] else room
        fitting = [n for n in names if left[n] >= part.devices and (n == ANYWHERE or n in part.nodes)]
        is_enough = sum(left[name] // part.devices for name in fitting) >= needy[index:].count(part)
        return fitting if is_enough else []

    if not needy:
        yield unpinned
        return
    seats: list[Seat] = []
    untried = [choices(0, [])]
    dead_ends = 0
    while untried and dead_ends < _MOST_DEAD_ENDS:
        if len(seats) == len(untried):
            undone = seats.pop()
            left[undone.node] += undone.devices
        if not untried[-1]:
            untried.pop()
            continue
        names, part = untried[-1], needy[len(seats)]
        untried[-1] = names[1:]
        seats.append(Seat(part.kind, part.devices, names[0]))
        left[names[0]] -= part.devices
        if len(seats) == len(needy):
            yield (*seats, *unpinned)
        else:
            untried.append(choices(len(seats), names))
            dead_ends += not untried[-1]
