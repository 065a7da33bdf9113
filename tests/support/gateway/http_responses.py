"""Generates an engine's HTTP responses as bytes, split into reads in any way, and sometimes cut short."""

import gzip
import itertools
import re
from dataclasses import dataclass

from hypothesis import strategies as st

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = b"data: token\n\n"


@dataclass(frozen=True)
class Response:
    """What an engine does after one request."""

    reads: list[bytes]
    # Whether the engine closes the connection after the last read.
    closes: bool = False
    # How many bytes at the end of `reads` come after the end of the response.
    extra_bytes: int = 0
    # The body that a client should get. None if that is left open, as for a response that is cut short.
    body: bytes | None = None


def chunk(data, size_format=b"%x"):
    return size_format % len(data) + b"\r\n" + data + b"\r\n"


_INTERIM = st.sampled_from(
    [
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 102 Processing\r\nX-Interim: 1\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nContent-Type: text/html\r\n\r\n",
        b"HTTP/1.1 199 Unknown\r\n\r\n",
    ]
)
_STATUSES = st.sampled_from(
    [b"200 OK", b"200 ", b"204 No Content", b"304 Not Modified", b"404 No", b"503 A b"]
)
_FIELDS = st.lists(
    st.tuples(
        st.sampled_from([b"Content-Type", b"retry-after", b"X-PROMPT-TOKENS", b"Trailer"]),
        st.sampled_from([b"1", b"text/event-stream; charset=utf-8", b"a: b", b"caf\xe9", b""]),
    ),
    max_size=3,
    unique_by=lambda field: field[0],
)
_FIELD_FORMATS = st.sampled_from(
    [b"%b: %b\r\n", b"%b:%b\r\n", b"%b: \t%b\r\n", b"%b: %b  \r\n", b"%b: %b\t\r\n"]
)
_SIZE_FORMATS = st.sampled_from(
    [b"%x", b"%X", b"%04x", b"%x;name", b"%x ;name", b"%x;a=b;c=d", b'%x;a="b; \\"5"']
)
_PIECES = st.one_of(
    st.just(EVENT),
    # Events that the fast path must leave alone, and data that looks like HTTP.
    st.sampled_from([b"data: [DONE]\n\n", b"data: half", chunk(EVENT), b"\r\n", b"0\r\n\r\n", OK]),
    st.binary(min_size=1, max_size=20),
    # One that is too long for the fast path, and one that makes a client pause reading.
    st.sampled_from([500, 6000]).map(lambda count: EVENT * count),
)
# The chunks of these pieces contain what looks like the chunk of EVENT, whose size is 0xd. In the second, it
# begins in the middle of the size 0x1d.
_LOOKALIKES = st.sampled_from([chunk(EVENT), (EVENT + b"\r\n").ljust(0x1D)])
_EXTRA = st.sampled_from([OK, OK[:10], b"\r\n" + OK, b"0\r\n\r\n", chunk(EVENT), b"\x00"])


@st.composite
def _field_lines(draw, fields):
    lines = b"".join(draw(_FIELD_FORMATS) % field for field in fields)
    return lines.replace(
        b"hunked\t", b"hunked"
    )  # With a tab after it, llhttp misses "chunked" in both clients.


@st.composite
def _chunked_body(draw, pieces):
    """Return a chunked body as a list of its chunks. The last chunk includes the trailers."""
    chunks = [chunk(piece, draw(st.just(b"%x") | _SIZE_FORMATS)) for piece in pieces]
    trailers = draw(_field_lines(draw(_FIELDS)))
    return [*chunks, draw(_SIZE_FORMATS) % 0 + b"\r\n" + trailers + b"\r\n"]


