"""Counts the work that code does, in calls or in turns of the event loop, so that no test needs a clock."""

import asyncio
import sys
from contextlib import contextmanager
from dataclasses import dataclass


def _count_events(function, kind):
    """Call `function`, and return how many of the profiler's events of this kind that caused."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == kind

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def python_calls(function):
    return _count_events(function, "call")


def builtin_calls(function):
    return _count_events(function, "c_call")


@dataclass
class Turns:
    count: int = 0


@contextmanager
def counting_turns():
    """Count the turns that the event loop takes while the block runs."""
    loop = asyncio.get_running_loop()
    turns = Turns()

    def tick():
        nonlocal handle
        turns.count += 1
        handle = loop.call_soon(tick)

    handle = loop.call_soon(tick)
    try:
        yield turns
    finally:
        handle.cancel()
