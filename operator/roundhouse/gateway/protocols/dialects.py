"""What differs between the APIs that clients speak: headers, error bodies, and how a stream ends."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.lenient_json import decode_object

DONE = b"data: [DONE]\n\n"
"""The last event of an OpenAI stream."""


@dataclass(frozen=True, slots=True)
class Marker:
    """A line to look for in a stream of server-sent events."""

    # A substring of every such line. Most chunks lack it, and so skip the slower pattern.
    hint: bytes
    pattern: re.Pattern[bytes]
    # A stricter check, for a pattern that also matches client data which an event only echoes.
    confirm: Callable[[re.Match[bytes]], bool] | None = None

    def find(self, events: bytes) -> re.Match[bytes] | None:
        """Return the first match of `pattern` in `events` that `confirm` accepts, if that is set, or None."""
        if self.hint not in events:
            return None
        return next(filter(self.confirm, self.pattern.finditer(events)), None)


@dataclass(frozen=True, slots=True)
class Dialect:
    """The conventions of one client-facing API, such as OpenAI's or Anthropic's."""

    # Formats an error as a response body.
    error_body: Callable[[GatewayError], bytes]
    # Formats an error as a stream's last event. It also takes the latest events that the client was sent.
    error_event: Callable[[GatewayError, bytes], bytes]
    # Finds the event that ends a successful stream. None if only the end of the HTTP body marks the end.
    stream_end: Marker | None
    # Finds an event that reports a failure. The match's first group is the engine's description.
    stream_failure: Marker
    # The API's own headers, which are passed to the engine and back to the client.
    request_headers: tuple[str, ...] = ()
    response_headers: tuple[str, ...] = ()
    # Whether a successful response may have an empty body.
    allows_empty_response: bool = False
    # Whether events carry sequence numbers, so that an error event depends on the latest events.
    numbers_events: bool = False

    @property
    def hints(self) -> tuple[bytes, bytes]:
        """The substrings that mark a possible end of the stream and a possible failure, in that order.

        An event with neither substring needs no closer look. An API that has no end event gives the failure's
        substring twice.
        """
        return (self.stream_end or self.stream_failure).hint, self.stream_failure.hint


def _format_event(data: bytes, name: bytes = b"") -> bytes:
    """Return a server-sent event with this data, and with an `event:` line if it has a name."""
    return (b"event: " + name + b"\n" if name else b"") + b"data: " + data + b"\n\n"


def _matched_fields(match: re.Match[bytes]) -> dict[str, object]:
    """Return the fields of the JSON object in a match's first group, or {} if it holds no valid object."""
    return decode_object(match[1]) or {}


def _marker_for_types(hint: bytes, *types: str) -> Marker:
    """Return a marker for the events whose data has one of `types` as its top-level `type`.

    `hint` is a substring that every such event contains. The `event:` line cannot be used, because not every
    engine sends that line.
    """
    alternatives = "|".join(map(re.escape, types)).encode()
    pattern = re.compile(rb'^data: ?(.*"(?:%b)".*)' % alternatives, re.MULTILINE)
    return Marker(hint, pattern, lambda match: _matched_fields(match).get("type") in types)


def _is_error_event(match: re.Match[bytes]) -> bool:
    """Return whether a match of `_ERROR_EVENT` reports a failure, and does not just contain "error"."""
    if not match[0].startswith(b"data"):  # the line is `event: error` or `error:`
        return True
    fields = _matched_fields(match)
    return fields.get("type") == "error" or bool(fields.get("error"))


_ERROR_EVENT = Marker(
    b"error",
    re.compile(rb'^(?:event: ?error\r?\ndata: ?|error: ?|data: ?(?=.*"error"))(.*)', re.MULTILINE),
    _is_error_event,
)

_OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def _openai_error_fields(error: GatewayError) -> dict[str, str | None]:
    """Return the object that OpenAI's API puts under `error`. Its `type` follows from the HTTP status."""
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    error_type = _OPENAI_ERROR_TYPES.get(error.status, default_type)
    return {"message": error.message, "type": error_type, "param": error.param, "code": error.code}


def _openai_error_body(error: GatewayError) -> bytes:
    return msgspec.json.encode({"error": _openai_error_fields(error)})


