"""Unpacks tarballs and image layers, and never writes outside the target folder.

Symbolic links are created last, so no file is ever written through a link. tarfile's own filters instead
resolve links on disk, and can be escaped in Python versions that are still in use.
"""

import gzip
import lzma
import os
import posixpath
import shutil
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from roundhouse.fetch.errors import CutShortError, FetchError, wrong_format
from roundhouse.fetch.paths import check_path
from roundhouse.fetch.selection import is_junk

# In an image layer, the file .wh.NAME deletes NAME, and the opaque whiteout empties its whole folder.
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"
# tarfile reads each extended header of a member by recursion.
_CORRUPT_ARCHIVE_ERRORS = (
    tarfile.TarError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
    RecursionError,
)
_BUFFER_BYTES = 2**20


class Unpacker:
    """Unpacks archives into the folder `root`. Call `unpack` for each archive, and then `create_symlinks`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        # The target of each symbolic link that is still to be created. Both are relative to the root.
        self._symlinks: dict[PurePosixPath, PurePosixPath] = {}
        # The links that were ever recorded below each folder, so that deleting it need not search all links.
        self._symlinks_below: dict[PurePosixPath, set[PurePosixPath]] = defaultdict(set)

    def unpack(self, archive: Path, is_layer: bool = False) -> None:
        """Extract a tarball's files and folders over those already unpacked. Devices and pipes are skipped.

        With `is_layer`, the tarball is an image layer, which can also delete what earlier layers hold.
        """
        try:
            with _reporting_conflicts(archive.name), tarfile.open(archive) as tar:
                if is_layer:  # whiteouts come first, since a layer never deletes its own files
                    for member in tar:
                        self._apply_whiteout(_safe_path(member.name))
                for member in tar:
                    self._extract(tar, member, is_layer)
                _check_complete(tar)
        except (*_CORRUPT_ARCHIVE_ERRORS, OSError) as error:
            # An OSError with a number is the disk's fault. bz2 reports corrupt data as one without a number.
            if isinstance(error, OSError) and error.errno:
                raise
            raise CutShortError(
                f"{archive.name} is not a whole tarball (plain, gzip, xz or bzip2)",
                "check the address, or pack and upload it again",
            ) from None

    def create_symlinks(self) -> None:
        """Create the archives' symbolic links, except those whose own path leads through another link."""
        for name, target in self._symlinks.items():
            if any(parent in self._symlinks for parent in name.parents):
                continue
            path = self._root / name
            with _reporting_conflicts("it"):
                path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                # The link's parents are real folders, and a relative path has `..` only at its start.
                # So the link leads where its text says, which is inside the root.
                path.symlink_to(os.path.relpath(self._root / target, path.parent))

    def _extract(self, tar: tarfile.TarFile, member: tarfile.TarInfo, is_layer: bool) -> None:
        """Extract one member of the tarball, replacing any earlier file of the same name.

        A symbolic link is only recorded, for `create_symlinks`. `is_layer` says that the tarball is an image
        layer, whose deletion markers (whiteouts) are not extracted.
        """
        name = _safe_path(member.name)
        is_whiteout = is_layer and name.name.startswith(_WHITEOUT_PREFIX)
        if not name.parts or is_junk(str(name)) or is_whiteout:
            return
        path = self._root / name
        self._symlinks.pop(name, None)
        # Folders are merged, and only an image layer may replace a folder with something else.
        keeps_folder = path.is_dir() and (member.isdir() or not is_layer)
        if path.exists() and not keeps_folder:
            self._remove(name)
        if member.isdir():
            path.mkdir(parents=True, exist_ok=True)
        elif member.issym():
            self._record_symlink(name, _link_target(name, member.linkname, is_layer))
        elif member.islnk():
            self._create_hard_link(name, _safe_path(member.linkname))
        elif member.isfile() and (content := tar.extractfile(member)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as output:
                shutil.copyfileobj(content, output, _BUFFER_BYTES)
                output.flush()
                os.fsync(output.fileno())
            if member.mode & 0o111:  # executable
                path.chmod(0o775)

    def _record_symlink(self, name: PurePosixPath, target: PurePosixPath) -> None:
        """Remember that `create_symlinks` must create the link `name`, which leads to `target`."""
        self._symlinks[name] = target
        for folder in name.parents:
            self._symlinks_below[folder].add(name)

    def _create_hard_link(self, name: PurePosixPath, target: PurePosixPath) -> None:
        """Make `name` a second name for `target`, if that is an unpacked file or a recorded symbolic link."""
        if (self._root / target).is_file():
            link_or_copy(self._root / target, self._root / name)
        elif target in self._symlinks:
            self._record_symlink(name, self._symlinks[target])

    def _apply_whiteout(self, name: PurePosixPath) -> None:
        """If `name` is a whiteout, an image layer's deletion marker, delete the marked file or folder."""
        if name.name == _OPAQUE_WHITEOUT:
            self._remove(name.parent)
        elif name.name.startswith(_WHITEOUT_PREFIX):
            self._remove(_safe_path(f"{name.parent}/{name.name.removeprefix(_WHITEOUT_PREFIX)}"))

    def _remove(self, name: PurePosixPath) -> None:
        """Delete an unpacked file or folder, and forget the symbolic links recorded at or below it."""
        for link in (name, *self._symlinks_below.pop(name, ())):
            self._symlinks.pop(link, None)
        path = self._root / name
        if path.is_dir():
            shutil.rmtree(path)
        elif path.exists():
            path.unlink()


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Make `target` a hard link to `source`, or a copy on volumes that have no hard links."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(Path(source).resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


@contextmanager
def _reporting_conflicts(archive_name: str) -> Iterator[None]:
    """Turn the error for a path that is both a file and a folder into a FetchError."""
    try:
        yield
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        name = Path(error.filename2 or error.filename).name
        raise wrong_format(f"{archive_name} has both a file and a folder at {name}; pack it again") from None


def _link_target(name: PurePosixPath, link_text: str, is_layer: bool) -> PurePosixPath:
    """Return the path, relative to the root, that the symbolic link `name` with the text `link_text` names.

    Raises a FetchError if the link points outside the archive. In an image layer (`is_layer`), the target is
    resolved against the image's root instead.
    """
    check_path(link_text)
    if is_layer:  # in an image, / is the image's own root, and nothing lies above it
        return _safe_path(posixpath.normpath(f"/{name.parent / link_text}"))
    target = PurePosixPath(posixpath.normpath(name.parent / link_text))
    if target.is_absolute() or ".." in target.parts:
        raise _points_outside(f"the link {name}")
    return target


def _check_complete(tar: tarfile.TarFile) -> None:
    """Raise an error if the tarball was cut short or is damaged. Call this after reading all members.

    tarfile takes a missing or damaged header for the end, and stops reading before the compressor's checksum.
    So this function looks for tar's end marker, and then reads on until the checksum is verified.
    """
    assert tar.fileobj
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError
    while tar.fileobj.read(_BUFFER_BYTES):
        pass


def _safe_path(name: str) -> PurePosixPath:
    """Return a member's name as a path relative to the root. Raise if it has `..`, or is too long."""
    check_path(name)
    path = PurePosixPath(name.lstrip("/"))
    if ".." in path.parts:
        raise _points_outside(name)
    return path


def _points_outside(what: str) -> FetchError:
    """Return the error for an archive member or link, described by `what`, that leads out of the archive."""
    return wrong_format(
        f"{what} points outside the archive; pack it again from inside the model's folder, "
        "with `tar --dereference`"
    )
