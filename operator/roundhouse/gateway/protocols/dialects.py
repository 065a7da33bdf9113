"""What differs between the APIs that clients speak: headers, error bodies, and how a stream ends."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from roundhouse.gateway.errors import GatewayError

DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class Marker:
    """A line to look for in a stream. `hint` is a substring of it, so most chunks skip the pattern."""

    hint: bytes
    pattern: re.Pattern[bytes]
    # A closer look, where the pattern also fits something that an event merely echoes.
    confirm: Callable[[re.Match[bytes]], bool] | None = None

    def find(self, events: bytes) -> re.Match[bytes] | None:
        if self.hint not in events:
            return None
        return next(filter(self.confirm, self.pattern.finditer(events)), None)


@dataclass(frozen=True, slots=True)
class Dialect:
    error_body: Callable[[GatewayError], bytes]
    # Takes the error and the latest events that the client was sent.
    error_event: Callable[[GatewayError, bytes], bytes]
    # None where only the end of the HTTP body tells.
    stream_end: Marker | None
    # Its first group is the engine's description of the failure.
    stream_failure: Marker
    request_headers: tuple[str, ...] = ()
    answer_headers: tuple[str, ...] = ()
    has_empty_answers: bool = False
    # Its error event needs the latest events.
    numbers_events: bool = False

    @property
    def hints(self) -> tuple[bytes, bytes]:
        """Events that have neither are neither the end nor a failure."""
        return (self.stream_end or self.stream_failure).hint, self.stream_failure.hint


def _event(data: bytes, name: bytes = b"") -> bytes:
    return (b"event: " + name + b"\n" if name else b"") + b"data: " + data + b"\n\n"


def _fields(data: bytes) -> dict[str, object]:
    try:
        parsed = orjson.loads(data)
    except orjson.JSONDecodeError:
        return {}
    return parsed if isinstance(parsed, dict) else {}


def _event_of_type(hint: bytes, *types: str) -> Marker:
    """Goes by the data, as not every engine names its events."""
    names = "|".join(map(re.escape, types)).encode()
    pattern = re.compile(rb'^data: ?(.*"(?:%b)".*)' % names, re.MULTILINE)
    return Marker(hint, pattern, lambda match: _fields(match[1]).get("type") in types)


def _is_error_event(match: re.Match[bytes]) -> bool:
    fields = _fields(match[1])
    return not match[0].startswith(b"data") or fields.get("type") == "error" or bool(fields.get("error"))


_ERROR_EVENT = Marker(
    b"error",
    re.compile(rb'^(?:event: ?error\r?\ndata: ?|error: ?|data: ?(?=.*"error"))(.*)', re.MULTILINE),
    _is_error_event,
)


def _openai_fields(error: GatewayError) -> dict[str, str | None]:
    if error.status >= 500:
        kind = "server_error"
    else:
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(
            error.status, "invalid_request_error"
        )
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


def _openai_error(error: GatewayError) -> bytes:
    return orjson.dumps({"error": _openai_fields(error)})


OPENAI = Dialect(
    error_body=_openai_error,
    error_event=lambda error, _: _event(_openai_error(error)),
    stream_end=Marker(b"[DONE]", re.compile(rb"^data: ?\[DONE\]\s*$", re.MULTILINE)),
    stream_failure=Marker(
        b"error",
        re.compile(
            rb'^(?:error: ?|data: ?(?=\{\s*(?:"code"\s*:\s*\d+\s*,\s*)?'
            rb'"(?:error"\s*:\s*[{"]|object"\s*:\s*"error")))(.*)',
            re.MULTILINE,
        ),
    ),
)


def _responses_error_event(error: GatewayError, latest: bytes) -> bytes:
    numbers = re.findall(rb'"sequence_number"\s*:\s*(\d{1,15})', latest)
    fields = _openai_fields(error)
    # The API has the fields at the top, but its clients raise an exception only on seeing `error`.
    own = {"type": "error", "sequence_number": int(numbers[-1]) + 1 if numbers else 0, "error": fields}
    return _event(orjson.dumps(fields | own), b"error")


OPENAI_RESPONSES = Dialect(
    error_body=_openai_error,
    error_event=_responses_error_event,
    # Of this API's events, only those about the whole response have this field.
    stream_end=_event_of_type(b'"response"', "response.completed", "response.incomplete", "response.failed"),
    numbers_events=True,
    stream_failure=_ERROR_EVENT,
)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def _anthropic_error(error: GatewayError) -> bytes:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return orjson.dumps(
        {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}}
    )


ANTHROPIC = Dialect(
    error_body=_anthropic_error,
    error_event=lambda error, _: _event(_anthropic_error(error), b"error"),
    stream_end=_event_of_type(b"message_stop", "message_stop"),
    stream_failure=_ERROR_EVENT,
    request_headers=("anthropic-version", "anthropic-beta"),
)


def _triton_error(error: GatewayError) -> bytes:
    return orjson.dumps({"error": error.message})


# Where the JSON ends and the binary tensors begin.
_JSON_LENGTH = ("Inference-Header-Content-Length",)

TRITON = Dialect(
    error_body=_triton_error,
    error_event=lambda error, _: _event(_triton_error(error)),
    stream_end=None,
    stream_failure=Marker(
        b'"error"',
        re.compile(rb'^data: ?(\{\s*"error".*)', re.MULTILINE),
        lambda match: len(_fields(match[1])) == 1,  # an output tensor may be named so too
    ),
    request_headers=_JSON_LENGTH,
    answer_headers=_JSON_LENGTH,
    has_empty_answers=True,
)


_TGI_TYPES = {"invalid_body": "validation", "stream_broken": "incomplete_generation_stream"}


def _tgi_error(error: GatewayError) -> bytes:
    kind = "overloaded" if error.status == 429 else _TGI_TYPES.get(error.code, error.code)
    return orjson.dumps({"error": error.message, "error_type": kind})


TGI = Dialect(
    error_body=_tgi_error,
    error_event=lambda error, _: _event(_tgi_error(error)),
    # A quote within a JSON string is escaped, so a model's own words cannot match.
    stream_end=Marker(b'"generated_text"', re.compile(rb'"generated_text"\s*:\s*"')),
    stream_failure=Marker(b'"error"', re.compile(rb'^data: ?(\{\s*"error".*)', re.MULTILINE)),
    answer_headers=(
        *(f"x-compute-{what}" for what in ("type", "time", "characters")),
        *(f"x-{what}-time" for what in ("total", "validation", "queue", "inference")),
        *("x-time-per-token", "x-prompt-tokens", "x-generated-tokens"),
    ),
)
