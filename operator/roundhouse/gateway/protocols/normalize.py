"""Make an engine's answers look like every other's. Engines that need none of this never get here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import orjson

from roundhouse.engines.traits import CHAT, COMPLETIONS, TRANSCRIPTIONS, Traits
from roundhouse.gateway.body.buffer import Body
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.protocols.dialects import DONE, OPENAI, TRITON
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.stop_sequences import StopTrimmer, stop_sequences
from roundhouse.gateway.protocols.usage import Meter
from roundhouse.gateway.routes import Route

_DATA = re.compile(rb"^(data: ?)(\{.*\})", re.MULTILINE)
# A quote within a JSON string is escaped, so a model's own words cannot match.
_FINISH_REASON = re.compile(rb'("finish_reason"\s*:\s*")(\w+)"')
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


@dataclass(frozen=True, slots=True)
class Evening:
    """What has to change in one answer."""

    model_name: str | None
    finish_reasons: Mapping[str, str]
    json_lines: bool
    adds_done: bool
    stops: StopTrimmer | None = None

    @property
    def rewrites(self) -> bool:
        return bool(self.model_name or self.finish_reasons or self.stops)

    def rewritten(self, answer: bytes) -> bytes:
        """A whole answer, or one event's data. What is not a JSON object stays as it is."""
        if self.stops:
            answer = self.stops.trimmed(answer)
        if self.finish_reasons:
            answer = _FINISH_REASON.sub(self._usual_reason, answer)
        return _renamed(answer, self.model_name) if self.model_name else answer

    def _usual_reason(self, match: re.Match[bytes]) -> bytes:
        reason = match[2].decode()
        return b'%b%b"' % (match[1], self.finish_reasons.get(reason, reason).encode())


def evening_for(route: Route, body: Body, model: Model, backend: Backend, traits: Traits) -> Evening | None:
    if route.dialect is TRITON:
        return None
    # Unless `model` is what selects an adapter, the engine answers in its base model's name.
    hides_adapter = model.adapter and backend.selectors[model.adapter].get("model") != orjson.dumps(
        model.adapter
    )
    name = (model.adapter or model.name) if traits.fixed_model_name or hides_adapter else None
    json_lines = traits.streams_json_lines and isinstance(body, JsonBody) and b"true" in body.values("stream")
    adds_done = route.dialect is OPENAI and (json_lines or not traits.sends_done)
    trims = traits.keeps_stop_sequence and route.path in (CHAT, COMPLETIONS)
    stops = stop_sequences(body) if trims and isinstance(body, JsonBody) else ()
    if not (name or traits.own_finish_reasons or json_lines or adds_done or stops):
        return None
    return Evening(
        name, traits.own_finish_reasons, json_lines, adds_done, StopTrimmer(stops) if stops else None
    )


def _renamed(answer: bytes, name: str, holders: tuple[str, ...] = ("response", "message")) -> bytes:
    """`holders` are where the events of /v1/responses and /v1/messages keep the name."""
    try:
        fields = _FIELDS.decode(answer)
    except _UNREADABLE:
        return answer
    changes = {each: _renamed(bytes(fields[each]), name, ()) for each in holders if each in fields}
    if "model" in fields:
        changes["model"] = orjson.dumps(name)
    if not changes:
        return answer
    return msgspec.json.encode(fields | {each: msgspec.Raw(value) for each, value in changes.items()})


class _Choice(msgspec.Struct):
    index: int = 0
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []


class EvenedStream(EventStream):
    __slots__ = ("_evening", "_finished", "_has_finish_reasons", "_in_line", "_json_lines")

    def __init__(
        self, route: Route, evening: Evening, *, json_lines: bool, meter: Meter | None = None
    ) -> None:
        super().__init__(route.dialect, meter)
        self._evening = evening
        self._json_lines = json_lines
        self._in_line = False
        self._has_finish_reasons = route.path != TRANSCRIPTIONS
        # For each choice that has begun, whether it has had its finish reason.
        self._finished: dict[int, bool] = {}

    def feed(self, chunk: bytes) -> bytes:
        return _DATA.sub(self._evened, super().feed(self._as_events(chunk) if self._json_lines else chunk))

    def _unmarked_ending(self) -> bytes | None:
        finished = self._finished and all(self._finished.values())
        return DONE if self._evening.adds_done and (finished or not self._has_finish_reasons) else None

    def _as_events(self, chunk: bytes) -> bytes:
        pieces = []
        for number, text in enumerate(chunk.replace(b"\r", b"").split(b"\n")):
            if number and self._in_line:
                pieces.append(b"\n\n")
                self._in_line = False
            if self._in_line or text.strip():
                pieces.append(text if self._in_line else b"data: " + text.lstrip())
                self._in_line = True
        return b"".join(pieces)

    def _evened(self, line: re.Match[bytes]) -> bytes:
        if self._evening.adds_done:
            self._note_choices(line[2])
        return line[1] + self._evening.rewritten(line[2])

    def _note_choices(self, data: bytes) -> None:
        try:
            choices = msgspec.json.decode(data, type=_Chunk).choices
        except _UNREADABLE:
            return
        for choice in choices:
            self._finished[choice.index] = self._finished.get(choice.index) or bool(choice.finish_reason)
