"""Counts a request's tokens from what its engine reports, and estimates them where it reports nothing."""

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from roundhouse.gateway.protocols.lenient_json import DECODE_ERRORS

BYTES_PER_TOKEN = 4
# Without a cap, an estimate from the body's size would make a picture cost millions of tokens.
MAX_ESTIMATED_TOKENS = 32_768
COUNT_HINTS = (b"_tokens", b"predicted_n")
"""An event that reports token counts contains one of these substrings."""

# A response body up to this size is decoded whole. Of a larger body only the tail is kept.
_MAX_WHOLE_BODY_BYTES = 256 * 1024
_TAIL_BYTES = 2048
_DATA_LINE = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_LAST_USAGE_FIELD = re.compile(rb'.*("usage"\s*:\s*\{(?:[^{}]|\{[^{}]*\})*\})', re.DOTALL)

_Count = Annotated[int, Meta(ge=0, lt=2**31)] | None


class _Counts(Struct):
    """Token counts, under the names that any of the APIs gives them."""

    # OpenAI
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    # Anthropic
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    # TGI
    input_length: _Count = None
    generated_tokens: _Count = None
    # llama.cpp
    prompt_n: _Count = None
    cache_n: _Count = None
    predicted_n: _Count = None


class _WithUsage(Struct):
    usage: _Counts | None = None


class _Response(_WithUsage):
    """The places in a response or event where engines put their own counts.

    No other place is read, because there a response may echo JSON that the client or the model wrote.
    """

    timings: _Counts | None = None
    details: _Counts | None = None
    response: _WithUsage | str | None = None
    message: _WithUsage | str | None = None


# TGI's route / wraps its response in a list.
_RESPONSE = msgspec.json.Decoder(_Response | list[_Response])


class TokenMeter:
    """Collects the token counts of one response.

    It keeps the highest value of each count, because some streams report the counts in several events.
    """

    __slots__ = (
        "_body",
        "_completion_tokens",
        "_has_tail_only",
        "_prompt_tokens",
        "estimated_prompt_tokens",
        "events",
    )

    def __init__(self) -> None:
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._body = b""
        self._has_tail_only = False
        # The number of streamed events, which stands in for a completion count that never comes.
        self.events = 0
        # The prompt's tokens as estimated from its size. It is 0 unless an engine may have worked on them.
        self.estimated_prompt_tokens = 0

    def read_events(self, events: bytes) -> None:
        """Record any token counts in `events`, which must be whole server-sent events."""
        for data in _DATA_LINE.findall(events):
            self._read_json(data)

    def read_body(self, piece: bytes) -> None:
        """Keep the next piece of a response that is not a stream, to be decoded by `tokens`.

        Of a large response only the end is kept, which is where engines put the counts.
        """
        self._body += piece
        if self._has_tail_only or len(self._body) > _MAX_WHOLE_BODY_BYTES:
            self._body = self._body[-_TAIL_BYTES:]
            self._has_tail_only = True

    def read_headers(self, headers: Mapping[str, str]) -> None:
        """Record the counts in TGI's response headers, if the response has them."""
        if "x-prompt-tokens" in headers:
            self._prompt_tokens = _parse_count(headers["x-prompt-tokens"])
            self._completion_tokens = _parse_count(headers.get("x-generated-tokens", ""))

    def tokens(self) -> tuple[int, int, bool]:
        """Return the prompt's tokens, the completion's tokens, and whether either is an estimate."""
        if self._has_tail_only:
            if usage := _LAST_USAGE_FIELD.match(self._body):
                self._read_json(b"{%b}" % usage[1])
        elif self._body:
            self._read_json(self._body)
        prompt = self._prompt_tokens or self.estimated_prompt_tokens
        completion = self._completion_tokens or self.events
        is_estimate = prompt != self._prompt_tokens or completion != self._completion_tokens
        return prompt, completion, is_estimate

    def _read_json(self, data: bytes) -> None:
        """Record the token counts in one response body or one event's data. Invalid JSON is ignored."""
        try:
            decoded = _RESPONSE.decode(data)
        except DECODE_ERRORS:
            return
        for response in decoded[:1] if isinstance(decoded, list) else [decoded]:
            nested = [
                each.usage for each in (response.response, response.message) if isinstance(each, _WithUsage)
            ]
            for counts in (response.usage, response.timings, response.details, *nested):
                if counts:
                    self._record(counts)

    def _record(self, counts: _Counts) -> None:
        """Update the prompt and completion counts from a report in any API's format. They never go down."""
        completion = (
            counts.completion_tokens
            or counts.output_tokens
            or counts.generated_tokens
            or counts.predicted_n
            or 0
        )
        # Anthropic and llama.cpp count the cached part of a prompt apart from the rest.
        uncached = counts.input_tokens or counts.prompt_n or 0
        cached = counts.cache_n or (
            (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
        )
        prompt = (
            counts.prompt_tokens
            or uncached + cached
            or counts.input_length
            or (counts.total_tokens or 0) - completion
        )
        self._prompt_tokens = max(self._prompt_tokens, prompt)
        self._completion_tokens = max(self._completion_tokens, completion)


def estimate_tokens(body_bytes: int) -> int:
    """Estimate a prompt's tokens from the size of the request's body."""
    return min(body_bytes // BYTES_PER_TOKEN, MAX_ESTIMATED_TOKENS)


def _parse_count(header: str) -> int:
    """Return a header's value as a token count, or 0 if it is not a plausible count."""
    return int(header) if re.fullmatch(r"[0-9]{1,9}", header) else 0
