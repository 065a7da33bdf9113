"""Handles sources that are already on a volume: an archive to unpack, or a folder to search."""

import hashlib
import os
from contextlib import AbstractContextManager
from pathlib import Path

from roundhouse.api.downloads import Want
from roundhouse.api.errors import InputError
from roundhouse.api.status import Reason
from roundhouse.fetch.errors import FetchError, wrong_format
from roundhouse.fetch.headers import RangeFile
from roundhouse.fetch.origin import FileStream, Listing, Origin, SourceFile
from roundhouse.fetch.paths import check_path
from roundhouse.fetch.selection import select_files

_SAMPLE_BYTES = 2**16


class LocalArchive(Origin):
    """A tarball on a mounted volume. It is unpacked from where it lies, and is never copied."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.display_name = str(path)
        # Endpoints that share a cache may mount different volumes at the same path, so the path alone does
        # not identify the archive. Its size, its time and a sample from each of its ends are added.
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            sample = file.read(_SAMPLE_BYTES)
            file.seek(max(0, status.st_size - _SAMPLE_BYTES))
            sample += file.read()
        self.identity = f"{path} {status.st_size} {status.st_mtime_ns} {hashlib.sha256(sample).hexdigest()}"
        self.is_pinned = True

    def listing(self, timeout: float) -> Listing:
        """List the archive as the source's only file, of unknown size."""
        return Listing([SourceFile(self.path.name, None, _never_copied, packing="archive")])


def _never_copied(offset: int, end: int | None) -> AbstractContextManager[FileStream]:
    """Fail if called. It stands in for the `open` of a local archive, which is never downloaded."""
    raise AssertionError("an archive on a volume is unpacked where it lies")


def check_readable(path: Path) -> None:
    """Raise a FetchError with advice if `path` does not exist or may not be read."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except (FileNotFoundError, NotADirectoryError):
        raise FetchError(Reason.MODEL_NOT_FOUND, "it does not exist; correct the path") from None
    except PermissionError:
        raise FetchError(Reason.ACCESS_DENIED, "it cannot be read; make it readable by group 0") from None


def find_in_folder(folder: Path, want: Want) -> Path:
    """Return the folder, at or below `folder`, that holds the kind of files that `want` names.

    Raises a FetchError if there is no such folder. The want "gguf" is not supported, and also raises.
    """
    if not folder.is_dir() or want == "gguf":
        raise wrong_format("of what is on a volume, only a tarball or a folder to search can be fetched")
    return folder / select_files(list_files(folder), want).folder


def list_files(root: Path) -> list[str]:
    """Return the relative paths of all files under `root`, including links that lead to a file."""
    files = []
    for parent, _, names in os.walk(root):
        folder = Path(parent).relative_to(root)
        check_path(str(folder))  # os.walk is recursive
        files += [str(folder / name) for name in names if Path(parent, name).is_file()]
    return files


def local_range_file(path: Path, name: str) -> RangeFile:
    """Return the file at `path`, to be read in ranges, under the name that it has within the model."""

    def read(offset: int, length: int) -> bytes:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            content = file.read(length)
        if len(content) != length:
            raise InputError("it changed while it was read; try again")
        return content

    return RangeFile(name, path.stat().st_size, read)
