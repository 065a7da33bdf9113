"""The limits on a path inside a model. They keep a path within what file systems and Python can handle."""

import os
from pathlib import PurePosixPath

from roundhouse.api.redaction import shorten
from roundhouse.fetch.errors import wrong_format

MAX_DEPTH = 128
MAX_PATH_BYTES = 2048
MAX_NAME_BYTES = 255


def check_path(path: str) -> None:
    """Raise a FetchError if a path inside a model is over a limit, or has a character that no name can."""
    if problem := path_problem(path):
        raise wrong_format(f"the path {shorten(path, 60)} {problem}; rename it, or leave it out of the model")


def path_problem(path: str) -> str | None:
    """Return what is wrong with a path inside a model, as the rest of a sentence. None if it is allowed."""
    parts = PurePosixPath(path[: 2 * MAX_PATH_BYTES]).parts
    if len(parts) > MAX_DEPTH:
        return f"is deeper than the limit of {MAX_DEPTH} levels"
    if len(os.fsencode(path)) > MAX_PATH_BYTES:
        return f"is longer than the limit of {MAX_PATH_BYTES:,} bytes"
    if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in parts):
        return f"has a name that is longer than the limit of {MAX_NAME_BYTES} bytes"
    if "\0" in path:
        return "has a null character"
    return None
