"""Reads the user's prompts: from the arguments, from a pipe or from the keyboard."""

import sys

from roundhouse.api.documents import read_text
from roundhouse.cli.terminal import print_status

MULTILINE_FENCE = '"""'


def read_prompt(arguments: list[str]) -> str | None:
    """Join the PROMPT arguments and any piped input into one prompt, which is empty if both are empty.

    Returns None if there are no arguments and standard input is a terminal, where the user can type prompts.
    """
    has_stdin = sys.stdin is not None
    is_terminal = has_stdin and sys.stdin.isatty()
    if is_terminal and not arguments:
        return None
    names_stdin = arguments == ["-"]
    parts = [] if names_stdin else [" ".join(arguments)]
    if has_stdin and (names_stdin or not is_terminal):
        parts.append(read_text("-"))
    return "\n\n".join(part.replace("\r\n", "\n").strip("\n") for part in parts if part.strip())


def read_typed_prompt() -> str | None:
    """Read one line from the keyboard, or several lines that are enclosed in triple quotes.

    Returns an empty prompt after Ctrl-C, and None at the end of input.
    """
    try:
        text = input(">>> ")
        if not text.startswith(MULTILINE_FENCE):
            return text
        text = text.removeprefix(MULTILINE_FENCE)
        while not text.rstrip().endswith(MULTILINE_FENCE):
            text += "\n" + input("... ")
        return text.rstrip().removesuffix(MULTILINE_FENCE).strip("\n")
    except KeyboardInterrupt:
        print_status("")
        print_status("(Ctrl-D leaves)")
        return ""
    except EOFError:
        print_status("")
        return None
