"""A cache of folders, each created once and named after a hash of its inputs."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.paths import CACHE


def content_key(*inputs: str | Path) -> str:
    """Return a short hash of strings and of the contents of files and folders, ignoring their location."""
    digest = hashlib.sha256()
    for item in inputs:
        for part in [item.encode()] if isinstance(item, str) else _contents(item):
            digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:12]


def _contents(path: Path) -> Iterator[bytes]:
    """Yield the relative name and the bytes of each file under `path`, except Python's bytecode."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        name = file.relative_to(path)
        if not file.is_dir() and "__pycache__" not in name.parts:
            yield name.as_posix().encode()
            yield file.read_bytes()


@contextmanager
def exclusive(name: str, within: Path = CACHE) -> Iterator[None]:
    """Hold the file lock `name` in the folder `within`, waiting for any other process that holds it."""
    within.mkdir(parents=True, exist_ok=True)
    with (within / f".{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Return `folder`, first emptying it and calling `fill` on it unless an earlier call finished.

    The folder is filled in place, because conda prefixes and virtual environments cannot be moved.
    """
    finished = folder.with_name(f".{folder.name}.done")
    with exclusive(folder.name, folder.parent):
        if not (finished.exists() and folder.exists()):
            finished.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            finished.touch()
    return folder
