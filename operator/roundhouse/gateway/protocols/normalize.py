"""Rewrites an engine's responses where they differ from OpenAI's, so that all engines look alike.

An engine's `Traits` say what is needed. The responses of engines that need nothing bypass this module.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from roundhouse.engines.traits import CHAT, COMPLETIONS, TRANSCRIPTIONS, Traits
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.body.types import Body
from roundhouse.gateway.discovery.table import Backend, EndpointView
from roundhouse.gateway.protocols.dialects import DONE, OPENAI, TRITON
from roundhouse.gateway.protocols.lenient_json import DECODE_ERRORS
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.stop_sequences import StopTrimmer, stop_sequences
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.routes import Route

_DATA_LINE = re.compile(rb"^(data: ?)(\{.*\})", re.MULTILINE)
# A quote within a JSON string is escaped, so generated text cannot match.
_FINISH_REASON = re.compile(rb'("finish_reason"\s*:\s*")(\w+)"')
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
# The objects in which the events of /v1/responses and /v1/messages name the model.
_OBJECTS_WITH_MODEL = ("response", "message")


@dataclass(frozen=True, slots=True)
class Normalizer:
    """The changes that normalize one response."""

    # The name to put in the response's `model`, or None to leave the engine's.
    model_name: str | None
    # OpenAI's finish reason for each of the engine's own.
    finish_reasons: Mapping[str, str]
    # Whether the engine streams lines of JSON, which must become server-sent events.
    json_lines: bool
    # Whether the gateway must end the stream with `[DONE]`, because the engine does not.
    adds_done: bool
    stop_trimmer: StopTrimmer | None = None

    @property
    def rewrites_json(self) -> bool:
        """Whether the response's JSON changes, and not only the framing of a stream."""
        return bool(self.model_name or self.finish_reasons or self.stop_trimmer)

    @property
    def max_inline_bytes(self) -> int:
        """The longest whole response that the event loop may rewrite. A longer one needs a worker process."""
        # Stop sequences are searched for in Python, character by character.
        return 16 * 1024 if self.stop_trimmer else 256 * 1024

    def rewrite(self, data: bytes) -> bytes:
        """Return a whole response, or one event's data, normalized. Only a JSON object is changed."""
        if self.stop_trimmer:
            data = self.stop_trimmer.trim(data)
        if self.finish_reasons:
            data = _FINISH_REASON.sub(self._replace_finish_reason, data)
        return _replace_model(data, self.model_name) if self.model_name else data

    def _replace_finish_reason(self, match: re.Match[bytes]) -> bytes:
        """Return a matched `finish_reason` field with OpenAI's value in place of the engine's."""
        reason = match[2].decode()
        return b'%b%b"' % (match[1], self.finish_reasons.get(reason, reason).encode())


def normalizer_for(
    route: Route, body: Body, endpoint: EndpointView, backend: Backend, traits: Traits
) -> Normalizer | None:
    """Return the changes that make the backend's response look like OpenAI's, or None if none are needed.

    `body` is the request's body, and `traits` describes the HTTP API of the backend's engine.
    """
    if route.dialect is TRITON:
        return None
    model_name = None
    if traits.fixed_model_name or (endpoint.adapter and _omits_adapter_name(backend, endpoint.adapter)):
        model_name = endpoint.adapter or endpoint.name
    json_lines = traits.streams_json_lines and isinstance(body, JsonBody) and b"true" in body.values("stream")
    adds_done = route.dialect is OPENAI and (json_lines or not traits.sends_done)
    stops: tuple[str, ...] = ()
    if traits.keeps_stop_sequence and route.path in (CHAT, COMPLETIONS) and isinstance(body, JsonBody):
        stops = stop_sequences(body)
    if not (model_name or traits.finish_reason_map or json_lines or adds_done or stops):
        return None
    return Normalizer(
        model_name=model_name,
        finish_reasons=traits.finish_reason_map,
        json_lines=json_lines,
        adds_done=adds_done,
        stop_trimmer=StopTrimmer(stops) if stops else None,
    )


