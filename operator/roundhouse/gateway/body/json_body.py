"""Reads and replaces top-level fields of a JSON request, leaving every other byte as the client sent it."""

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from roundhouse.gateway.errors import GatewayError

Pieces = list[bytes | memoryview]
"""A body to send, as consecutive slices that share memory with the body that was received."""

MAX_FIELDS = 1000
MAX_MODEL_NAME_BYTES = 4096
# Matches from the end of one value (or the start of the body) to the start of the next value.
_UP_TO_VALUE = re.compile(rb'[^"]*+"(?:[^"\\]++|\\.)*+"\s*:\s*')


@dataclass(frozen=True, slots=True)
class JsonBody:
    """A JSON object whose syntax is checked and whose top-level fields are located, but not decoded."""

    data: bytes
    # The value of `model`, if that is a string which could be a name.
    model: str | None
    # The start and end offsets of the value of `model`, or None if the field is absent.
    model_span: tuple[int, int] | None
    # Each top-level field's name, and the start and end offsets of its value. A name may repeat.
    spans: list[tuple[str, int, int]]

    def with_model(self, name: str) -> Pieces:
        """Return the body with `model` set to `name`. The field is added if it is absent."""
        view = memoryview(self.data)
        value = msgspec.json.encode(name)
        if self.model_span:
            start, end = self.model_span
            return [view[:start], value, view[end:]]
        after_brace = self.data.index(b"{") + 1
        return [view[:after_brace], b'"model":' + value + (b"," if self.spans else b""), view[after_brace:]]

    def with_fields(self, fields: Mapping[str, bytes]) -> Pieces:
        """Return the body with top-level fields set to these JSON values.

        A field that the client repeated is replaced each time. Absent fields are added at the front.
        """
        view = memoryview(self.data)
        absent = dict(fields)
        after_brace = position = self.data.index(b"{") + 1
        spliced: Pieces = []
        for name, start, end in self.spans:
            if name in fields:
                spliced += [view[position:start], fields[name]]
                position = end
                absent.pop(name, None)
        added = b",".join(msgspec.json.encode(name) + b":" + value for name, value in absent.items())
        if added and self.spans:
            added += b","
        return [view[:after_brace], added, *spliced, view[position:]]

    def values(self, *names: str) -> set[bytes]:
        """Return the undecoded JSON of every top-level field with one of these names, repeats included."""
        return {self.data[start:end] for name, start, end in self.spans if name in names}

    def view(self, field: str) -> memoryview | None:
        """Return the undecoded JSON of the first top-level field of this name, without copying it."""
        for name, start, end in self.spans:
            if name == field:
                return memoryview(self.data)[start:end]
        return None


def parse_body(data: bytes) -> JsonBody:
    """Locate the top-level fields of a JSON request, and read its `model`. Raise a 400 if it is invalid."""
    data = data.removeprefix(codecs.BOM_UTF8)
    spans = list(_field_spans(data))
    model = None
    model_span = None
    for name, start, end in spans:
        if len(name) != len("model") or name.lower() != "model":  # the length spares lowering a huge name
            continue
        # Parsers disagree on which duplicate wins, and Go's parser ignores letter case. An engine must not
        # be able to read a different model name from the name that the API key was checked against.
        if model_span or name != "model":
            raise invalid_body("The body may give `model` only once, in lower case.", param="model")
        model = _decode_model_name(memoryview(data)[start:end])
        model_span = (start, end)
    return JsonBody(data, model, model_span, spans)


def _field_spans(data: bytes) -> Iterator[tuple[str, int, int]]:
    """Yield each top-level field's name, and the start and end offsets of its value."""
    position = 0
    # msgspec gives each value's length but not its offset, so the text between values is skipped by pattern.
    for field, value in _top_level_fields(data).items():
        before_value = _UP_TO_VALUE.match(data, position)
        assert before_value, "the decoder accepted this body"
        position = before_value.end() + len(value)
        yield field.name, before_value.end(), position


class _Field:
    """A top-level field's name. It is compared by identity, so that a dict keeps repeated names apart."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


def _top_level_fields(data: bytes) -> dict[_Field, msgspec.Raw]:
    """Check a JSON object's syntax, and return its fields in order with their values undecoded.

    Decoded values could take many times the body's size in memory.
    """
    count = 0

    def make_field(_: type, name: str) -> _Field:
        """Wrap a top-level field's name as a dict key, for msgspec. Raise a 400 if there are too many."""
        nonlocal count
        count += 1
        if count > MAX_FIELDS:
            raise invalid_body(f"The body has more than {MAX_FIELDS} top-level fields.")
        return _Field(name)

    try:
        return msgspec.json.decode(data, type=dict[_Field, msgspec.Raw], dec_hook=make_field)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid_body(f"The body must be a JSON object: {error}.") from None
    except RecursionError:
        raise invalid_body("The body is nested too deeply.") from None


def _decode_model_name(value: memoryview) -> str | None:
    """Return a JSON value as a string, or None if it is not a valid string or is too long for a name."""
    if len(value) > MAX_MODEL_NAME_BYTES:
        return None
    try:
        return msgspec.json.decode(value, type=str)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def invalid_body(message: str, param: str | None = None) -> GatewayError:
    """Return the 400 for a malformed request body. `param` names the field at fault, if there is one."""
    return GatewayError(400, "invalid_body", message, param=param)
