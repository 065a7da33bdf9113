"""Sends one request to one backend, and waits for the first byte of the response's body."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from yarl import URL

from roundhouse.api.guard import ERROR_HEADER
from roundhouse.gateway.balancing.retry import FAILURES_BY_GUARD_ERROR, AttemptFailure
from roundhouse.gateway.context import REQUEST_ID_HEADER
from roundhouse.gateway.proxy.http_client import BrokenResponseError, Connection, ConnectionPool, HttpOrigin
from roundhouse.gateway.proxy.upstream_request import UpstreamRequest


@dataclass(slots=True)
class UpstreamResponse:
    """A backend's response whose body has begun."""

    # The rest of the body is read from here. The connection must be released to the pool afterwards.
    connection: Connection
    first_chunk: bytes

    @property
    def status(self) -> int:
        return self.connection.status

    @property
    def is_event_stream(self) -> bool:
        return self.header("Content-Type").startswith("text/event-stream")

    def header(self, name: str) -> str:
        """Return the value of a response header, or "" if the header is missing."""
        return self.connection.headers.get(name.lower().encode(), b"").decode("latin-1")


async def send(
    pool: ConnectionPool, request: UpstreamRequest, request_id: str, guard_headers: Mapping[str, str] | None
) -> UpstreamResponse | AttemptFailure:
    """Send the request, and return the response once its body has begun, or else how the attempt failed.

    Headers alone do not count as a response. An engine may send a stream's headers before it has
    scheduled the request, and until the first byte of the body the request can still be retried.

    `guard_headers` is None unless the backend has a guard, a proxy in front of its engine. A guard responds
    with an error where the engine would have refused or dropped the connection, and that counts the same.
    """
    origin, head_start = _origin_and_head_start(request.method, request.url)
    body_bytes = sum(map(len, request.body_pieces))
    headers = {"Content-Type": "application/json", **request.headers, REQUEST_ID_HEADER: request_id}
    if guard_headers:
        headers |= guard_headers
    header_lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    head = f"{head_start}{header_lines}Content-Length: {body_bytes}\r\n\r\n".encode(errors="surrogateescape")
    try:
        connection = pool.take_idle(origin) or await pool.connect(origin)
    except OSError:
        return AttemptFailure.UNREACHABLE
    failure: AttemptFailure | None = None
    try:
        await connection.send(head, request.body_pieces, body_bytes)
        response = UpstreamResponse(connection, await connection.read())
        if guard_headers is not None:
            failure = FAILURES_BY_GUARD_ERROR.get(response.header(ERROR_HEADER))
        has_begun = response.first_chunk or connection.status != 200 or request.allows_empty_response
        if has_begun and failure is None:
            return response
    except BrokenResponseError:
        pass
    except BaseException:
        connection.close()
        raise
    connection.close()
    return failure or AttemptFailure.NO_RESPONSE


@lru_cache(maxsize=4096)
def _origin_and_head_start(method: str, url_text: str) -> tuple[HttpOrigin, str]:
    """Return where to connect for a URL, and the request line with the headers that never change."""
    url = URL(url_text)
    origin = HttpOrigin(url.raw_host or "", url.port or 80, is_secure=url.scheme == "https")
    request_line = f"{method} {url.raw_path} HTTP/1.1\r\n"
    return origin, f"{request_line}Host: {url.host_port_subcomponent}\r\nAccept-Encoding: identity\r\n"
