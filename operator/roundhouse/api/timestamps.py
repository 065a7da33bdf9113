"""Points in time as Kubernetes writes them: `2026-01-31T12:00:00Z`."""

from datetime import UTC, datetime
from typing import Literal

Precision = Literal["seconds", "milliseconds", "microseconds"]


def format_timestamp(time: datetime | float, precision: Precision = "seconds") -> str:
    """Write an aware datetime, or seconds since the epoch, in UTC. Finer digits are cut off."""
    if not isinstance(time, datetime):
        time = datetime.fromtimestamp(time, UTC)
    return time.astimezone(UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def parse_timestamp(timestamp: str) -> float:
    """Return a Kubernetes timestamp as seconds since the epoch."""
    return datetime.fromisoformat(timestamp).timestamp()
