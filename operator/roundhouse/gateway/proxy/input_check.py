"""Enforces TGI's `MAX_INPUT_TOKENS`: has a backend count a request's prompts before it gets the request."""

import asyncio
import logging
from dataclasses import dataclass
from functools import lru_cache

from roundhouse.engines.token_counters import ChatCounter, TemplateCounter, TextCounter, TokenCounter
from roundhouse.gateway.balancing.attempt import Attempt
from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.balancing.retry import AttemptFailure
from roundhouse.gateway.body.json_body import JsonBody, Pieces
from roundhouse.gateway.context import ProxiedRequest
from roundhouse.gateway.protocols import input_limit
from roundhouse.gateway.protocols.prompts import split_prompts
from roundhouse.gateway.proxy import upstream
from roundhouse.gateway.proxy.connection_pool import ConnectionPool
from roundhouse.gateway.proxy.http_client import BrokenResponseError
from roundhouse.gateway.proxy.upstream import UpstreamResponse
from roundhouse.gateway.proxy.upstream_request import UpstreamRequest

log = logging.getLogger(__name__)


async def check_input_tokens(
    pool: ConnectionPool, request: ProxiedRequest, attempt: Attempt
) -> UpstreamResponse | AttemptFailure | None:
    """Raise a 422 if a prompt has more tokens than the backend's limit. Return None if it may be sent.

    If counting fails, this returns the failure or the engine's error response, which the caller treats as
    the result of sending the request itself. So a request that cannot be counted is not served. The one
    exception is an engine that is too old to have the counting route.
    """
    backend = attempt.backend
    body, limit = request.upload.body, backend.limits.max_input_tokens
    if not limit or not isinstance(body, JsonBody):
        return None
    check = _InputCheck(pool, attempt, request.context.request_id, body, limit)
    fields = input_limit.fields_to_count(request.route, body, traits_of(backend.engine), limit)
    try:
        for field, value, counter in fields:
            await check.check_field(field, value, counter)
    except _CountFailedError as error:
        return error.result
    except BrokenResponseError:
        return AttemptFailure.NO_RESPONSE
    except _NoCountingRouteError as error:
        _warn_once(request.context.endpoint_name, request.route.path, error.path)
    return None


class _CountFailedError(Exception):
    """The backend did not respond to a count, or responded with an error."""

    def __init__(self, result: UpstreamResponse | AttemptFailure) -> None:
        self.result = result


class _NoCountingRouteError(Exception):
    """The engine responded with 404 to a count."""

    def __init__(self, path: str) -> None:
        self.path = path


@dataclass(slots=True)
class _InputCheck:
    """Counts the prompts of one request on one backend."""

    pool: ConnectionPool
    attempt: Attempt
    request_id: str
    body: JsonBody
    limit: int

    async def check_field(self, field: str, value: memoryview, counter: TokenCounter) -> None:
        """Raise a 422 if a prompt in `value`, the JSON of the request's `field`, exceeds the limit."""
        match counter:
            case TextCounter():
                for prompt in split_prompts(field, value):
                    if isinstance(prompt, memoryview):
                        await self._check_text(prompt, counter)
                    elif prompt is not None:
                        self._check_count(prompt)
                    await asyncio.sleep(0)
            case ChatCounter():
                pieces = input_limit.chat_request(
                    self.body, self.attempt.backend.served_model, counter.fixed_fields
                )
                self._check_count(await self._count(counter, pieces))
            case TemplateCounter():
                await self._check_text(await self._render(counter), counter.text_counter)

    async def _check_text(self, text: memoryview, counter: TextCounter) -> None:
        if not input_limit.certainly_fits(text, self.limit):
            pieces = input_limit.text_request(counter, text, self.body, self.attempt.backend.served_model)
            self._check_count(await self._count(counter, pieces))

    def _check_count(self, count: int) -> None:
        if count > self.limit:
            raise input_limit.too_long_error(self.limit, count)

    async def _count(self, counter: TextCounter | ChatCounter, pieces: Pieces) -> int:
        """Send a body to the counter's route, and return the number of tokens in the response."""
        response = await self._send(counter.path, pieces)
        try:
            reader = input_limit.CountReader(counter.result_field)
            count = reader.feed(response.first_chunk)
            while count is None:
                count = reader.feed(await response.connection.read())
            return count
        finally:
            self._release(response)

    async def _render(self, counter: TemplateCounter) -> memoryview:
        """Return the request's prompt with the chat template applied, as a JSON string."""
        pieces = input_limit.chat_request(self.body, self.attempt.backend.served_model, counter.fixed_fields)
        response = await self._send(counter.path, pieces)
        try:
            rendered = bytearray(response.first_chunk)
            while chunk := await response.connection.read():
                rendered += chunk
                if len(rendered) > input_limit.max_text_bytes(self.limit):
                    raise input_limit.too_long_error(self.limit, f"more than {self.limit}")
        finally:
            self._release(response)
        return input_limit.rendered_text(rendered, counter.result_field)

    async def _send(self, path: str, pieces: Pieces) -> UpstreamResponse:
        """POST a body to the backend, and return the response if it is a success."""
        request = UpstreamRequest("POST", self.attempt.backend.url + path, {}, pieces)
        response = await upstream.send(self.pool, request, self.request_id, self.attempt)
        if isinstance(response, AttemptFailure):
            raise _CountFailedError(response)
        if response.status == 404:
            self._release(response)
            raise _NoCountingRouteError(path)
        if not 200 <= response.status < 300:
            raise _CountFailedError(response)
        return response

    def _release(self, response: UpstreamResponse) -> None:
        """Return a count's connection to the pool, where cutting this attempt can no longer close it."""
        self.pool.release(response.connection)
        self.attempt.connection = None


@lru_cache(maxsize=4096)
def _warn_once(endpoint_name: str, route_path: str, counting_path: str) -> None:
    log.warning(
        "MAX_INPUT_TOKENS is not enforced on %s of %s: its engine answered 404 to %s. Use a newer image.",
        route_path,
        endpoint_name,
        counting_path,
    )
