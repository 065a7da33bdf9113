"""Ask an engine for a stream's token counts, without showing the client more than it asked for."""

import re

import orjson

from roundhouse.gateway.body.json_body import JsonBody

_LONGEST_OPTIONS = 4096
FINISHED = b'"finish_reason":"'


def asking_for_usage(body: JsonBody) -> dict[str, bytes]:
    """The field that makes a stream end with its counts. None where the client asked, or erred."""
    if body.values("stream") != {b"true"}:
        return {}
    given = body.values("stream_options") or {b"null"}
    try:
        (text,) = given
        options = orjson.loads(text) if len(text) <= _LONGEST_OPTIONS else False
    except ValueError:
        return {}
    options = {} if options is None else options
    if not isinstance(options, dict) or options.get("include_usage") not in (None, False):
        return {}
    options.pop("continuous_usage_stats", None)  # without the other it had no effect
    return {"stream_options": orjson.dumps(options | {"include_usage": True})}


class UsageHider:
    """Takes out the event that only the gateway asked for.

    vLLM moves `system_fingerprint` there from the event before, which therefore waits for it.
    """

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held = b""

    @property
    def is_idle(self) -> bool:
        return not self._held

    def without_usage(self, events: bytes) -> bytes:
        if not (self._held or FINISHED in events or b"_tokens" in events):
            return events
        shown = []
        for event in re.split(rb"(?<=\n\n)", events):
            fields = _fields(event) if b'"usage"' in event else {}
            if fields.get("choices") == [] and fields.get("usage"):
                shown.append(_stamped(self._held, fields.get("system_fingerprint")))
                self._held = b""
            elif event:
                shown += [self._held] if FINISHED in event else [self._held, event]
                self._held = event if FINISHED in event else b""
        return b"".join(shown)

    def last(self, events: bytes) -> bytes:
        return self.without_usage(events) + self._held


def _fields(event: bytes) -> dict[str, object]:
    try:
        fields = orjson.loads(event.removeprefix(b"data:"))
    except orjson.JSONDecodeError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _stamped(event: bytes, fingerprint: object) -> bytes:
    fields = _fields(event) if fingerprint else {}
    if not fields or fields.get("system_fingerprint"):
        return event
    return b"data: %b\n\n" % orjson.dumps(fields | {"system_fingerprint": fingerprint})
