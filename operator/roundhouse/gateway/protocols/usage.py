"""Count a request's tokens from what its engine says."""

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

BYTES_PER_TOKEN = 4
# A guess from the size of a body would make a picture cost millions.
MOST_GUESSED_TOKENS = 32_768
_KEPT_BYTES, _TAIL_BYTES = 256 * 1024, 2048
_DATA = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_LAST_USAGE = re.compile(rb'.*("usage"\s*:\s*\{(?:[^{}]|\{[^{}]*\})*\})', re.DOTALL)
# An event with counts has one of these.
COUNT_HINTS = (b"_tokens", b"predicted_n")

_Count = Annotated[int, Meta(ge=0, lt=2**31)] | None


class _Counts(Struct):
    """By the names of OpenAI, Anthropic, TGI and llama.cpp."""

    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    input_length: _Count = None
    generated_tokens: _Count = None
    prompt_n: _Count = None
    cache_n: _Count = None
    predicted_n: _Count = None


class _Holder(Struct):
    usage: _Counts | None = None


class _Report(_Holder):
    """Only where engines put their own. Elsewhere an answer may echo a client's JSON, or a model's."""

    timings: _Counts | None = None
    details: _Counts | None = None
    response: _Holder | str | None = None
    message: _Holder | str | None = None


_REPORT = msgspec.json.Decoder(_Report | list[_Report])


class Meter:
    """Keeps the highest of each count, as some streams report them in parts."""

    __slots__ = ("_body", "_completion", "_is_cut", "_prompt", "events", "guess")

    def __init__(self) -> None:
        self._prompt = self._completion = self.events = 0
        self._body, self._is_cut = b"", False
        # The prompt's tokens by its size, while an engine may be working on it.
        self.guess = 0

    def read_events(self, events: bytes) -> None:
        for data in _DATA.findall(events):
            self._read(data)

    def read_body(self, piece: bytes) -> None:
        """Of a whole answer. Of a long one only the end is kept, where its counts are."""
        self._body += piece
        if self._is_cut or len(self._body) > _KEPT_BYTES:
            self._body, self._is_cut = self._body[-_TAIL_BYTES:], True

    def read_headers(self, headers: Mapping[str, str]) -> None:
        if "x-prompt-tokens" in headers:
            counts = (headers.get(name, "") for name in ("x-prompt-tokens", "x-generated-tokens"))
            self._prompt, self._completion = (
                int(each) if re.fullmatch(r"[0-9]{1,9}", each) else 0 for each in counts
            )

    def tokens(self) -> tuple[int, int, bool]:
        """Of the prompt, of the completion, and whether either is an estimate."""
        if self._body and not self._is_cut:
            self._read(self._body)
        elif self._body and (usage := _LAST_USAGE.match(self._body)):
            self._read(b"{%b}" % usage[1])
        is_estimate = bool((self.guess and not self._prompt) or (self.events and not self._completion))
        return self._prompt or self.guess, self._completion or self.events, is_estimate

    def _read(self, data: bytes) -> None:
        try:
            read = _REPORT.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        for report in read[:1] if isinstance(read, list) else [read]:
            inner = [each.usage for each in (report.response, report.message) if isinstance(each, _Holder)]
            for counts in (report.usage, report.timings, report.details, *inner):
                if counts:
                    self._note(counts)

    def _note(self, counts: _Counts) -> None:
        completion = (
            counts.completion_tokens
            or counts.output_tokens
            or counts.generated_tokens
            or counts.predicted_n
            or 0
        )
        cached = (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
        prompt = (
            counts.prompt_tokens
            or (counts.input_tokens or counts.prompt_n or 0) + (counts.cache_n or cached)
            or counts.input_length
            or (counts.total_tokens or 0) - completion
        )
        self._prompt, self._completion = max(self._prompt, prompt), max(self._completion, completion)


def guessed_tokens(body_bytes: int) -> int:
    return min(body_bytes // BYTES_PER_TOKEN, MOST_GUESSED_TOKENS)
