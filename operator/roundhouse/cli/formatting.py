"""Formats tables and durations, and makes untrusted text safe to show in a terminal."""

import re
from collections.abc import Sequence

_SECONDS_BY_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_CONTROLS_EXCEPT_TAB_AND_NEWLINE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def sanitize_line(text: str) -> str:
    """Replace each unprintable character with a space, which leaves one line and no terminal codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def sanitize_text(text: str) -> str:
    """Replace the control characters in a model's or a container's output, and drop carriage returns.

    Newlines, tabs, and the joiners and spaces that scripts and emoji need are kept. Each character is judged
    alone, so a terminal code that is split over two tokens is caught too.
    """
    return _CONTROLS_EXCEPT_TAB_AND_NEWLINE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the rows in columns as kubectl does: one line for each row, whatever the terminal's width."""
    cells = [[sanitize_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_duration(seconds: float) -> str:
    """Format a duration in its largest unit and the next smaller unit, as in 5m3s. 5m0s is written 5m."""
    remainder = int(seconds)
    parts: list[str] = []
    for unit, size in _SECONDS_BY_UNIT.items():
        count, remainder = divmod(remainder, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
