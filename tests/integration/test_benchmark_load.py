"""A benchmark must not count a broken response as a cheap one."""

import pytest

from benchmarks import http_client, servers
from benchmarks.completions import BrokenResponseError, chat_request, parse_completion, scripted_requests
from benchmarks.harness import Figure


@pytest.fixture
async def engine():
    async with servers.scripted_engine() as engine:
        yield engine


@pytest.mark.parametrize("stream", [False, True])
async def test_only_the_complete_response_passes(engine, stream):
    (scripted,) = scripted_requests(1, 100_000, 3, stream=stream)
    response = (await http_client.send_once(engine.port, scripted.request)).data
    scripted.check(response)
    cut = [response[:length] for length in range(len(response) - len(b"\r\n"))]
    for broken in [*cut, response.replace(b" token", b" taken", 1), response.replace(b"200 OK", b"502 No")]:
        with pytest.raises(BrokenResponseError):
            scripted.check(broken)


async def test_a_stream_has_usage_only_when_asked(engine):
    (scripted,) = scripted_requests(1, 8, 3, stream=True)
    messages = [{"role": "user", "content": "12345678"}]
    request = chat_request(messages, 3, stream=True, stream_options={"include_usage": True})
    response = (await http_client.send_once(engine.port, request)).data
    assert b'"choices":[],"usage":' in response
    assert parse_completion(response).usage == {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
    with pytest.raises(BrokenResponseError):
        scripted.check(response)


def test_a_figure_can_have_a_floor():
    assert str(Figure("lead", -0.5, at_least=0)) == "lead: -0.50 (target: at least 0, MISSED)"
    assert not Figure("lead", 0, at_least=0).missed
