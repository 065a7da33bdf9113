"""However an engine's bytes are cut, the fast path takes only whole chunks, and changes nothing."""

import asyncio
import itertools
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.proxy.fast_path import make_fast_path
from roundhouse.gateway.proxy.http_client import Connection, HttpOrigin

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def framed(piece):
    return b"%x\r\n%b\r\n" % (len(piece), piece)


# The last two are payloads that look like chunk framing.
PIECES = st.sampled_from([b"data: a\n\n", b"data: [DONE]\n\n", b"data: b", framed(b"data: c\n\n"), b"\r\n"])


async def relayed(reads):
    """Feed the reads to a connection. Return the client's body, and the pieces that took the fast path."""
    body = []
    fast_pieces = []

    def write(data):
        fast_pieces.append(piece := data.partition(b"\r\n")[2][:-2])
        body.append(piece)
        assert data.lower() == framed(piece).lower()

    client = Mock(write=write, is_closing=lambda: False, get_write_buffer_size=lambda: 0)
    connection = Connection(HttpOrigin("", 0, False))
    connection.connection_made(Mock())
    connection.fast_path = make_fast_path(client, OPENAI, TokenMeter())
    piping = asyncio.create_task(connection.pipe_body(lambda piece: body.append(piece) or True))
    await asyncio.sleep(0)
    for read in (HEAD, *filter(None, reads), b"0\r\n\r\n"):
        connection.data_received(read)
    assert connection.is_fully_read
    await piping
    return b"".join(body), fast_pieces


@given(st.lists(PIECES, max_size=6), st.data())
def test_the_body_is_the_same_however_it_is_cut(pieces, data):
    sent = b"".join(map(framed, pieces))
    lines = [index for index in range(len(sent) + 1) if sent[index - 1 : index] in b"\r\n"]
    cuts = data.draw(st.lists(st.sampled_from(lines) | st.integers(0, len(sent)), max_size=12))
    edges = itertools.pairwise([0, *sorted(cuts), len(sent)])
    body, fast_pieces = asyncio.run(relayed([sent[start:end] for start, end in edges]))
    assert body == b"".join(pieces)
    assert set(fast_pieces) <= {b"data: a\n\n"}


async def test_plain_events_take_the_fast_path():
    assert (await relayed([framed(b"data: a\n\n")] * 3))[1] == [b"data: a\n\n"] * 2


async def test_a_size_in_upper_case_as_the_guard_writes_it_takes_the_fast_path():
    piece = b"data: abc\n\n"
    assert (await relayed([b"%X\r\n%b\r\n" % (len(piece), piece)] * 3))[1] == [piece] * 2
