"""Long text from a model or a container, written so that it cannot steer the terminal."""

import re
import sys
from typing import TextIO

from roundhouse.cli.output import printable

# Unlike `printable`, this keeps lines, tabs, and the joiners and spaces that scripts and emoji need.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """It looks at one character at a time, so a code that is split over two tokens is caught too."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


def write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(inert(text).encode(encoding, "replace").decode(encoding))
    stream.flush()


def say(line: str) -> None:
    """For what is not the command's output."""
    print(printable(line), file=sys.stderr, flush=True)


def say_step(seconds: float, step: str) -> None:
    say(f"{seconds:6.1f} s  {step}")
