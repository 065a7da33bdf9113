"""Relays for requests in TGI's API that were translated for an engine which does not speak that API."""

from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

from roundhouse.engines.traits import Traits
from roundhouse.gateway.context import RequestContext
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.dialects import TGI
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.tgi.requests import ResponseOptions
from roundhouse.gateway.protocols.tgi.responses import TgiResponseStream
from roundhouse.gateway.proxy.bursts import feed_stream
from roundhouse.gateway.proxy.http_client import BrokenResponseError
from roundhouse.gateway.proxy.relay import Relayed, raise_for_status, relay_events
from roundhouse.gateway.proxy.upstream import UpstreamResponse


class TgiHealthRelay:
    """Responds to TGI's GET /health from the response to the engine's own health check."""

    async def run(self, context: RequestContext, response: UpstreamResponse) -> Relayed:
        """Turn the result of the engine's health check into TGI's: an empty 200, or a 503."""
        if response.status != 200:
            raise GatewayError(503, "healthcheck", f"The engine's health check answered {response.status}.")
        return Relayed(web.Response(), is_complete=True)


@dataclass(slots=True)
class TgiGenerationRelay:
    """Responds to a TGI generation request from the engine's /v1/completions stream."""

    # What the client has asked to get back.
    response_options: ResponseOptions
    traits: Traits

    async def run(self, context: RequestContext, response: UpstreamResponse) -> Relayed:
        """Turn the engine's stream of completion chunks into TGI's events, or into one JSON response."""
        await raise_for_status(response)
        generation = TgiResponseStream(
            self.response_options, self.traits, json_lines=not response.is_event_stream, meter=context.meter
        )
        if self.response_options.stream:
            return await relay_events(context, response, generation)

        await _consume_stream(response, generation)
        headers: dict[str, str] = {}
        if failure := generation.failure:
            status = failure.status
            body = TGI.error_body(failure)
        else:
            status = 200
            body, headers = generation.whole_response()
            headers["x-total-time"] = str(round(context.elapsed_seconds * 1000))
        reply = web.Response(status=status, body=body, headers=headers, content_type="application/json")
        return Relayed(reply, generation.complete)


async def _consume_stream(response: UpstreamResponse, stream: EventStream) -> None:
    """Feed the engine's response to `stream` until it ends, fails or reaches a stop sequence.

    Nothing is sent to the client. The result is left in `stream`.
    """

    def feed(chunk: bytes) -> bool:
        """Pass a chunk to the stream, and return whether more chunks are wanted."""
        stream.feed(chunk)
        return not (stream.failure or stream.stopped_early)

    with suppress(BrokenResponseError):
        await feed_stream(response, stream, feed)
    stream.finish(cut=not response.connection.is_fully_read)
