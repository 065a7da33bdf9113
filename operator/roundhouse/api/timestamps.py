"""Points in time as Kubernetes writes them: `2026-01-31T12:00:00Z`."""

from datetime import UTC, datetime
from typing import Literal

Precision = Literal["seconds", "milliseconds", "microseconds"]
EPOCH = "1970-01-01T00:00:00Z"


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


def timestamp_or(value: object, default: str) -> str:
    """Return `value` as a timestamp that `parse_timestamp` reads, or `default` if it is no timestamp."""
    if not isinstance(value, str):
        return default
    timestamp = value.upper()  # RFC 3339 allows `t` and `z`
    try:
        has_zone = datetime.fromisoformat(timestamp).tzinfo is not None
    except ValueError:
        return default
    return timestamp if has_zone else default
