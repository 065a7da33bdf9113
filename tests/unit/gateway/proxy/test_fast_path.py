"""However an engine's bytes are cut, the shortcut takes only whole chunks, and changes nothing."""

import asyncio
import itertools
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.protocols.usage import Meter
from roundhouse.gateway.proxy.fast_path import shortcut
from roundhouse.gateway.proxy.http_client import Connection, Origin

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def framed(piece):
    return b"%x\r\n%b\r\n" % (len(piece), piece)


# The last two look like framing from the inside.
PIECES = st.sampled_from([b"data: a\n\n", b"data: [DONE]\n\n", b"data: b", framed(b"data: c\n\n"), b"\r\n"])


async def relayed(reads):
    """The body as the client gets it, and what of it went the short way."""
    body, short = [], []

    def write(data):
        short.append(piece := data.partition(b"\r\n")[2][:-2])
        body.append(piece)
        assert data == framed(piece)

    client = Mock(write=write, is_closing=lambda: False, get_write_buffer_size=lambda: 0)
    connection = Connection(Origin("", 0, False))
    connection.connection_made(Mock())
    connection.shortcut = shortcut(client, OPENAI, Meter())
    pouring = asyncio.create_task(connection.pour(lambda piece: body.append(piece) or True))
    await asyncio.sleep(0)
    for read in (HEAD, *filter(None, reads), b"0\r\n\r\n"):
        connection.data_received(read)
    assert connection.at_end
    await pouring
    return b"".join(body), short


@given(st.lists(PIECES, max_size=6), st.data())
def test_the_body_is_the_same_however_it_is_cut(pieces, data):
    sent = b"".join(map(framed, pieces))
    lines = [index for index in range(len(sent) + 1) if sent[index - 1 : index] in b"\r\n"]
    cuts = data.draw(st.lists(st.sampled_from(lines) | st.integers(0, len(sent)), max_size=12))
    edges = itertools.pairwise([0, *sorted(cuts), len(sent)])
    body, short = asyncio.run(relayed([sent[start:end] for start, end in edges]))
    assert body == b"".join(pieces)
    assert set(short) <= {b"data: a\n\n"}


async def test_plain_events_go_the_short_way():
    assert (await relayed([framed(b"data: a\n\n")] * 3))[1] == [b"data: a\n\n"] * 2
