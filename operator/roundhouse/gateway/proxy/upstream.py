"""One attempt at one replica, up to the first byte of its answer."""

from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from yarl import URL

from roundhouse.gateway.proxy.http_client import BrokenAnswerError, Connection, Connections, Origin
from roundhouse.gateway.proxy.upstream_request import Outgoing


class Failure(StrEnum):
    UNREACHABLE = "unreachable"  # the engine received nothing
    NO_ANSWER = "no_answer"  # it may have received the request
    BROKEN_ANSWER = "broken_answer"
    BUSY = "busy"  # it answered 429 to a request that had been held


@dataclass(slots=True)
class Answer:
    connection: Connection
    """It has the rest of the body, and must be given back."""
    first_chunk: bytes

    @property
    def status(self) -> int:
        return self.connection.status

    def header(self, name: str) -> str:
        return self.connection.headers.get(name.lower().encode(), b"").decode("latin-1")


async def send(connections: Connections, request: Outgoing) -> Answer | Failure:
    """Headers alone are no answer: vLLM sends a stream's before it has scheduled the request."""
    origin, start = _addressed(request.method, request.url)
    size = sum(map(len, request.pieces))
    headers = {"Content-Type": "application/json", **request.headers}
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    head = f"{start}{lines}Content-Length: {size}\r\n\r\n".encode(errors="surrogateescape")
    try:
        connection = connections.idle(origin) or await connections.new(origin)
    except OSError:
        return Failure.UNREACHABLE
    try:
        await connection.send(head, request.pieces, size)
        first_chunk = await connection.read()
        if first_chunk or connection.status != 200 or request.may_get_empty_answer:
            return Answer(connection, first_chunk)
    except BrokenAnswerError:
        pass
    except BaseException:
        connection.close()
        raise
    connection.close()
    return Failure.NO_ANSWER


@lru_cache(maxsize=4096)
def _addressed(method: str, text: str) -> tuple[Origin, str]:
    url = URL(text)
    start = f"{method} {url.raw_path} HTTP/1.1\r\nHost: {url.host_port_subcomponent}\r\n"
    origin = Origin(url.raw_host or "", url.port or 80, url.scheme == "https")
    return origin, f"{start}Accept-Encoding: identity\r\n"
