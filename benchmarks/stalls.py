"""Measures how much longer a small request waits beside a scrape or a costly request than it does alone."""

import asyncio
import gzip
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from benchmarks import http_client, servers
from benchmarks.completions import KEY, BrokenResponseError
from benchmarks.harness import Figure, Report, Trial, interleaved
from hack.paths import ROOT
from hack.process import free_port

_ALONE = "alone"
_MAX_ADDED_MILLISECONDS = 20
_ALONE_SECONDS = 0.5
_PAUSE_SECONDS = 0.002
_CHAT = "/v1/chat/completions"


async def run(models: int, megabytes: int, rounds: int) -> Report:
    """Report a small request's longest wait beside each load, and how far that exceeds its wait alone."""
    async with _gateway(models) as (port, ops_port):
        async with http_client.connect(port) as connection:
            for number in range(models):
                _check((await connection.send(_chat(f"model-{number}"))).data, 200)
        loads: dict[str, Callable[[], Awaitable[None]]] = {
            _ALONE: partial(asyncio.sleep, _ALONE_SECONDS),
            "a scrape": partial(_send, ops_port, _request("GET", "/metrics"), 200),
        }
        for name, (request, status) in _costly_requests(megabytes * 10**6).items():
            loads[name] = partial(_send, port, request, status)
        trials: dict[str, Trial] = {name: partial(_longest_wait, port, load) for name, load in loads.items()}
        alone, *others = await interleaved(trials, rounds, "ms")
    added = [
        Figure(f"ms added by {each.name}", each.median - alone.median, at_most=_MAX_ADDED_MILLISECONDS)
        for each in others
    ]
    return [alone, *others, *added]


def _costly_requests(size: int) -> dict[str, tuple[bytes, int]]:
    """Return each costly request with the status that it must get. A large body unpacks to `size` bytes."""
    stops = {"stream": True, "stop": ["ab"] * 800}
    escapes = b'{"model":"unknown","%b":1}' % (b"\\n" * (size // 2))
    items = b'{"model":"pair","messages":[{"content":[{},{},{},{},%b1]}]}' % (b"[]," * (size // 3))
    token_ids = b'{"model":"pair","prompt":[%b1]}' % (b"1," * (size // 2))
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    form = part % (b"model", b"pair") + part % (b"file", b"\r\n--bx" * (size // 6)) + b"--b--"
    form_type = "Content-Type: multipart/form-data; boundary=b"
    embeddings = _request("POST", "/v1/embeddings", b'{"model":"renamed"}', "X-Request-Id: numbers-1400000")
    return {
        "800 stops and 5 long events": (_chat("trimmed", "events-5-4000", **stops), 200),
        "800 stops and 2,000 short events": (_chat("trimmed", "events-2000-4", **stops), 200),
        "a key of escapes": (_compressed(_CHAT, escapes), 404),
        "a long content list": (_compressed(_CHAT, items), 200),
        "token ids": (_compressed("/v1/completions", token_ids), 200),
        "a form of near-boundaries": (_compressed("/v1/audio/transcriptions", form, form_type), 200),
        "a refused body": (_compressed("/nowhere", token_ids), 404),
        "a renamed answer of 15 MB": (embeddings, 200),
        "the list of models": (_request("GET", "/v1/models"), 200),
        "the overview": (_request("GET", "/roundhouse/v1/models"), 200),
        "an unknown model": (_chat("unknown"), 404),
    }


def _request(method: str, path: str, body: bytes = b"", *headers: str) -> bytes:
    lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", f"Authorization: Bearer {KEY}", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


def _compressed(path: str, body: bytes, *headers: str) -> bytes:
    return _request("POST", path, gzip.compress(body, 6), "Content-Encoding: gzip", *headers)


def _chat(model: str, answer: str = "short", **fields: object) -> bytes:
    """Return a small chat request. `answer` tells the scripted engine what to send."""
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hi"}], **fields}).encode()
    return _request("POST", _CHAT, body, f"X-Request-Id: {answer}")


def _check(response: bytes | bytearray, status: int) -> None:
    if not response.startswith(b"HTTP/1.1 %d " % status) or b"stream_broken" in response[-300:]:
        raise BrokenResponseError(f"expected a whole {status}: {response[:40]!r} ... {response[-300:]!r}")


async def _send(port: int, request: bytes, status: int) -> None:
    """Send a request, and read the response without keeping it, which would delay the small requests."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        async with asyncio.timeout(http_client.TIMEOUT_SECONDS):
            # The server then ends the response by closing the connection.
            writer.write(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            start, end = await reader.readline(), b""
            while piece := await reader.read(2**16):
                end = end[-300:] + piece[-300:]
        _check(start + end, status)
    finally:
        writer.close()


async def _longest_wait(port: int, load: Callable[[], Awaitable[None]]) -> float:
    """Send small requests one after another while `load` runs, and return the longest wait in ms."""
    request = _chat("model-0")
    longest = 0.0
    async with http_client.connect(port) as connection:
        await connection.send(request)
        task = asyncio.ensure_future(load())
        while not task.done():
            await asyncio.sleep(_PAUSE_SECONDS)
            started_at = time.perf_counter()
            response = await connection.send(request)
            longest = max(longest, time.perf_counter() - started_at)
            _check(response.data, 200)
        await task
    return 1000 * longest


@asynccontextmanager
async def _gateway(models: int) -> AsyncIterator[tuple[int, int]]:
    """Start a gateway with that many models, and yield its public port and its operations port.

    The small requests have an engine of their own, so that they never wait for the costly requests there.
    """

    def engine() -> servers.ServerContext:
        port = free_port()
        return servers.running(
            [sys.executable, "-P", ROOT / "tests/support/engines/burst_engine.py", port], port
        )

    async with servers.start_many(engine, 3) as (quiet, *busy):
        urls = [each.url for each in busy]
        routes = [{"name": f"model-{n}", "engine": "vllm", "backends": [quiet.url]} for n in range(models)]
        for name, kind in (("pair", "vllm"), ("trimmed", "transformers"), ("renamed", "triton")):
            routes.append({"name": name, "engine": kind, "backends": urls})
        port, ops_port = free_port(), free_port()
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump({"routes": routes, "keys": [{"name": "bench", "key": KEY}]}, file)
            file.flush()
            command = [sys.executable, "-m", "roundhouse", "gateway", "--routes", file.name]
            command += ["--listen", f"127.0.0.1:{port}", "--ops-listen", f"127.0.0.1:{ops_port}"]
            async with servers.running(command, port, ready=(ops_port, "/readyz")):
                yield port, ops_port
