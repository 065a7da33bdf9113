"""Finds out from a pool's recent swaps whether its members keep displacing each other."""

from collections import Counter
from collections.abc import Sequence
from math import inf

from roundhouse.api.pool_status import Wake
from roundhouse.scheduler.state import Swap

WINDOW_SECONDS = 15 * 60
_WEIGHTS: dict[Wake, int] = {"Cold": 5, "Standby": 1}
_THRESHOLD = 15
"""The weight of one member's swaps in the window that counts as thrashing: 3 cold, or 15 from standby."""


def thrashing_swaps(swaps: Sequence[Swap], now: float) -> list[Swap]:
    """Return the recent swaps of the members that had to displace others too often, the oldest first.

    Each member is judged by itself, so a large pool does not thrash merely because it has many members.
    """
    recent = [swap for swap in swaps if now < swap.at + WINDOW_SECONDS]
    weights: Counter[str] = Counter()
    for swap in recent:
        weights[swap.member] += _WEIGHTS[swap.wake]
    return [swap for swap in recent if weights[swap.member] >= _THRESHOLD]


def thrashing_changes_at(swaps: Sequence[Swap], now: float) -> float:
    """Return when the oldest of the `thrashing_swaps` leaves the window, or `inf` if there is none."""
    return min((swap.at + WINDOW_SECONDS for swap in thrashing_swaps(swaps, now)), default=inf)