OPENAI = Dialect(
    error_body=_openai_error_body,
    error_event=lambda error, _: _format_event(_openai_error_body(error)),
    stream_end=Marker(b"[DONE]", re.compile(rb"^data: ?\[DONE\]\s*$", re.MULTILINE)),
    # Matches an `error:` line, or data that opens with `"error":` or `"object":"error"`, after any `code`.
    stream_failure=Marker(
        b"error",
        re.compile(
            rb'^(?:error: ?|data: ?(?=\{\s*(?:"code"\s*:\s*\d+\s*,\s*)?'
            rb'"(?:error"\s*:\s*[{"]|object"\s*:\s*"error")))(.*)',
            re.MULTILINE,
        ),
    ),
)


def _responses_error_event(error: GatewayError, latest_events: bytes) -> bytes:
    """Return an error event of /v1/responses, numbered to follow the events that the client has got."""
    numbers = re.findall(rb'"sequence_number"\s*:\s*(\d{1,15})', latest_events)
    next_number = int(numbers[-1]) + 1 if numbers else 0
    fields = _openai_error_fields(error)
    # The API puts the fields at the top level, but its clients raise an exception only if they see `error`.
    data = fields | {"type": "error", "sequence_number": next_number, "error": fields}
    return _format_event(msgspec.json.encode(data), b"error")


OPENAI_RESPONSES = Dialect(
    error_body=_openai_error_body,
    error_event=_responses_error_event,
    # Of this API's events, only those about the whole response have the field `response`.
    stream_end=_marker_for_types(
        b'"response"', "response.completed", "response.incomplete", "response.failed"
    ),
    numbers_events=True,
    stream_failure=_ERROR_EVENT,
)

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def _anthropic_error_body(error: GatewayError) -> bytes:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = _ANTHROPIC_ERROR_TYPES.get(error.status, default_type)
    return msgspec.json.encode(
        {"type": "error", "error": {"type": error_type, "message": error.message, "code": error.code}}
    )


ANTHROPIC = Dialect(
    error_body=_anthropic_error_body,
    error_event=lambda error, _: _format_event(_anthropic_error_body(error), b"error"),
    stream_end=_marker_for_types(b"message_stop", "message_stop"),
    stream_failure=_ERROR_EVENT,
    request_headers=("anthropic-version", "anthropic-beta"),
)


def _triton_error_body(error: GatewayError) -> bytes:
    return msgspec.json.encode({"error": error.message})


# This header says where a body's JSON ends and its binary tensors begin.
_TRITON_HEADERS = ("Inference-Header-Content-Length",)

TRITON = Dialect(
    error_body=_triton_error_body,
    error_event=lambda error, _: _format_event(_triton_error_body(error)),
    stream_end=None,
    stream_failure=Marker(
        b'"error"',
        re.compile(rb'^data: ?(\{\s*"error".*)', re.MULTILINE),
        # An output tensor may also be named "error", but then the event has other fields too.
        lambda match: len(_matched_fields(match)) == 1,
    ),
    request_headers=_TRITON_HEADERS,
    response_headers=_TRITON_HEADERS,
    allows_empty_response=True,
)

# TGI's `error_type` for the gateway's error codes, where the two differ.
_TGI_ERROR_TYPES = {"invalid_body": "validation", "stream_broken": "incomplete_generation_stream"}


def _tgi_error_body(error: GatewayError) -> bytes:
    error_type = "overloaded" if error.status == 429 else _TGI_ERROR_TYPES.get(error.code, error.code)
    return msgspec.json.encode({"error": error.message, "error_type": error_type})


TGI = Dialect(
    error_body=_tgi_error_body,
    error_event=lambda error, _: _format_event(_tgi_error_body(error)),
    # A quote within a JSON string is escaped, so generated text cannot match.
    stream_end=Marker(b'"generated_text"', re.compile(rb'"generated_text"\s*:\s*"')),
    stream_failure=Marker(b'"error"', re.compile(rb'^data: ?(\{\s*"error".*)', re.MULTILINE)),
    response_headers=(
        "x-compute-type",
        "x-compute-time",
        "x-compute-characters",
        "x-total-time",
        "x-validation-time",
        "x-queue-time",
        "x-inference-time",
        "x-time-per-token",
        "x-prompt-tokens",
        "x-generated-tokens",
    ),
)
