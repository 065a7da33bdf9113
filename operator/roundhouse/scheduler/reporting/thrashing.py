"""Finds out from a pool's recent swaps whether its members keep displacing each other."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from roundhouse.api.pool_status import Wake
from roundhouse.scheduler.state import Swap

WINDOW_SECONDS = 15 * 60
_MAX_STORED_SWAPS = 50
_WEIGHTS: dict[Wake, int] = {"Cold": 5, "Standby": 1}
_THRESHOLD = 15
"""The weight of one member's swaps in the window that counts as thrashing: 3 cold, or 15 from standby."""


def thrashing_swaps(swaps: Sequence[Swap], now: float) -> list[Swap]:
    """Return the recent swaps of the members that had to displace others too often, the oldest first.

    Each member is judged by itself, so a large pool does not thrash merely because it has many members.
    """
    recent = _in_window(swaps, now)
    weights = _weights_by_member(recent)
    return [swap for swap in recent if weights[swap.member] >= _THRESHOLD]


def thrashing_changes_at(swaps: Sequence[Swap], now: float) -> float:
    """Return when the oldest of the `thrashing_swaps` leaves the window, or `inf` if there is none."""
    return min((swap.at + WINDOW_SECONDS for swap in thrashing_swaps(swaps, now)), default=inf)


def swaps_to_store(swaps: Sequence[Swap]) -> tuple[Swap, ...]:
    """Return at most `_MAX_STORED_SWAPS` of the swaps, the oldest first.

    The oldest swaps are dropped, except the recent ones of the member that is closest to thrashing. Otherwise
    many members that thrash together would push out each other's swaps, and none would reach the threshold.
    """
    excess = len(swaps) - _MAX_STORED_SWAPS
    if excess <= 0:
        return tuple(swaps)
    recent = _in_window(swaps, swaps[-1].at)
    ((busiest, _),) = _weights_by_member(recent).most_common(1)
    evidence = [swap for swap in recent if swap.member == busiest][-_THRESHOLD:]
    dropped = [index for index, swap in enumerate(swaps) if swap not in evidence][:excess]
    return tuple(swap for index, swap in enumerate(swaps) if index not in dropped)


def _in_window(swaps: Sequence[Swap], now: float) -> list[Swap]:
    return [swap for swap in swaps if now < swap.at + WINDOW_SECONDS]


def _weights_by_member(swaps: Sequence[Swap]) -> Counter[str]:
    weights: Counter[str] = Counter()
    for swap in swaps:
        weights[swap.member] += _WEIGHTS[swap.wake]
    return weights
