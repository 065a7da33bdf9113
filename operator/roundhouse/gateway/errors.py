"""The errors that clients get. `protocols.dialects` writes an error in the format of each API."""

import re
from collections.abc import Iterable, Mapping
from http import HTTPStatus

from roundhouse.gateway.protocols.lenient_json import decode_object

# Without this header, OpenAI's and Anthropic's clients send a request twice more after any 5xx.
DO_NOT_RETRY = {"X-Should-Retry": "false"}
# The codes of the errors which say that no backend responded. A fallback may still serve the request.
# Their messages may quote the endpoint's diagnosis.
NO_BACKEND_CODES = ("model_unavailable", "model_overloaded", "queue_full", "engine_disconnected")

_MAX_QUOTED_CHARACTERS = 200
_MAX_ENGINE_MESSAGE_CHARACTERS = 4000
_MAX_LISTED_NAMES = 50
# What web frameworks say about a path that they do not serve. An engine's 404 for a model says more.
_NO_SUCH_PATH = re.compile(r"|((404 page|file) )?not found|requested resource is not found.*", re.IGNORECASE)


class GatewayError(Exception):
    """A request has failed. The attributes are what the client is told.

    `status` is the HTTP status, and `code` names the error for programs, such as "model_not_found". `param`
    is the request field at fault, if any. `headers` are added to the response.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = headers or {}


class UnknownRouteError(GatewayError):
    """The engine does not serve the path at all, whatever the request's body says."""


def retry_later_error(status: int, code: str, message: str, *, seconds: int) -> GatewayError:
    """Return an error whose `Retry-After` header tells the client to try again in `seconds`."""
    return GatewayError(status, code, message, headers={"Retry-After": str(seconds)})


def quote_client_text(text: str) -> str:
    """Quote a client's text for an error message. Long text is cut, and unprintable characters escaped."""
    ellipsis = "..." if len(text) > _MAX_QUOTED_CHARACTERS else ""
    return repr(text[:_MAX_QUOTED_CHARACTERS]) + ellipsis


def join_names(names: Iterable[str]) -> str:
    """Sort and join names for an error message. A long list ends in "and N more"."""
    ordered = sorted(names)
    left_out = len(ordered) - _MAX_LISTED_NAMES
    return ", ".join(ordered[:_MAX_LISTED_NAMES]) + (f" and {left_out} more" if left_out > 0 else "")


def parse_engine_error(status: int, body: bytes, retry_after: str | None = None) -> GatewayError:
    """Turn an engine's error response, in any of the common JSON formats, into the error for the client.

    `retry_after` is the response's Retry-After header. The result is an `UnknownRouteError` if the response
    shows that the engine does not serve the path.
    """
    fields = _error_fields(body)
    engine_message = (
        _first_text(fields, "message", "error", "detail")
        or _validation_message(fields.get("detail"))
        or body.decode(errors="replace").strip()
    )[:_MAX_ENGINE_MESSAGE_CHARACTERS]
    if status == 501 or (status == 404 and _NO_SUCH_PATH.fullmatch(engine_message)):
        return UnknownRouteError(status, "engine_error", engine_message or HTTPStatus(status).phrase)

    message = engine_message or f"The engine answered {status} without saying why."
    if not 400 <= status <= 599 or status in (401, 407):
        # A redirect, or a demand for credentials, is about the gateway's request and not the client's.
        return GatewayError(502, "engine_error", f"The engine answered {status}: {message}")
    return GatewayError(
        status,
        _first_text(fields, "code", "type", "error_type") or "engine_error",
        message,
        param=_first_text(fields, "param"),
        headers={"Retry-After": retry_after} if retry_after else None,
    )


def _error_fields(body: bytes) -> Mapping[str, object]:
    """Return the JSON object that describes the error: the body's `error`, or else the body itself."""
    # An engine may refuse a streamed request with a body that is one server-sent event.
    parsed = decode_object(body.removeprefix(b"data:")) or {}
    nested = parsed.get("error")
    return nested if isinstance(nested, dict) else parsed


def _validation_message(detail: object) -> str:
    """Join FastAPI's list of validation errors into one message, without its copies of the input."""
    problems = []
    for entry in detail if isinstance(detail, list) else ():
        match entry:
            case {"loc": ["body", *location] | [*location], "msg": str(problem)}:
                problems.append(f"{'.'.join(map(str, location)) or 'body'}: {problem}")
    return "; ".join(problems)


def _first_text(fields: Mapping[str, object], *names: str) -> str | None:
    """Return the value of the first of these fields that holds a non-empty string."""
    for name in names:
        value = fields.get(name)
        if isinstance(value, str) and value:
            return value
    return None
