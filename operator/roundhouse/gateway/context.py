"""One request's passage through the gateway."""

import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import HttpVersion11, web

from roundhouse.gateway.auth.ratelimit import Charge
from roundhouse.gateway.protocols.dialects import Dialect
from roundhouse.gateway.protocols.usage import Meter
from roundhouse.gateway.routes import Route, dialect_of_unlisted

CLIENT_LEFT = 499
REQUEST_ID = "X-Request-Id"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or an nginx in front collects the events
}
_GOOD_ID = re.compile(r"[ -~]{1,200}")
_TRACE_PARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-")


@dataclass(slots=True)
class Exchange:
    request: web.BaseRequest
    route: Route | None
    request_id: str
    # For the response, whatever it turns out to be.
    headers: dict[str, str]
    # Whether the gateway is stopping, so that the client's next request should find another.
    last_on_connection: bool = False
    # The names of the caller's key and end user, if it has them.
    key: str = ""
    user: str = ""
    # The full name of the model, once the request is being forwarded.
    model: str = ""
    replica: str | None = None
    # The outcome as counted. It differs from the status line if the answer broke off.
    status: int = CLIENT_LEFT
    error: str | None = None
    began: float = field(default_factory=time.monotonic)
    first_byte: float | None = None
    meter: Meter = field(default_factory=Meter)
    charge: Charge | None = None
    # Once this is set, the status line is gone and only events can follow.
    events: web.StreamResponse | None = None

    async def begin(self, response: web.StreamResponse) -> None:
        """Sends the status line and headers of an answer that will follow in pieces."""
        if self.last_on_connection:
            response.force_close()
        response.headers.update(self.headers)
        await response.prepare(self.request)

    async def begin_events(self, status: int = 200) -> web.StreamResponse:
        if self.events is None:
            self.events = web.StreamResponse(status=status, headers=_STREAM_HEADERS)
            await self.begin(self.events)
        return self.events

    async def keep_alive(self) -> None:
        """A comment, which clients skip and proxies count as traffic."""
        await (await self.begin_events()).write(b": waiting for the model\n\n")

    def writer(self) -> Callable[[bytes], bool]:
        """Sends a piece of a begun answer without a coroutine. After False, await `until_read`."""
        protocol, transport = self.request.protocol, self.request.transport
        frame = self.is_chunked

        def write(piece: bytes) -> bool:
            if transport is None or transport.is_closing():
                raise ConnectionResetError
            if piece:
                transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if frame else piece)
            return not protocol.writing_paused

        return write

    async def until_read(self) -> None:
        await self.request.writer.drain()

    @property
    def is_chunked(self) -> bool:
        """Whether an answer in pieces is."""
        return self.request.version >= HttpVersion11

    @property
    def dialect(self) -> Dialect:
        return self.route.dialect if self.route else dialect_of_unlisted(self.request.path)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def trace_id(self) -> str | None:
        match = _TRACE_PARENT.match(self.request.headers.get("traceparent", ""))
        return match[1] if match else None


def request_id_of(request: web.BaseRequest) -> str:
    given = request.headers.get(REQUEST_ID)
    return given if given and _GOOD_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"
