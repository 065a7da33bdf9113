"""Measures work by a count, which does not depend on how busy the machine is."""

import sys


def count_lines(function):
    """Call `function`, and return how many lines of Python this thread ran meanwhile."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count
