"""Read request bodies within a limit for each and one byte budget for all."""

import asyncio
import io
import time
from collections import Counter
from dataclasses import dataclass, field

from aiohttp import HttpVersion11, web

from roundhouse.gateway.body.json_body import JsonBody, parse_body
from roundhouse.gateway.body.multipart import FormBody, parse_form
from roundhouse.gateway.errors import GatewayError, try_later
from roundhouse.gateway.routes import Encoding

# A body that only drips may take so many times as long as one that stalls.
_STALLS = 10


@dataclass(frozen=True, slots=True)
class OpaqueBody:
    data: bytes
    model: None = None


Body = JsonBody | FormBody | OpaqueBody


@dataclass(slots=True)
class BodyBudget:
    max_body_bytes: int
    total_bytes: int
    # A client that stops sending must not keep its share for ever.
    stall_seconds: float = 60
    used_bytes: int = 0
    by_key: Counter[str] = field(default_factory=Counter)


class Upload:
    """One request's body and its share of the budget, from its first byte until `release`."""

    __slots__ = ("_body", "_budget", "_key", "_size")

    def __init__(self, budget: BodyBudget, key: str = "") -> None:
        self._budget = budget
        self._key = key
        self._size = 0
        self._body: Body | None = None

    @property
    def body(self) -> Body:
        assert self._body, "the body is not read yet, or was released"
        return self._body

    @property
    def size(self) -> int:
        return self._size

    async def read(self, request: web.BaseRequest, encoding: Encoding = Encoding.JSON) -> None:
        # A declared length is refused early, but only bytes that arrived are charged:
        # promises cost a client nothing, and a few could otherwise fill the budget.
        self._check_room(request.content_length or 0)
        if request.version >= HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0

        received, deadline = io.BytesIO(), time.monotonic() + self._budget.stall_seconds * _STALLS
        while chunk := await self._next_chunk(request, deadline):
            self._check_room(len(chunk))
            self._size += len(chunk)
            self._budget.used_bytes += len(chunk)
            self._budget.by_key[self._key] += len(chunk)
            received.write(chunk)
            del chunk  # or each waiting upload would hold its last one twice
        if encoding is Encoding.JSON:
            self._body = parse_body(received.getvalue())
        elif encoding is Encoding.FORM:
            self._body = parse_form(received.getvalue(), request.headers.get("Content-Type", ""))
        else:
            self._body = OpaqueBody(received.getvalue())

    def release(self) -> None:
        if self._size:
            self._budget.used_bytes -= self._size
            self._budget.by_key[self._key] -= self._size
        self._size = 0
        self._body = None

    async def _next_chunk(self, request: web.BaseRequest, deadline: float) -> bytes:
        content, stall = request.content, self._budget.stall_seconds
        try:
            if content.is_eof():
                return content.read_nowait()
            async with asyncio.timeout(min(stall, deadline - time.monotonic())):
                return await content.readany()
        except TimeoutError:
            message = f"The body may pause for {stall:g} seconds, and take {stall * _STALLS:g} in all."
            raise GatewayError(408, "body_timeout", message) from None
        except web.RequestPayloadError:
            message = "The body does not match its Content-Encoding or Transfer-Encoding."
            raise GatewayError(400, "invalid_body", message) from None

    def _check_room(self, more: int) -> None:
        budget = self._budget
        if self._size + more > budget.max_body_bytes:
            message = f"The body is larger than this gateway's limit of {budget.max_body_bytes} bytes."
            raise GatewayError(413, "body_too_large", message)
        # The last eighth is for keys that have little, so that one key's flood leaves them room.
        has_much = self._key and budget.by_key[self._key] - self._size > budget.total_bytes // 2
        if budget.used_bytes + more > budget.total_bytes - (budget.total_bytes // 8 if has_much else 0):
            message = (
                f"Waiting requests fill this gateway's budget of {budget.total_bytes} bytes. "
                "Try again shortly."
            )
            raise try_later(429, "body_budget_full", message, seconds=1)
