"""How the HTTP client for engines reads unusual responses. Sections are those of RFC 9112."""

import asyncio
import gzip
from unittest.mock import Mock

import pytest

from roundhouse.gateway.proxy.http_client import Connection, HttpOrigin
from tests.support.gateway.http_clients import own_results
from tests.support.gateway.http_responses import CHUNKED_HEAD, OK, Response

STATUS_LINE = b"HTTP/1.1 200 OK\r\n"


async def results_of(*reads, closes=False):
    """Return the client's result for a response, and its result for an ordinary response after that."""
    return await own_results([Response(list(reads), closes), Response([OK])])


@pytest.mark.parametrize("extra", [b"\x00", OK[:10], OK.replace(b"{}", b"[]")])
@pytest.mark.parametrize("is_one_read", [False, True])
async def test_bytes_after_a_response_harm_neither_it_nor_the_next(extra, is_one_read):  # Section 6.3
    first, second = await results_of(*([OK + extra] if is_one_read else [OK, extra]))
    assert (first.end, first.body) == (second.end, second.body) == ("whole", b"{}")
    assert not second.reused_connection


async def test_a_close_inside_compressed_data_breaks_the_response():
    head = STATUS_LINE + b"Content-Encoding: gzip\r\n\r\n"
    result, _ = await results_of(head, gzip.compress(b"{}")[:-1], closes=True)
    assert result.end == "broken"


@pytest.mark.parametrize(
    "data",
    [
        OK.replace(b"\r\n", b"\n"),  # Section 2.2
        OK.replace(b"OK\r\n", b"OK\r\nFolded: a\r\n b\r\n"),  # Section 5.2
        b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
    ],
    ids=["bare line feeds", "folded header", "upgrade that was not asked for"],
)
async def test_a_response_that_a_gateway_may_refuse_is_refused(data):
    first, second = await results_of(data)
    assert (first.end, second.end, second.reused_connection) == ("broken", "whole", False)


async def test_whitespace_after_a_headers_value_is_dropped():  # Section 5.1
    result, _ = await results_of(STATUS_LINE + b"Retry-After: 5 \t\r\nContent-Length: 0\r\n\r\n")
    assert result.headers[b"retry-after"] == b"5"


async def test_a_close_ends_a_body_whose_transfer_coding_is_identity():  # Section 6.3
    result, _ = await results_of(STATUS_LINE + b"Transfer-Encoding: identity\r\n\r\n{}", closes=True)
    assert (result.end, result.body) == ("whole", b"{}")


@pytest.mark.parametrize("head", [b"HTTP/1.1 204 No Content\r\n", STATUS_LINE + b"Content-Length: 0\r\n"])
async def test_an_empty_body_is_whole_although_it_is_said_to_be_compressed(head):  # Section 6.3
    first, second = await results_of(head + b"Content-Encoding: gzip\r\n\r\n")
    assert (first.end, first.body, second.reused_connection) == ("whole", b"", True)


async def test_a_space_may_precede_a_chunk_extension():  # Section 7.1.1
    result, _ = await results_of(CHUNKED_HEAD + b"2 ;name\r\n{}\r\n0\r\n\r\n")
    assert (result.end, result.body) == ("whole", b"{}")


async def test_a_space_inside_a_chunks_size_breaks_the_response():
    result, _ = await results_of(CHUNKED_HEAD + b"0 2\r\n{}\r\n0\r\n\r\n")
    assert result.end == "broken"


async def test_a_trailer_that_closes_the_connection_does_not_break_the_next_response():
    first, second = await results_of(CHUNKED_HEAD + b"2\r\n{}\r\n0\r\nConnection: close\r\n\r\n")
    assert (first.end, second.end, second.reused_connection) == ("whole", "whole", False)


async def test_the_error_of_one_responses_sink_does_not_reach_the_next_request():
    async def pipe_response(sink):
        await connection.send(b"", [], 0)
        asyncio.get_running_loop().call_soon(connection.data_received, OK)
        await connection.pipe_body(sink)

    connection = Connection(HttpOrigin("engine", 80, is_secure=False))
    connection.connection_made(Mock(is_closing=lambda: False))
    with pytest.raises(ConnectionResetError):  # The client has left just before the last piece.
        await pipe_response(Mock(side_effect=ConnectionResetError))
    assert connection.is_reusable
    sink = Mock(return_value=True)
    await pipe_response(sink)
    sink.assert_called_once_with(b"{}")
