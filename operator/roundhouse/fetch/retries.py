"""Retries transient failures for a short while. After that the kubelet restarts the fetch, which resumes."""

import time
from collections.abc import Callable
from typing import TypeVar

from roundhouse.fetch.errors import TransientError
from roundhouse.fetch.progress import log

PAUSE_SECONDS = (0.2, 1.0, 2.0, 4.0, 8.0)
MAX_PAUSE_SECONDS = 60
"""The cap on a server's Retry-After."""

T = TypeVar("T")


def with_retries(attempt: Callable[[], T], get_progress: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt` and return its result. After a TransientError, pause and call it again.

    When the pauses in PAUSE_SECONDS are used up, the last error is raised. `get_progress` returns a number
    that grows as the work advances, such as the bytes stored. An attempt that gets further than all earlier
    attempts resets the count of failures, so a download survives any number of broken connections as long as
    bytes arrive.
    """
    furthest = get_progress()
    failures = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            if get_progress() > furthest:
                furthest = get_progress()
                failures = 0
            if failures == len(PAUSE_SECONDS):
                raise
            pause = max(PAUSE_SECONDS[failures], min(error.wait_seconds, MAX_PAUSE_SECONDS))
            log(f"trying again in {pause:g} s: {error.message}")
            time.sleep(pause)
            failures += 1
