"""The gateway's HTTP client makes the same of generated responses as aiohttp's client does.

Both clients are built on llhttp, so a response that is not cut short is also compared with the body that was
generated. `test_http_client.py` has the cases in which the gateway's client differs on purpose.
"""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gateway.http_clients import (
    aiohttp_results,
    own_results,
    pipe_body,
    pipe_body_with_fast_path,
    read_body,
)
from tests.support.gateway.http_responses import OK, Response, event_streams, first_bytes, responses

EXAMPLES = pytest.mark.parametrize("examples", [150, pytest.param(3000, marks=pytest.mark.slow)])


def without_extra_bytes(response):
    """Return the response with a close in place of any bytes after its end.

    RFC 9112, section 6.3, lets a client discard such bytes, and forbids taking them for the next response.
    aiohttp may take them for that, or fail the response before them, depending on how they are split.
    """
    if not response.extra_bytes:
        return response
    length = sum(map(len, response.reads)) - response.extra_bytes
    return Response(first_bytes(response.reads, length), closes=True)


async def compare(script, **how):
    """Check that both clients give the same results for the responses, and return those of the gateway's."""
    script = [*script, Response([OK], body=b"{}")]  # This one shows whether the connection was fit for reuse.
    results = await own_results(script, **how)
    expected = await aiohttp_results(map(without_extra_bytes, script))
    for result in expected:
        result.headers.pop(b"content-encoding", None)  # The gateway's client removes it as it decompresses.
    assert results == expected
    for response, result in zip(script, results, strict=True):
        if response.body is not None:
            assert (result.end, result.body) == ("whole", response.body)
    return results


@EXAMPLES
def test_any_responses_give_the_same_results(examples):
    @settings(max_examples=examples)
    @given(
        st.lists(responses(), min_size=1, max_size=2), st.sampled_from([read_body, pipe_body]), st.booleans()
    )
    def check(script, receive, in_bursts):
        asyncio.run(compare(script, receive=receive, in_bursts=in_bursts))

    check()


@EXAMPLES
def test_the_fast_path_passes_on_the_same_body(examples):
    writes = []

    @settings(max_examples=examples)
    @given(event_streams())
    def check(stream):
        results = asyncio.run(compare([stream], receive=pipe_body_with_fast_path))
        writes.append(results[0].fast_path_writes)

    check()
    assert sum(map(bool, writes)) > examples / 10, "too few streams took the fast path to test it"


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2;b=c\r\nde\r\n0\r\nF: g\r\n\r\n",
    ],
    ids=["length", "chunked"],
)
async def test_a_close_at_every_byte_breaks_the_response(data):
    for length in range(len(data)):
        results = await compare([Response(first_bytes([data], length), closes=True)])
        assert results[0].end == "broken"
