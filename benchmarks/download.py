"""Measures a large download from a server that limits each connection's speed, against aria2."""

import asyncio
import hashlib
import os
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import Report, interleaved, ratio
from hack.process import HackError
from hack.process import run as run_program
from hack.tools import install_debian

_NAME = "model.gguf"
_MEGABYTE = 10**6
_CHUNK_BYTES = 2**18
# Without --split, aria2 opens only five of the eight connections that -x8 allows.
_ARIA2 = (
    "aria2c",
    "--no-conf",
    "--quiet",
    "-x8",
    "--split=8",
    "--min-split-size=1M",
    "--file-allocation=none",
)


async def run(megabytes: int, megabytes_per_second: float, rounds: int) -> Report:
    """Report how long `roundhouse fetch` and aria2 take for one file, from start to exit.

    `megabytes_per_second` limits each connection. Only Roundhouse checks the file's checksum in that time.
    """
    install_debian({"aria2": "aria2c"})
    with tempfile.TemporaryDirectory(prefix="roundhouse-bench-") as name:
        source, folder = Path(name, _NAME), Path(name, "downloaded")
        _write_model(source, megabytes)
        digest = _sha256(source)
        with _limited_server(source, megabytes_per_second * _MEGABYTE) as url:
            fetch = (sys.executable, "-m", "roundhouse", "fetch", f"{url}#sha256={digest}", "--into", folder)
            commands: dict[str, Sequence[str | Path]] = {
                "roundhouse fetch": fetch,
                "aria2c -x8": [*_ARIA2, "--dir", folder, url],
            }
            trials = {name: partial(_trial, command, folder, digest) for name, command in commands.items()}
            ours, peer = await interleaved(trials, rounds)
    return [ours, peer, ratio(ours, peer, at_most=1.2)]


async def _trial(command: Sequence[str | Path], folder: Path, digest: str) -> float:
    """Return the seconds that `command` takes to download into `folder`. Fails unless the file is right."""
    os.sync()  # or this trial would pay for writing what the previous one left in memory
    started = time.monotonic()
    await asyncio.to_thread(run_program, *command, env={"no_proxy": "127.0.0.1"})
    seconds = time.monotonic() - started
    if _sha256(folder / _NAME) != digest:
        raise HackError(f"{command[0]} downloaded other bytes than the server has")
    shutil.rmtree(folder)
    return seconds


def _write_model(path: Path, megabytes: int) -> None:
    """Write a file that begins like a GGUF model, and in which no two megabytes are the same."""
    block = random.Random(0).randbytes(_MEGABYTE - 8)
    with path.open("wb") as file:
        for number in range(megabytes):
            file.write(b"GGUF" + number.to_bytes(4) + block)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _limited_server(path: Path, bytes_per_second: float) -> Iterator[str]:
    """Serve the file `path` with ranges, at most `bytes_per_second` on each connection, and yield its URL.

    nginx's `limit_rate` is not used because it allows each request a burst, which rewards many requests.
    """
    size = path.stat().st_size

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            start, end = (int(asked[1]), int(asked[2] or size - 1) + 1) if asked else (0, size)
            self.send_response_only(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.send_header("Content-Length", str(end - start))
            self.send_header("ETag", '"1"')
            self.end_headers()
            began = time.monotonic()
            with path.open("rb") as file:
                for offset in range(start, end, _CHUNK_BYTES):
                    count = min(_CHUNK_BYTES, end - offset)
                    time.sleep(max(0, began + (offset + count - start) / bytes_per_second - time.monotonic()))
                    self.connection.sendfile(file, offset, count)

        def handle(self) -> None:
            with suppress(ConnectionError):  # aria2 asks for more than it wants, and hangs up
                super().handle()

    class Server(ThreadingHTTPServer):
        request_queue_size = 64  # with the default of 5, a connection may have to wait for a second

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{_NAME}"
        finally:
            server.shutdown()
