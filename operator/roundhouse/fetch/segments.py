"""Divides a large download into the ranges that its connections request."""

from itertools import pairwise

CONNECTIONS = 8
MIN_SEGMENT_BYTES = 8 * 2**20


def plan_segments(start: int, end: int, *, one_round: bool = False) -> list[tuple[int, int]]:
    """Divide the bytes from `start` up to `end` into ranges, in the order in which to request them.

    Returns a single range if there are too few bytes for several connections.

    The ranges come in rounds. A round has one range for each connection, and covers half of the bytes that
    are left. Large early ranges keep the requests few. Small late ranges leave little to hash, or to wait for
    on a slow connection, at the end. With `one_round`, there is only one range for each connection, so that
    all requests start at once.
    """
    smallest_round = CONNECTIONS * MIN_SEGMENT_BYTES
    if end - start < smallest_round:
        return [(start, end)]
    offsets = [start]
    while (left := end - offsets[-1]) > 0:
        first = offsets[-1]
        length = left if one_round or left < 2 * smallest_round else left // 2
        offsets += [first + length * number // CONNECTIONS for number in range(1, CONNECTIONS + 1)]
    return list(pairwise(offsets))
