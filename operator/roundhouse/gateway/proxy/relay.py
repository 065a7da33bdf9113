"""Pass an engine's answer on as it arrives. A client that falls behind holds the engine back."""

from contextlib import suppress

from aiohttp import web

from roundhouse.gateway.context import Exchange
from roundhouse.gateway.errors import GatewayError, engine_error
from roundhouse.gateway.protocols.normalize import EvenedStream, Evening
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.usage_option import UsageHider
from roundhouse.gateway.proxy.fast_path import shortcut
from roundhouse.gateway.proxy.http_client import BrokenAnswerError
from roundhouse.gateway.proxy.upstream import Answer
from roundhouse.gateway.routes import Route

_MAX_ERROR_BYTES = 64 * 1024
MAX_REWRITTEN_BYTES = 16 * 2**20


Relayed = tuple[web.StreamResponse, bool]
"""The response, written in full, and whether the engine's answer was whole."""


async def relay(
    exchange: Exchange, route: Route, evening: Evening | None, hides_usage: bool, answer: Answer
) -> Relayed:
    await raise_for_status(answer)
    events, hider = has_events(answer), UsageHider() if hides_usage else None
    if evening and (events or evening.json_lines):
        stream = EvenedStream(route, evening, json_lines=not events, meter=exchange.meter)
        return await relay_events(exchange, answer, stream, hider)
    if events:
        return await relay_events(exchange, answer, EventStream(route.dialect, exchange.meter), hider)
    if exchange.events is not None:
        raise GatewayError(502, "engine_error", "The engine was asked for a stream, and sent a whole answer.")
    if evening and evening.rewrites:
        body = await _collect(answer, MAX_REWRITTEN_BYTES)
        answer = Answer(answer.connection, evening.rewritten(body) if answer.connection.at_end else body)
    return await _relay_bytes(exchange, answer)


async def raise_for_status(answer: Answer) -> None:
    if not 200 <= answer.status < 300:
        body = await _collect(answer, _MAX_ERROR_BYTES)
        raise engine_error(answer.status, body, answer.header("Retry-After"))


def has_events(answer: Answer) -> bool:
    return answer.header("Content-Type").startswith("text/event-stream")


async def relay_events(
    exchange: Exchange, answer: Answer, stream: EventStream, hider: UsageHider | None = None
) -> Relayed:
    response = await exchange.begin_events(answer.status)
    write, connection = exchange.writer(), answer.connection
    client = exchange.request.transport if exchange.is_chunked else None
    direct = shortcut(client, exchange.dialect, exchange.meter) if client else None

    def pass_on(chunk: bytes) -> bool:
        events = stream.feed(chunk)
        has_room = write(hider.without_usage(events) if hider else events)
        if stream.complete:
            exchange.status = response.status  # clients hang up as soon as they see the end
        connection.shortcut = direct if stream.may_be_bypassed and (not hider or hider.is_idle) else None
        return has_room and not (stream.failure or stream.has_enough)

    with suppress(BrokenAnswerError):
        pass_on(answer.first_chunk)
        while not (stream.failure or stream.has_enough or connection.at_end):
            await exchange.until_read()
            await connection.pour(pass_on)
    ending = stream.finish(cut=not connection.at_end)
    exchange.status = stream.failure.status if stream.failure else response.status
    exchange.error = stream.failure.code if stream.failure else None
    await response.write_eof(hider.last(ending) if hider else ending)
    return response, stream.complete


async def follow(answer: Answer, stream: EventStream) -> None:
    """Feeds `stream` the whole answer, and sends nothing."""

    def take(chunk: bytes) -> bool:
        stream.feed(chunk)
        return not (stream.failure or stream.has_enough)

    with suppress(BrokenAnswerError):
        if take(answer.first_chunk):
            await answer.connection.pour(take)
    stream.finish(cut=not answer.connection.at_end)


async def _relay_bytes(exchange: Exchange, answer: Answer) -> Relayed:
    connection, chunk, meter = answer.connection, answer.first_chunk, exchange.meter
    headers = {"Content-Type": answer.header("Content-Type") or "application/json"}
    for name in ("Content-Encoding", *exchange.dialect.answer_headers):
        if value := answer.header(name):
            headers[name] = value
    meter.read_headers(headers)
    meter.read_body(chunk)
    if connection.at_end:
        exchange.status = answer.status
        return web.Response(status=answer.status, headers=headers, body=chunk), True

    response = web.StreamResponse(status=answer.status, headers=headers)
    await exchange.begin(response)
    while chunk:
        await response.write(chunk)
        try:
            chunk = await connection.read()
        except BrokenAnswerError:
            # The status line is gone, so only an unfinished body can tell the client.
            exchange.status = 502
            if transport := exchange.request.transport:
                transport.close()
            return response, False
        meter.read_body(chunk)
    exchange.status = answer.status
    await response.write_eof()
    return response, True


async def _collect(answer: Answer, limit: int) -> bytes:
    """The body up to its end, a break, or a little past `limit`."""
    body = bytearray(answer.first_chunk)
    with suppress(BrokenAnswerError):
        while len(body) < limit and (chunk := await answer.connection.read()):
            body += chunk
    return bytes(body)
