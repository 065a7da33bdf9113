"""Streams one chat completion from any OpenAI-compatible server, and times it."""

import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import pairwise

import httpx
import orjson
from pydantic import BaseModel, NonNegativeInt, ValidationError

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.client.gateway import TIMEOUT, UnreachableError, complaint_in, excerpt, refusal_of

# A long prompt on a CPU is silent for minutes. A held stream is not: it gets comments.
LONGEST_SILENCE = 600

Listener = Callable[[str], object]


@dataclass(frozen=True)
class Timed:
    """Times are in seconds, counted from just before the request was sent."""

    first_token: float
    """Reasoning counts. For an answer without any text, its end."""
    gaps: list[float]
    """Between events that carried text. Most engines send one token an event."""
    total: float
    prompt_tokens: int | None
    completion_tokens: int | None
    """From the server's usage report, and None without one."""
    text: str
    """Without the reasoning."""
    headers: httpx.Headers
    finish_reason: str | None = None
    cached_tokens: int | None = None
    """The part of the prompt that came from a cache, where the server says."""

    @property
    def tokens_per_second(self) -> float | None:
        """While decoding, so without the first token and the wait for it."""
        if not self.gaps or not self.completion_tokens or self.completion_tokens < 2:
            return None
        return (self.completion_tokens - 1) / (self.total - self.first_token)


class _Delta(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


async def timed_chat(
    http: httpx.AsyncClient,
    body: Object,
    on_text: Listener | None = None,
    *,
    on_reasoning: Listener | None = None,
    path: str = "/v1/chat/completions",
) -> Timed:
    """`http` has the base URL and the key. Any failure is a RoundhouseError."""
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    timeout = httpx.Timeout(TIMEOUT.connect, read=LONGEST_SILENCE)
    request = http.build_request("POST", path, json=body, timeout=timeout)
    started = time.perf_counter()
    try:
        response = await http.send(request, stream=True)
    except httpx.RequestError as error:
        raise UnreachableError(error) from None
    try:
        kind = response.headers.get("Content-Type", "").lower()
        if not response.is_success or "event-stream" not in kind:
            await response.aread()
            raise refusal_of(response, "a stream of chat events")
        return await _read(response, started, on_text, on_reasoning)
    except httpx.RequestError as error:
        raise RoundhouseError(f"the answer was cut off: {str(error) or type(error).__name__}") from None
    finally:
        await response.aclose()


async def _read(
    response: httpx.Response, started: float, on_text: Listener | None, on_reasoning: Listener | None
) -> Timed:
    arrivals: list[float] = []
    pieces: list[str] = []
    usage, finish_reason, ended = _Usage(), None, None
    async for data in _events(response):
        now = time.perf_counter() - started
        if data == b"[DONE]":
            ended = ended or now
            continue  # to the body's end, so that the connection can be used again
        chunk = _chunk_of(data)
        usage = chunk.usage or usage
        for choice in (chunk.choices or [])[:1]:
            delta = choice.delta or _Delta()
            reasoning = delta.reasoning or delta.reasoning_content
            if reasoning or delta.content:
                arrivals.append(now)
            if reasoning and on_reasoning:
                on_reasoning(reasoning)
            if delta.content:
                pieces.append(delta.content)
                if on_text:
                    on_text(delta.content)
            if choice.finish_reason:
                finish_reason, ended = choice.finish_reason, now
    if ended is None:
        raise RoundhouseError("the answer was cut off: its stream ended without a finish reason or [DONE]")
    return Timed(
        first_token=arrivals[0] if arrivals else ended,
        gaps=[later - earlier for earlier, later in pairwise(arrivals)],
        total=max(ended, *arrivals[-1:], 0.0),
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        text="".join(pieces),
        headers=response.headers,
        finish_reason=finish_reason,
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
    )


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    """Each event's data. httpx's own lines also end at U+2028, which a model may write."""
    rest = b""
    data: list[bytes] = []
    async for received in response.aiter_bytes():
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.strip())
            elif field == b"error":  # older llama.cpp
                data.append(b'{"error":%s}' % value)
            elif not line.strip():
                if any(data):
                    yield b"\n".join(data)
                data = []
    if any(data):
        yield b"\n".join(data)


def _chunk_of(data: bytes) -> _Chunk:
    try:
        event = orjson.loads(data)
        if complaint := complaint_in(event):
            raise RoundhouseError(complaint)
        return _Chunk.model_validate(event)
    except (orjson.JSONDecodeError, ValidationError):
        said = excerpt(data.decode(errors="replace"))
        raise RoundhouseError(f"the stream has an event that is not a chat's: {said}") from None
