"""Writes to the terminal. Text from a model or a cluster is sanitized, so it cannot send terminal codes."""

import sys
from typing import TextIO

from roundhouse.cli.formatting import sanitize_line, sanitize_text


def write_sanitized(text: str, stream: TextIO) -> None:
    """Write and flush untrusted text. A character that the stream cannot encode becomes `?`."""
    encoding = stream.encoding or "utf-8"
    stream.write(sanitize_text(text).encode(encoding, "replace").decode(encoding))
    stream.flush()


def print_status(line: str) -> None:
    """Print one line to standard error, which keeps it out of the command's real output."""
    print(sanitize_line(line), file=sys.stderr, flush=True)