@st.composite
def _split(draw, parts):
    """Return the bytes of `parts` as reads. These often end where a part or a line ends, as real reads do."""
    data = b"".join(parts)
    if len(data) < 300 and draw(st.integers(0, 9)) == 9:
        return [data[index : index + 1] for index in range(len(data))]
    part_ends = list(itertools.accumulate(map(len, parts)))
    line_ends = [index + 1 for index, byte in enumerate(data[:1000]) if byte in b"\r\n"]
    cuts = set(part_ends) if draw(st.booleans()) else set()
    if draw(st.booleans()):  # Whatever looks like the chunk of one event becomes a read of its own.
        cuts.update(edge for match in re.finditer(re.escape(chunk(EVENT)), data) for edge in match.span())
    cuts ^= draw(st.sets(st.sampled_from(part_ends + line_ends) | st.integers(0, len(data)), max_size=8))
    return [data[start:end] for start, end in itertools.pairwise(sorted({0, *cuts, len(data)}))]


@st.composite
def _ended(draw, parts, body, endings=("open", "open", "close", "cut", "extra")):
    """Return a response of these parts that is left open, closed, cut short, or followed by more bytes."""
    ending = draw(st.sampled_from(endings))
    extra = draw(_EXTRA) if ending == "extra" else b""
    reads = draw(_split([*parts, extra]))
    if ending == "cut":
        length = sum(map(len, reads))
        missing = draw(st.integers(1, 8) | st.integers(1, length))
        return Response(first_bytes(reads, length - missing), closes=True)
    return Response(reads, closes=ending == "close", extra_bytes=len(extra), body=body)


def first_bytes(reads, count):
    """Return the reads that hold the first `count` bytes, with the last of them shortened to fit."""
    starts = itertools.accumulate(map(len, reads), initial=0)
    return [read[: count - start] for read, start in zip(reads, starts, strict=False) if start < count]


@st.composite
def responses(draw):
    """Return a response of any status, HTTP version and framing, perhaps after interim responses."""
    version = draw(st.sampled_from([b"1.1", b"1.1", b"1.0"]))
    status = draw(st.just(b"200 OK") | _STATUSES)
    framing = draw(
        st.sampled_from(["length", "close"] + ["chunked", "chunked", "coded"] * (version == b"1.1"))
    )
    fields, body = draw(_FIELDS), draw(st.lists(_PIECES, max_size=4))
    if connection := draw(
        st.sampled_from([None, None, b"close", b"keep-alive", b"Keep-Alive", b"TE, Close"])
    ):
        fields.append((b"Connection", connection))
    content = b"".join(body)
    if is_compressed := draw(st.integers(0, 5)) == 5:
        fields.append((b"Content-Encoding", b"gzip"))
        body = [gzip.compress(content, mtime=0)] if body else []
    if framing == "length":
        fields.append((b"Content-Length", b"%d" % sum(map(len, body))))
    elif framing == "chunked":
        fields.append((b"Transfer-Encoding", draw(st.sampled_from([b"chunked", b"Chunked"]))))
        body = draw(_chunked_body(body))
    elif framing == "coded":
        fields.append((b"Transfer-Encoding", b"identity"))
    head = b"HTTP/%b %b\r\n%b\r\n" % (version, status, draw(_field_lines(draw(st.permutations(fields)))))
    heads = [*draw(st.lists(_INTERIM, max_size=2)), head]
    if status.startswith((b"204", b"304")):  # These have no body, whatever their headers say.
        return draw(_ended(heads, b""))
    if framing in ("length", "chunked"):
        return draw(_ended(heads + body, content))
    # aiohttp does not notice that compressed data is incomplete if a close ends it.
    return draw(_ended(heads + body, content, ["close"] if is_compressed else ["close", "cut"]))


@st.composite
def event_streams(draw):
    """Return a chunked response that mostly holds plain events, as the fast path expects."""
    pieces = draw(st.lists(st.just(EVENT) | _LOOKALIKES | _PIECES, min_size=3, max_size=10))
    return draw(_ended([CHUNKED_HEAD, *draw(_chunked_body(pieces))], b"".join(pieces)))
