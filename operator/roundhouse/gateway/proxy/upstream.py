"""Sends one request to one backend, and waits for the first byte of the response's body."""

from functools import lru_cache

from msgspec import Struct
from yarl import URL

from roundhouse.api.guard import ERROR_HEADER
from roundhouse.gateway.balancing.attempt import Attempt
from roundhouse.gateway.balancing.retry import FAILURES_BY_GUARD_ERROR, AttemptFailure
from roundhouse.gateway.context import REQUEST_ID_HEADER
from roundhouse.gateway.proxy.connection_pool import ConnectionPool
from roundhouse.gateway.proxy.http_client import BrokenResponseError, CloseCause, Connection, HttpOrigin
from roundhouse.gateway.proxy.upstream_request import UpstreamRequest

# A stale connection fails at once. After this long, the engine has had the request.
_STALE_WITHIN_SECONDS = 2
_FAILURES_BY_CLOSE_CAUSE: dict[CloseCause | None, AttemptFailure] = {
    CloseCause.INVALID_RESPONSE: AttemptFailure.INVALID_RESPONSE,
    CloseCause.SILENCE: AttemptFailure.SILENT,
}


class UpstreamResponse(Struct):
    """A backend's response whose body has begun."""

    # The rest of the body is read from here. The connection must be released to the pool afterwards.
    connection: Connection
    first_chunk: bytes

    @property
    def status(self) -> int:
        return self.connection.status

    @property
    def is_event_stream(self) -> bool:
        return self.connection.headers.get(b"content-type", b"").startswith(b"text/event-stream")

    def header(self, name: str) -> str:
        """Return the value of a response header, or "" if the header is missing."""
        return self.connection.headers.get(name.lower().encode(), b"").decode("latin-1")


async def send(
    pool: ConnectionPool, request: UpstreamRequest, request_id: str, attempt: Attempt
) -> UpstreamResponse | AttemptFailure:
    """Send the request to the attempt's backend. Return the response once its body has begun, or the failure.

    An engine may close an idle connection just as a request is sent into it. Such a request is sent again on
    a new connection, and that is no failure.
    """
    origin, head_start = _origin_and_head_start(request.method, request.url)
    body_bytes = sum(map(len, request.body_pieces))
    headers = {"Content-Type": "application/json", **request.headers, REQUEST_ID_HEADER: request_id}
    if attempt.backend.guard_headers:
        headers |= attempt.backend.guard_headers
    header_lines = "\r\n".join(map(": ".join, headers.items()))
    head_text = f"{head_start}{header_lines}\r\nContent-Length: {body_bytes}\r\n\r\n"
    head = head_text.encode("utf-8", "surrogateescape")

    # A request that has been lost before gets a new connection, whose failure cannot be put down to its age.
    reused = None if attempt.retry.lost_deliveries else pool.take_idle(origin)
    if reused:
        result = await _exchange(reused, head, request, body_bytes, attempt)
        if isinstance(result, UpstreamResponse):
            return result
        if not (result is AttemptFailure.NO_RESPONSE and _may_have_been_stale(reused, attempt)):
            return result
        pool.discard_idle(origin)
    try:
        connection = await pool.connect(origin)
    except OSError:
        result = AttemptFailure.UNREACHABLE
    else:
        result = await _exchange(connection, head, request, body_bytes, attempt)
    if reused and result is AttemptFailure.UNREACHABLE:
        return AttemptFailure.NO_RESPONSE  # The engine has gone, and the request may be what killed it.
    return result


async def _exchange(
    connection: Connection, head: bytes, request: UpstreamRequest, body_bytes: int, attempt: Attempt
) -> UpstreamResponse | AttemptFailure:
    """Send the request on one connection, and wait for the first byte of the response's body.

    Headers alone do not count as a response. An engine may send a stream's headers before it has scheduled
    the request, and until the first byte of the body the request can still be retried.

    A backend's guard, the proxy in front of its engine, responds with an error where the engine would have
    refused or dropped the connection. That counts the same.
    """
    attempt.connection = connection
    failure: AttemptFailure | None = None
    try:
        await connection.send(head, request.body_pieces, body_bytes)
        response = UpstreamResponse(connection, await connection.read())
        if attempt.backend.guard_headers is not None:
            failure = FAILURES_BY_GUARD_ERROR.get(response.header(ERROR_HEADER))
        has_begun = response.first_chunk or connection.status != 200 or request.allows_empty_response
        if has_begun and failure is None:
            return response
    except BrokenResponseError:
        failure = _FAILURES_BY_CLOSE_CAUSE.get(connection.close_cause)
    except BaseException:
        connection.close()
        raise
    connection.close()
    attempt.connection = None
    return failure or AttemptFailure.NO_RESPONSE


def _may_have_been_stale(connection: Connection, attempt: Attempt) -> bool:
    """Return whether a reused connection failed as one does that its engine had already closed."""
    return connection.has_received_nothing and attempt.quiet_seconds <= _STALE_WITHIN_SECONDS


@lru_cache(maxsize=4096)
def _origin_and_head_start(method: str, url_text: str) -> tuple[HttpOrigin, str]:
    """Return where to connect for a URL, and the request line with the headers that never change."""
    url = URL(url_text)
    origin = HttpOrigin(url.raw_host or "", url.port or 80, is_secure=url.scheme == "https")
    request_line = f"{method} {url.raw_path} HTTP/1.1\r\n"
    return origin, f"{request_line}Host: {url.host_port_subcomponent}\r\nAccept-Encoding: identity\r\n"
