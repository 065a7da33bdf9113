"""Feeds an engine's stream to a relay, and spreads a burst of events over several turns of the event loop."""

import asyncio
from collections.abc import Awaitable, Callable

from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.proxy.upstream import UpstreamResponse

# The most bytes for one turn. A stream that is rewritten has each of its events decoded.
_REWRITTEN_SLICE_BYTES = 4 * 1024
_PLAIN_SLICE_BYTES = 64 * 1024


async def feed_stream(
    response: UpstreamResponse,
    stream: EventStream,
    sink: Callable[[bytes], bool],
    drain: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Give `sink` the response's body, until the body ends or `stream` fails or stops early.

    `sink` feeds `stream`, and returns whether the next piece may follow at once. If not, `drain` is awaited.
    Raises BrokenResponseError if the body breaks off.
    """
    connection = response.connection
    slice_bytes = _PLAIN_SLICE_BYTES if type(stream) is EventStream else _REWRITTEN_SLICE_BYTES
    backlog = response.first_chunk

    def take(chunk: bytes) -> bool:
        """Pass a small chunk on from the connection's callback, and leave a large one to the coroutine."""
        nonlocal backlog
        if len(chunk) <= slice_bytes:
            return sink(chunk)
        backlog = chunk
        return False

    while True:
        for start in range(0, len(backlog), slice_bytes):
            sink(backlog[start : start + slice_bytes])
            if stream.failure or stream.stopped_early:
                return
            if len(backlog) > slice_bytes:
                await asyncio.sleep(0)
        backlog = b""
        if stream.failure or stream.stopped_early or connection.is_fully_read:
            return
        if drain:
            await drain()
        await connection.pipe_body(take)
