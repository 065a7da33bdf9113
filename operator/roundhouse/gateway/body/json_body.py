"""Find `model` in a JSON request and set fields, leaving every other byte as the client sent it."""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec
import orjson

from roundhouse.gateway.errors import GatewayError

Pieces = list[bytes | memoryview]
"""A body to send, sharing memory with the one that was received."""

MAX_FIELDS = 1000
LONGEST_MODEL_VALUE = 4096
# From the end of one value (or the start of the body) to the start of the next value.
_UP_TO_VALUE = re.compile(rb'[^"]*+"(?:[^"\\]++|\\.)*+"\s*:\s*')


@dataclass(frozen=True, slots=True)
class JsonBody:
    data: bytes
    # What `model` says, if it is a string.
    model: str | None
    # Where the value of `model` stands; None if the field is absent.
    span: tuple[int, int] | None
    # Each top-level field's name, and where its value starts and ends.
    spans: list[tuple[str, int, int]]

    def with_model(self, name: str) -> Pieces:
        view, value = memoryview(self.data), orjson.dumps(name)
        if self.span:
            start, end = self.span
            return [view[:start], value, view[end:]]
        inside = self.data.index(b"{") + 1
        return [view[:inside], b'"model":' + value + (b"," if self.spans else b""), view[inside:]]

    def with_fields(self, fields: Mapping[str, bytes]) -> Pieces:
        """Sets top-level fields to these JSON values, wherever and however often the client gave them."""
        view, missing = memoryview(self.data), dict(fields)
        inside = position = self.data.index(b"{") + 1
        rest: Pieces = []
        for name, start, end in self.spans:
            if name in fields:
                rest += [view[position:start], fields[name]]
                position = end
                missing.pop(name, None)
        added = b",".join(orjson.dumps(name) + b":" + value for name, value in missing.items())
        return [view[:inside], added + (b"," if added and self.spans else b""), *rest, view[position:]]

    def values(self, *names: str) -> set[bytes]:
        """The JSON of these top-level fields."""
        return {self.data[start:end] for name, start, end in self.spans if name in names}

    def view(self, field: str) -> memoryview | None:
        """The JSON of a top-level field, not copied."""
        for name, start, end in self.spans:
            if name == field:
                return memoryview(self.data)[start:end]
        return None


def parse_body(data: bytes) -> JsonBody:
    data = data.removeprefix(codecs.BOM_UTF8)
    model, span, spans = None, None, list(_spans(data))
    for name, start, end in spans:
        if len(name) != len("model") or name.lower() != "model":
            continue
        # Parsers disagree on which duplicate wins, and Go's ignores letter case: an engine must
        # not be able to read another name than the one that the key was checked against.
        if span or name != "model":
            raise bad_body("The body may give `model` only once, in lower case.", param="model")
        model, span = _as_name(memoryview(data)[start:end]), (start, end)
    return JsonBody(data, model, span, spans)


def _spans(data: bytes) -> Iterator[tuple[str, int, int]]:
    position = 0
    for field, value in _top_level_fields(data).items():
        before = _UP_TO_VALUE.match(data, position)
        assert before, "the decoder accepted this body"
        position = before.end() + len(value)
        yield field.name, before.end(), position


class _Field:
    """A top-level name. Compared by identity, so that duplicates stay apart."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


def _top_level_fields(data: bytes) -> dict[_Field, msgspec.Raw]:
    """Check the syntax without building the values, which can take many times the body's size."""
    count = 0

    def field(_: type, name: str) -> _Field:
        nonlocal count
        count += 1
        if count > MAX_FIELDS:
            raise bad_body(f"The body has more than {MAX_FIELDS} top-level fields.")
        return _Field(name)

    try:
        return msgspec.json.decode(data, type=dict[_Field, msgspec.Raw], dec_hook=field)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise bad_body(f"The body must be a JSON object: {error}.") from None
    except RecursionError:
        raise bad_body("The body is nested too deeply.") from None


def _as_name(value: memoryview) -> str | None:
    if len(value) > LONGEST_MODEL_VALUE:
        return None
    try:
        return msgspec.json.decode(value, type=str)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def bad_body(message: str, param: str | None = None) -> GatewayError:
    return GatewayError(400, "invalid_body", message, param=param)
