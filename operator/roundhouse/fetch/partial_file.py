"""A file that is being downloaded, and the record of which of its bytes are still missing.

A partial file is on disk in one of two forms. Both are stored formats, as releases share a cache:

    NAME                       the file's first bytes, without holes. Its length is the progress.
    NAME.sparse and NAME.gaps  a file of the full length with holes, and a JSON list of the holes.

The sparse form has its own name so that no release can take its length for progress.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from roundhouse.fetch.cache import replace_text


@dataclass
class Gap:
    """A range of bytes that are missing. It shrinks from its start as they arrive."""

    start: int
    end: int | None
    """The offset after the last byte. None if the file's size is unknown."""


class PartialFile:
    """Stores a download's bytes in any order. Threads may fill different gaps at the same time."""

    def __init__(self, path: Path, size: int | None) -> None:
        """Open the partial file `path` of a download of `size` bytes, keeping what an earlier one stored."""
        self._path = path
        self._size = size
        self._sparse_path, self._gaps_path = _sparse_paths(path)
        recorded_gaps = _read_gaps(path, size)
        self.is_sparse = recorded_gaps is not None
        unused = [path] if self.is_sparse else [self._gaps_path, self._sparse_path]
        for each in unused:
            each.unlink(missing_ok=True)
        self._descriptor = os.open(self._current_path, os.O_RDWR | os.O_CREAT, 0o666)
        length = os.fstat(self._descriptor).st_size
        self.gaps = [Gap(length, size)] if recorded_gaps is None else recorded_gaps
        """In the order of their offsets. Gaps that have been filled may still be listed."""
        if size is not None and length > size:
            self.clear()

    @property
    def stored_bytes(self) -> int:
        return self.gaps[0].start if self._size is None else self._size - _total_length(self.gaps)

    @property
    def leading_bytes(self) -> int:
        """The number of bytes before the first hole."""
        return next((gap.start for gap in self.gaps if gap.start != gap.end), self._size or 0)

    @property
    def _current_path(self) -> Path:
        return self._sparse_path if self.is_sparse else self._path

    def write(self, gap: Gap, data: bytes) -> None:
        """Store `data` at the start of `gap`, and shrink the gap."""
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self._descriptor, rest, gap.start)
            gap.start += written
            rest = rest[written:]

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def make_sparse(self, gaps: list[Gap]) -> None:
        """Change to the sparse form, so that `gaps`, which cover the missing bytes, can be filled at once."""
        assert self._size is not None
        # The record is written first, because a sparse file without a record is discarded.
        self.gaps = gaps
        self.save_progress()
        self._path.replace(self._sparse_path)
        self.is_sparse = True
        os.ftruncate(self._descriptor, self._size)

    def save_progress(self) -> None:
        """Record the gaps of a sparse file. After a kill, bytes that came later are downloaded again."""
        ranges = [(gap.start, gap.end) for gap in self.gaps]
        # The bytes reach the disk before the record does, or a power cut could leave unrecorded holes.
        os.fsync(self._descriptor)
        replace_text(self._gaps_path, json.dumps(ranges))

    def clear(self) -> None:
        """Discard the stored bytes, and leave one gap for the whole file."""
        self._gaps_path.unlink(missing_ok=True)
        os.ftruncate(self._descriptor, 0)
        self._current_path.replace(self._path)
        self.is_sparse, self.gaps = False, [Gap(0, self._size)]

    def finish(self, target: Path) -> None:
        """Give the complete file its final name."""
        os.fsync(self._descriptor)
        self._current_path.replace(target)
        self._gaps_path.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._descriptor)


def stored_bytes(path: Path, size: int | None) -> int:
    """Return how many of a file's `size` bytes are stored at `path`, in either form of a partial file."""
    gaps = _read_gaps(path, size)
    if size is not None and gaps is not None:
        return size - _total_length(gaps)
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def discard_sparse_form(path: Path) -> None:
    """Delete the sparse form of the partial file `path`, if it has one that may be deleted."""
    for each in _sparse_paths(path):
        with suppress(OSError):
            each.unlink()


def _sparse_paths(path: Path) -> tuple[Path, Path]:
    """Return the paths of the sparse form's data and of its list of gaps."""
    return path.with_name(f"{path.name}.sparse"), path.with_name(f"{path.name}.gaps")


def _read_gaps(path: Path, size: int | None) -> list[Gap] | None:
    """Return the recorded gaps of the partial file `path`, or None if it has no intact sparse form."""
    sparse_path, gaps_path = _sparse_paths(path)
    try:
        if size is None or sparse_path.stat().st_size != size:
            return None
        ranges = TypeAdapter(list[tuple[int, int]]).validate_json(gaps_path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    offsets = [0, *(offset for pair in ranges for offset in pair), size]
    return [Gap(*pair) for pair in ranges] if ranges and offsets == sorted(offsets) else None


def _total_length(gaps: list[Gap]) -> int:
    """Return the number of bytes in gaps whose ends are known."""
    return sum((gap.end or 0) - gap.start for gap in gaps)
