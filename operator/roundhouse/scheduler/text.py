"""Small pieces of wording that the scheduler's messages share."""

from collections.abc import Iterable

_MAX_LISTED_NAMES = 4


def format_devices(count: int) -> str:
    return "1 device" if count == 1 else f"{count} devices"


def format_names(names: Iterable[str]) -> str:
    """Return the names without repeats, as "a, b, c, d and 2 more"."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(unique[:_MAX_LISTED_NAMES])
    hidden = len(unique) - _MAX_LISTED_NAMES
    return f"{shown} and {hidden} more" if hidden > 0 else shown
