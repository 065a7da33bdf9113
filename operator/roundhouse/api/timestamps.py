"""Points in time as Kubernetes writes them: `2026-01-31T12:00:00Z`."""

from datetime import UTC, datetime
from typing import Literal

Precision = Literal["seconds", "milliseconds", "microseconds"]


def format_timestamp(time: datetime | float, precision: Precision = "seconds") -> str:
    """Return a time as a UTC timestamp such as `2026-01-31T12:00:00Z`.

    `time` is a datetime with a time zone, or seconds since the epoch. Digits beyond `precision` are cut off.
    """
    if not isinstance(time, datetime):
        time = datetime.fromtimestamp(time, UTC)
    return time.astimezone(UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def parse_timestamp(timestamp: str) -> float:
    """Return a Kubernetes timestamp as seconds since the epoch."""
    return datetime.fromisoformat(timestamp).timestamp()
