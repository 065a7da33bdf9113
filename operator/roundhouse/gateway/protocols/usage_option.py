"""Asks an engine for a stream's token counts, and hides them from a client that did not ask for them."""

import re
from collections.abc import Iterator

import msgspec

from roundhouse.gateway.body.json_body import JsonBody, invalid_body
from roundhouse.gateway.protocols.json_scanner import max_depth
from roundhouse.gateway.protocols.lenient_json import decode_object

FINISH_REASON_HINT = b'"finish_reason":"'
"""An event that finishes a choice contains this substring."""

_MAX_STREAM_OPTIONS_BYTES = 4096
_MAX_STREAM_OPTIONS_DEPTH = 32
_BLANK_LINE = re.compile(rb"\n\r?\n")


def usage_request_fields(body: JsonBody) -> dict[str, bytes]:
    """Return the request field, as JSON, that makes the engine end its stream with token counts.

    The result is empty if the request is not streamed, already asks for the counts, or has invalid
    `stream_options`, which the engine must see unchanged in order to refuse them. Raises a 400 if they
    are nested too deeply.
    """
    if body.values("stream") != {b"true"}:
        return {}
    options = _stream_options(body)
    if options is None or options.get("include_usage") not in (None, False):
        return {}
    # This option has no effect without include_usage, and must not gain one.
    options.pop("continuous_usage_stats", None)
    return {"stream_options": msgspec.json.encode(options | {"include_usage": True})}


def _stream_options(body: JsonBody) -> dict[str, object] | None:
    """Return a request's `stream_options`: {} if absent or null, None if ambiguous, too large or invalid."""
    values = body.values("stream_options") or {b"null"}
    if len(values) > 1:
        return None
    (value,) = values
    if value == b"null":
        return {}
    may_be_deep = len(value) > 2 * _MAX_STREAM_OPTIONS_DEPTH
    if may_be_deep and max_depth(value[:_MAX_STREAM_OPTIONS_BYTES]) > _MAX_STREAM_OPTIONS_DEPTH:
        message = f"`stream_options` may be nested at most {_MAX_STREAM_OPTIONS_DEPTH} deep."
        raise invalid_body(message, param="stream_options")
    return decode_object(value) if len(value) <= _MAX_STREAM_OPTIONS_BYTES else None


class UsageHider:
    """Removes from a stream the usage event that only the gateway asked for.

    When asked for usage, vLLM moves `system_fingerprint` from the finishing event to the usage event. So a
    finishing event is held back until the next event arrives, and is given the fingerprint again.
    """

    __slots__ = ("_held_event",)

    def __init__(self) -> None:
        self._held_event = b""

    @property
    def is_idle(self) -> bool:
        """Whether no event is held back, so that other events may bypass this filter and stay in order."""
        return not self._held_event

    def without_usage(self, events: bytes) -> bytes:
        """Return the whole server-sent events in `events`, without the event that only reports usage.

        An event that finishes a choice is held back, and is returned when the next event arrives.
        """
        if not (self._held_event or FINISH_REASON_HINT in events or b"_tokens" in events):
            return events
        output = []
        for event in _split_events(events):
            fields = _event_fields(event) if b'"usage"' in event else {}
            if fields.get("choices") == [] and fields.get("usage"):
                output.append(_with_fingerprint(self._held_event, fields.get("system_fingerprint")))
                self._held_event = b""
            elif FINISH_REASON_HINT in event:
                output.append(self._held_event)
                self._held_event = event
            elif event:
                output += [self._held_event, event]
                self._held_event = b""
        return b"".join(output)

    def finish(self, events: bytes) -> bytes:
        """Take the stream's last events, and return all that remains to be sent, any held event included."""
        return self.without_usage(events) + self._held_event


def _split_events(events: bytes) -> Iterator[bytes]:
    """Yield each event with the blank line that ends it, and then whatever follows the last blank line."""
    start = 0
    for blank_line in _BLANK_LINE.finditer(events):
        yield events[start : blank_line.end()]
        start = blank_line.end()
    yield events[start:]


def _event_fields(event: bytes) -> dict[str, object]:
    """Return the fields of a `data:` event's JSON object, or {} if the event holds no valid object."""
    return decode_object(event.removeprefix(b"data:")) or {}


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    """Return `event` with this `system_fingerprint` added, unless the event has one or cannot be decoded."""
    fields = _event_fields(event) if fingerprint else {}
    if not fields or fields.get("system_fingerprint"):
        return event
    line_endings = event[len(event.rstrip()) :]
    return b"data: " + msgspec.json.encode(fields | {"system_fingerprint": fingerprint}) + line_endings
