"""The operator's only source of wall-clock time, so that tests can run it on a virtual clock.

To measure a duration, use the event loop's own `time()`.
"""

import time
from datetime import UTC, datetime


def timestamp() -> float:
    """Return the current time in seconds since the epoch."""
    return time.time()


def now() -> datetime:
    """Return the current time in UTC."""
    return datetime.fromtimestamp(timestamp(), UTC)
