"""The interface to every kind of source: a listing of files, each of which can be read from an offset."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from roundhouse.fetch.errors import wrong_format

TIMEOUT_SECONDS = 60
CHECK_TIMEOUT_SECONDS = 10
"""The shorter timeout for a listing that only checks whether the cached copy is still current."""

Packing = Literal["archive", "layer"]


@dataclass(frozen=True)
class FileStream:
    """An opened file's bytes, as they arrive."""

    start: int
    """The offset that was asked for, or 0 where the server cannot resume."""
    version: str | None
    """The file's version at present, to compare with the listed version."""
    chunks: Iterable[bytes]


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, as it was listed."""

    name: str
    """A relative path."""
    size: int | None
    """In bytes. None if the source does not say."""
    open: Callable[[int, int | None], AbstractContextManager[FileStream]]
    """Opens the file for reading from one offset up to another, or with None up to the file's end."""
    version: str | None = None
    """A text that changes when the content does, such as an ETag."""
    digest: str | None = None
    """`sha256:HEX`, `sha512:HEX`, or `git:HEX` for a Git blob's id."""
    packing: Packing | None = None
    """Set if the source declares the file to be a tarball or an image layer, whatever the file's name."""
    may_expire: bool = False
    """The file's address is signed, so a request that starts late in the download may be refused."""

    def __post_init__(self) -> None:
        """Refuse a name that is empty or would lead outside the download folder."""
        path = PurePosixPath(self.name)
        if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in self.name:
            raise wrong_format(f"the source has a file named {self.name!r}, which is no path inside it")

    @property
    def is_versioned(self) -> bool:
        """Whether the file has a version or a digest, so that a change of its content would be noticed.

        Only then can the bytes from an earlier download attempt be kept.
        """
        return bool(self.version or self.digest)


@dataclass(frozen=True)
class Listing:
    """The files that a source has at one moment."""

    files: list[SourceFile]
    revision: str = ""
    """The commit that the files belong to, if the source has commits."""


class Origin:
    """Reads one source. There is a subclass for each kind: hub, web, bucket, registry and local archive."""

    display_name: str
    """The source without secrets, for messages."""
    identity: str
    """The cache key: a text that is equal for sources with the same content. Only its hash is stored."""
    is_pinned = False
    """Whether the content cannot change, so that a cached copy needs no check."""
    quant: str | None = None
    """The GGUF quantization that the source asks for, such as Q4_K_M."""

    def listing(self, timeout: float) -> Listing:
        """Ask the source which files it has.

        `timeout` is how many seconds to wait for the server to connect or to send more data.
        """
        raise NotImplementedError

    def shared_path(self, file: SourceFile) -> Path | None:
        """Return the file's path in a store that other programs also read, such as the hub's cache.

        Returns None if the origin has no such store, so that the file goes into the source's own cache
        folder.
        """
        return None

    def lock_path(self, file: SourceFile) -> Path:
        """Return the lock file that guards the file's `shared_path`."""
        raise NotImplementedError

    def publish(self, listing: Listing) -> None:
        """Record the downloaded files where other programs look for them. By default, do nothing.

        The origin for the Hugging Face hub uses this to make the engine's own hub client find the files.
        """
