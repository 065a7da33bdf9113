"""Streams one chat completion from any OpenAI-compatible server, and times it."""

import time
from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from typing import Annotated

import httpx
import msgspec
from pydantic import BaseModel, Field, ValidationError

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.client.completion import TimedCompletion
from roundhouse.cli.client.errors import UnreachableError
from roundhouse.cli.client.gateway import TIMEOUT
from roundhouse.cli.client.responses import error_from_response, error_message_in, excerpt

# An engine on a CPU sends nothing for minutes while it reads a long prompt. A request that the gateway holds
# can wait longer, because the gateway sends comments meanwhile.
MAX_SILENCE_SECONDS = 600

TextCallback = Callable[[str], object]
_TokenCount = Annotated[int, Field(ge=0, lt=2**64)]  # the bound keeps rates from overflowing a float


class _Delta(BaseModel):
    """The new text in one chunk. Servers send reasoning as `reasoning` or as `reasoning_content`."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: _TokenCount | None = None


class _Usage(BaseModel):
    prompt_tokens: _TokenCount | None = None
    completion_tokens: _TokenCount | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(BaseModel):
    """One event of an OpenAI chat stream, with only the fields that are read here."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None


async def stream_chat(
    http: httpx.AsyncClient,
    body: Object,
    *,
    on_text: TextCallback | None = None,
    on_reasoning: TextCallback | None = None,
    path: str = "/v1/chat/completions",
) -> TimedCompletion:
    """Send `body` as a streamed chat request, and pass each piece of the reply to the callbacks.

    `http` has the base URL and the API key. Every failure is raised as a RoundhouseError.
    """
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    timeout = httpx.Timeout(TIMEOUT.connect, read=MAX_SILENCE_SECONDS)
    request = http.build_request("POST", path, json=body, timeout=timeout)
    recorder = _Recorder(on_text, on_reasoning)
    try:
        response = await http.send(request, stream=True)
    except httpx.RequestError as error:
        raise UnreachableError(error) from None
    try:
        content_type = response.headers.get("Content-Type", "").lower()
        if not response.is_success or "event-stream" not in content_type:
            await response.aread()
            raise error_from_response(response, expected="a stream of chat events", server="the server")
        # Reading on after [DONE], to the end of the body, lets the connection be used again.
        async for data in _event_data(response):
            recorder.add_event(data)
        return recorder.completion(served_by=response.headers.get("X-Roundhouse-Endpoint"))
    except httpx.RequestError as error:
        raise RoundhouseError(f"the answer was cut off: {str(error) or type(error).__name__}") from None
    finally:
        await response.aclose()


class _Recorder:
    """Collects a stream's text, usage and arrival times. Its clock starts when it is made."""

    def __init__(self, on_text: TextCallback | None, on_reasoning: TextCallback | None) -> None:
        """Start the clock. The callbacks, if given, get each piece of the reply's text or reasoning."""
        self._on_text = on_text
        self._on_reasoning = on_reasoning
        self._arrivals: list[float] = []
        self._pieces: list[str] = []
        self._usage = _Usage()
        self._finish_reason: str | None = None
        self._ended_at: float | None = None
        self._started = time.perf_counter()

    def add_event(self, data: bytes) -> None:
        """Record a server-sent event that has just arrived. Only a chunk's first choice is read."""
        now = time.perf_counter() - self._started
        if data == b"[DONE]":
            self._ended_at = self._ended_at or now
            return
        chunk = _parse_chunk(data)
        self._usage = chunk.usage or self._usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.delta:
            self._add_delta(choice.delta, now)
        if choice.finish_reason:
            self._finish_reason = choice.finish_reason
            self._ended_at = now

    def _add_delta(self, delta: _Delta, now: float) -> None:
        """Record when a piece of text or reasoning arrived, and pass the piece to its callback."""
        reasoning = delta.reasoning or delta.reasoning_content
        if reasoning or delta.content:
            self._arrivals.append(now)
        if reasoning and self._on_reasoning:
            self._on_reasoning(reasoning)
        if delta.content:
            self._pieces.append(delta.content)
            if self._on_text:
                self._on_text(delta.content)

    def completion(self, served_by: str | None) -> TimedCompletion:
        """Return the reply and its timings. Raises if the server never marked the reply's end.

        Call this after the response's body has ended. `served_by` is the endpoint that the gateway named in
        its response headers, if any.
        """
        if self._ended_at is None:
            raise RoundhouseError(
                "the answer was cut off: its stream ended without a finish reason or [DONE]"
            )
        prompt_details = self._usage.prompt_tokens_details or _PromptDetails()
        return TimedCompletion(
            first_token=self._arrivals[0] if self._arrivals else self._ended_at,
            gaps=[later - earlier for earlier, later in pairwise(self._arrivals)],
            total=max([self._ended_at, *self._arrivals]),
            prompt_tokens=self._usage.prompt_tokens,
            completion_tokens=self._usage.completion_tokens,
            text="".join(self._pieces),
            finish_reason=self._finish_reason,
            cached_tokens=prompt_details.cached_tokens,
            served_by=served_by,
        )


async def _event_data(response: httpx.Response) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event in the response.

    httpx's `aiter_lines` is not used, because it also ends a line at U+2028, which a model may write.
    """
    partial_line = b""
    data: list[bytes] = []
    async for received in response.aiter_bytes():
        *lines, partial_line = (partial_line + received).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.strip())
            elif field == b"error":  # how older llama.cpp reports an error
                data.append(b'{"error":%s}' % value)
            elif not line.strip():
                if any(data):
                    yield b"\n".join(data)
                data = []
    if any(data):
        yield b"\n".join(data)


def _parse_chunk(data: bytes) -> _Chunk:
    """Parse an event's data as a chat chunk. Raises if the data is an error, or is not a chunk."""
    try:
        event = msgspec.json.decode(data)
        if message := error_message_in(event):
            raise RoundhouseError(message)
        return _Chunk.model_validate(event)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ValidationError):
        content = excerpt(data.decode(errors="replace"))
        raise RoundhouseError(f"the stream has an event that is not a chat's: {content}") from None
