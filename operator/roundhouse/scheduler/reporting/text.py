"""Small pieces of wording that the scheduler's messages share."""

from collections.abc import Iterable, Sequence

from roundhouse.api.quantities import format_quantity
from roundhouse.scheduler.inputs import PodRequest
from roundhouse.scheduler.state import Seat

_MAX_LISTED_NAMES = 4


def format_devices(count: float) -> str:
    return "1 device" if count == 1 else f"{round(count, 3):.10g} devices"


def format_seats(pods: Sequence[Seat | PodRequest]) -> str:
    """Return what the pods take together, as "2 devices" or "4Gi of device memory"."""
    if pods and all(pod.share for pod in pods):
        return f"{format_quantity(sum(pod.share or 0 for pod in pods))} of device memory"
    return format_devices(sum(pod.devices for pod in pods))


def format_names(names: Iterable[str]) -> str:
    """Return the names without repeats, as "a, b, c, d and 2 more"."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(unique[:_MAX_LISTED_NAMES])
    hidden = len(unique) - _MAX_LISTED_NAMES
    return f"{shown} and {hidden} more" if hidden > 0 else shown
