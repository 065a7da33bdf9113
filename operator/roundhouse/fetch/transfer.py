"""Downloads one file. The download resumes, is verified, and gets its final name only when it is complete."""

import hashlib
import os
import threading
from concurrent.futures import CancelledError
from pathlib import Path
from typing import BinaryIO

from roundhouse.api.status import Reason
from roundhouse.fetch.errors import FetchError, SourceChangedError, TransientError
from roundhouse.fetch.origin import SourceFile
from roundhouse.fetch.progress import Progress, format_size, log
from roundhouse.fetch.retries import with_retries


def download_file(
    file: SourceFile, target: Path, partial_file: Path, progress: Progress, stop: threading.Event
) -> None:
    """Download `file` to `target`, resuming from the bytes in `partial_file`.

    Raises a FetchError if the file has a digest and the download does not match it. `partial_file` must hold
    bytes of no other version of the file, and the caller must hold a lock that keeps other processes from
    writing to it. Setting `stop` cancels the download.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_file.parent.mkdir(parents=True, exist_ok=True)
    # A pod that fails is restarted again and again. If two downloads gave the same wrong digest, the network
    # is not to blame, so the file is not downloaded a third time.
    mismatch_record = partial_file.with_name(f"{partial_file.name}.mismatch")
    wrong_digests = mismatch_record.read_text().split() if mismatch_record.exists() else []
    if len(wrong_digests) >= 2 and wrong_digests[-1] == wrong_digests[-2]:
        raise _checksum_error(file, wrong_digests[-1])

    with partial_file.open("a+b") as output:
        download = _Download(file, output, progress, stop)
        actual_digest = download.download_rest()
        if actual_digest != file.digest and download.was_resumed:
            log(f"{file.name} has the wrong checksum after a resume; starting it again")
            download.clear()
            actual_digest = download.download_rest()
        if actual_digest != file.digest:
            partial_file.unlink()
            if file.version:  # without a version, a repaired file would be refused for ever
                mismatch_record.write_text(" ".join([*wrong_digests[-1:], str(actual_digest)]))
            raise _checksum_error(file, str(actual_digest))
        output.flush()
        os.fsync(output.fileno())
    partial_file.replace(target)


def _checksum_error(file: SourceFile, actual_digest: str) -> FetchError:
    """Return the error for a download whose checksum is `actual_digest` instead of the listed digest."""
    expected = str(file.digest).replace(":", " ")
    return FetchError(
        Reason.CHECKSUM_MISMATCH,
        f"{file.name} has {actual_digest.replace(':', ' ')}, not {expected}; "
        "correct #sha256= in model, or repair the file at its source",
    )


class _Download:
    """Appends a file's missing bytes to `output`, and hashes the whole file if there is a digest to check."""

    def __init__(self, file: SourceFile, output: BinaryIO, progress: Progress, stop: threading.Event) -> None:
        """Continue after the bytes that `output` already holds, and hash those bytes if there is a digest."""
        self._file = file
        self._output = output
        self._progress = progress
        self._stop = stop
        self._algorithm = (file.digest or "").partition(":")[0]
        self._stored_bytes = output.tell()
        self._hash = self._new_hash()
        self.was_resumed = False
        if file.size is not None and self._stored_bytes > file.size:
            self.clear()
        if self._stored_bytes and self._algorithm:
            output.seek(0)
            while chunk := output.read(2**20):
                self._hash.update(chunk)
            self.was_resumed = True

    def download_rest(self) -> str | None:
        """Download the missing bytes, with retries, and return the digest of all stored bytes.

        Returns None if the source gave no digest to compare with.
        """
        with_retries(self._attempt, lambda: self._stored_bytes)
        return f"{self._algorithm}:{self._hash.hexdigest()}" if self._algorithm else None

    def clear(self) -> None:
        """Discard the stored bytes, so that the download starts from the beginning."""
        self._output.truncate(0)
        self._stored_bytes = 0
        self._hash = self._new_hash()
        self.was_resumed = False

    def _new_hash(self) -> "hashlib._Hash":
        """Return a new hash that uses the algorithm of the file's digest.

        For a Git blob, the hash starts with the header that Git puts before the content.
        """
        if self._algorithm == "git":
            return hashlib.sha1(f"blob {self._file.size}\0".encode(), usedforsecurity=False)
        return hashlib.sha512() if self._algorithm == "sha512" else hashlib.sha256()

    def _attempt(self) -> None:
        """Request the missing bytes until the file is complete.

        Raises a TransientError if the server stops early and another request could not continue from there.
        """
        file = self._file
        if file.size is None or not file.is_versioned:
            self.clear()  # do not resume: a change of the file since the last attempt would go unnoticed
        while self._stored_bytes != file.size:
            before = self._stored_bytes
            self._receive()
            if file.size is None:
                return
            can_continue = self._stored_bytes > before and file.is_versioned
            if self._stored_bytes != file.size and not can_continue:
                share = f"{format_size(self._stored_bytes)} of {format_size(file.size)}"
                raise TransientError(f"the server ended {file.name} after {share}")

    def _receive(self) -> None:
        """Make one request for the missing bytes, and store those that arrive."""
        file = self._file
        if self._stop.is_set():
            raise CancelledError
        with file.open(self._stored_bytes) as body:
            # A file with a digest is verified at the end, so its version need not match.
            if body.version != file.version and not file.digest:
                raise SourceChangedError(file.name)
            if body.start != self._stored_bytes:  # the server cannot resume, and sends the whole file
                self.clear()
            elif self._stored_bytes:
                self.was_resumed = True
                log(f"resuming {file.name} at {format_size(self._stored_bytes)}")
            for chunk in body.chunks:
                if self._stop.is_set():
                    raise CancelledError
                if file.size is not None and self._stored_bytes + len(chunk) > file.size:
                    self.clear()
                    raise SourceChangedError(file.name)
                self._output.write(chunk)
                if self._algorithm:
                    self._hash.update(chunk)
                self._stored_bytes += len(chunk)
                self._progress.update(file.name, self._stored_bytes)
