"""A line of JSON for each request, without its prompt or its key."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import orjson

from roundhouse.gateway.context import Exchange

_FLUSH_SECONDS = 0.2
_MOST_WAITING_LINES = 20_000
_LONGEST_USER = 128


class AccessLog:
    """Written in batches by a thread: a reader that stalls costs lines, and no request."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: list[bytes] = []

    def record(self, exchange: Exchange, seconds: float, tokens: tuple[int, int, bool]) -> None:
        if len(self._lines) >= _MOST_WAITING_LINES:
            self.dropped += 1
            return
        entry = {
            "time": datetime.now(UTC),
            "requestId": exchange.request_id,
            "traceId": exchange.trace_id,
            "client": exchange.request.remote,
            "key": exchange.key or None,
            "user": exchange.user[:_LONGEST_USER].encode(errors="replace").decode() or None,
            # Not the path, into which a client may have put anything.
            "route": exchange.route.path if exchange.route else None,
            "model": exchange.model or None,
            "replica": exchange.replica,
            "status": exchange.status,
            "error": exchange.error,
            "seconds": round(seconds, 4),
            "firstByteSeconds": exchange.first_byte and round(exchange.first_byte, 4),
            "promptTokens": tokens[0],
            "completionTokens": tokens[1],
            "estimated": tokens[2],
        }
        self._lines.append(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z))

    def write_until(self, stop: threading.Event) -> None:
        """For a thread. Appending to the list and cutting its front are each one step."""
        is_last = False
        while not is_last:
            is_last = stop.wait(_FLUSH_SECONDS)
            count = len(self._lines)
            text = memoryview(b"".join(self._lines[:count]))
            del self._lines[:count]
            with suppress(OSError):  # nobody reads it
                while text:
                    text = text[os.write(self._descriptor, text) :]


@contextmanager
def access_log(descriptor: int) -> Iterator[AccessLog]:
    log, stop = AccessLog(descriptor), threading.Event()
    thread = threading.Thread(target=log.write_until, args=(stop,), daemon=True)
    thread.start()
    try:
        yield log
    finally:
        stop.set()
        thread.join(1)
