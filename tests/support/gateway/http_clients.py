"""Feeds scripted responses to the gateway's HTTP client or to aiohttp's, and records what each makes of them.

The connections are in memory, so that each read arrives exactly as it is scripted, and nothing needs a clock.
"""

import asyncio
from contextlib import closing, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

import aiohttp

from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.proxy.connection_pool import ConnectionPool
from roundhouse.gateway.proxy.fast_path import make_fast_path
from roundhouse.gateway.proxy.http_client import BrokenResponseError, Connection, HttpOrigin
from tests.support.gateway.http_responses import chunk

ORIGIN = HttpOrigin("engine.invalid", 80, is_secure=False)
# More turns of the event loop than either client needs to deal with one read.
_TURNS = 6


@dataclass
class Result:
    """What a client made of one response."""

    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytes = b""
    # "whole", "broken", "waiting" for more bytes, or "stopped" before the end without an error.
    end: str = "waiting"
    # Whether the request went over the connection of the request before.
    reused_connection: bool = False
    fast_path_writes: int = field(default=0, compare=False)


class MemoryTransport(asyncio.Transport):
    """A client's end of a connection. What the client writes is dropped."""

    def __init__(self, protocol):
        super().__init__({"socket": SimpleNamespace(family=None, setsockopt=lambda *_: None)})
        self.protocol = protocol
        self.is_paused = self.is_closed = False
        protocol.connection_made(self)

    def write(self, data):
        pass

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def is_closing(self):
        return self.is_closed

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    abort = close


async def own_results(responses, *, receive=None, in_bursts=False):
    """Return the result of the gateway's client for each response. `receive` defaults to `read_body`."""
    transports = []

    async def request(result):
        connection = pool.take_idle(ORIGIN)
        if connection is None:
            transports.append(MemoryTransport(connection := Connection(ORIGIN)))
        await connection.send(b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n", [b"{}"], 2)
        try:
            result.body = await connection.read()  # As in the gateway, the first piece is always read.
            await (receive or read_body)(connection, result)
            result.end = "whole" if connection.is_fully_read else "stopped"
        except BrokenResponseError:
            result.end = "broken"
        finally:
            if connection.status:
                result.status, result.headers = connection.status, connection.headers
            pool.release(connection)

    with closing(ConnectionPool()) as pool:
        return [await _exchange(request, transports, response, in_bursts) for response in responses]


async def read_body(connection, result):
    while piece := await connection.read():
        result.body += piece


async def pipe_body(connection, result):
    def sink(piece):
        result.body += piece
        return True

    await connection.pipe_body(sink)


async def pipe_body_with_fast_path(connection, result):
    """Pipe the body with the fast path on. Each write of the fast path must be exactly one HTTP chunk."""

    def write(data):
        piece = data.partition(b"\r\n")[2][:-2]
        assert data in (chunk(piece), chunk(piece, b"%X"))
        result.body += piece
        result.fast_path_writes += 1

    client = SimpleNamespace(write=write, is_closing=lambda: False, get_write_buffer_size=lambda: 0)
    connection.fast_path = make_fast_path(client, OPENAI, TokenMeter())
    await pipe_body(connection, result)


async def aiohttp_results(responses):
    """Return the result of aiohttp's client for each response."""
    transports = []

    class MemoryConnector(aiohttp.BaseConnector):
        async def _create_connection(self, *_):
            transports.append(MemoryTransport(self._factory()))
            return transports[-1].protocol

    async def request(result):
        try:
            async with session.post(f"http://{ORIGIN.host}/", data=b"{}") as response:
                result.status = response.status
                result.headers = {name.lower(): value for name, value in response.raw_headers}
                while piece := await response.content.readany():
                    result.body += piece
            result.end = "whole"
        except aiohttp.ClientError:
            result.end = "broken"

    async with aiohttp.ClientSession(connector=MemoryConnector()) as session:
        return [await _exchange(request, transports, response, in_bursts=False) for response in responses]


async def _exchange(request, transports, response, in_bursts):
    """Run `request`, and feed `response` to the newest of `transports`.

    With `in_bursts`, the request's task gets no turn between reads unless the client pauses reading.
    """
    result, opened = Result(), len(transports)
    task = asyncio.create_task(request(result))
    await _let_tasks_run()
    result.reused_connection = len(transports) == opened
    transport = transports[-1]
    for read in response.reads:
        if transport.is_closed or transport.is_paused:
            break
        transport.protocol.data_received(read)
        if not in_bursts or transport.is_paused:
            await _let_tasks_run()
    if response.closes and not transport.is_paused:
        transport.close()
    await _let_tasks_run()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    return result


async def _let_tasks_run():
    for _ in range(_TURNS):
        await asyncio.sleep(0)