def _omits_adapter_name(backend: Backend, adapter: str) -> bool:
    """Return whether the backend's responses for an adapter name the base model instead of the adapter.

    They do, unless the request selects the adapter by giving the adapter's name as `model`.
    """
    return backend.adapter_fields[adapter].get("model") != msgspec.json.encode(adapter)


def _replace_model(data: bytes, name: str, nested_in: tuple[str, ...] = _OBJECTS_WITH_MODEL) -> bytes:
    """Return the JSON object `data` with the value of `model` replaced by `name`.

    `model` is also replaced inside the top-level fields that `nested_in` lists. It is never added, and other
    values keep their bytes. If `data` is not a JSON object, it is returned unchanged.
    """
    try:
        fields = _RAW_FIELDS.decode(data)
    except DECODE_ERRORS:
        return data
    changes = {
        field: _replace_model(bytes(fields[field]), name, nested_in=())
        for field in nested_in
        if field in fields
    }
    if "model" in fields:
        changes["model"] = msgspec.json.encode(name)
    if not changes:
        return data
    return msgspec.json.encode(fields | {field: msgspec.Raw(value) for field, value in changes.items()})


class _Choice(msgspec.Struct):
    index: int = 0
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []


_CHUNK = msgspec.json.Decoder(_Chunk)


class NormalizedStream(EventStream):
    """An event stream that normalizes each event. With `json_lines`, it is fed lines of JSON, not events."""

    __slots__ = ("_finished_by_choice", "_has_finish_reasons", "_is_mid_line", "_json_lines", "_normalizer")

    def __init__(
        self, route: Route, normalizer: Normalizer, *, json_lines: bool, meter: TokenMeter | None = None
    ) -> None:
        super().__init__(route.dialect, meter)
        self._normalizer = normalizer
        self._json_lines = json_lines
        # Whether the last chunk ended inside a line of JSON.
        self._is_mid_line = False
        self._has_finish_reasons = route.path != TRANSCRIPTIONS
        # For the index of each choice that has begun, whether the choice has had its finish reason.
        self._finished_by_choice: dict[int, bool] = {}

    def feed(self, chunk: bytes) -> bytes:
        """Take the engine's next bytes, and return the normalized events that can be sent on."""
        if self._json_lines:
            chunk = self._lines_to_events(chunk)
        return _DATA_LINE.sub(self._normalize_line, super().feed(chunk))

    def _implicit_ending(self) -> bytes | None:
        """Return the `[DONE]` event to add to a stream that has ended without one, or None if it broke off.

        The stream counts as complete if its engine never sends `[DONE]` and every choice has finished.
        """
        if not self._normalizer.adds_done:
            return None
        all_finished = self._finished_by_choice and all(self._finished_by_choice.values())
        return DONE if all_finished or not self._has_finish_reasons else None

    def _lines_to_events(self, chunk: bytes) -> bytes:
        """Frame each non-blank line as a server-sent event. A line may be spread over several chunks."""
        pieces = []
        for number, text in enumerate(chunk.replace(b"\r", b"").split(b"\n")):
            follows_newline = number > 0
            if follows_newline and self._is_mid_line:
                pieces.append(b"\n\n")
                self._is_mid_line = False
            if self._is_mid_line:
                pieces.append(text)
            elif text.strip():
                pieces.append(b"data: " + text.lstrip())
                self._is_mid_line = True
        return b"".join(pieces)

    def _normalize_line(self, line: re.Match[bytes]) -> bytes:
        """Return a matched `data:` line with its JSON normalized."""
        prefix, data = line.groups()
        if self._normalizer.adds_done:
            self._track_choices(data)
        return prefix + self._normalizer.rewrite(data)

    def _track_choices(self, data: bytes) -> None:
        """Record which choices an event begins or finishes."""
        try:
            choices = _CHUNK.decode(data).choices
        except DECODE_ERRORS:
            return
        for choice in choices:
            if not self._finished_by_choice.get(choice.index):
                self._finished_by_choice[choice.index] = bool(choice.finish_reason)
