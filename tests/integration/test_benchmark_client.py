"""The benchmark of the HTTP client for engines runs, and its two gateways really use different clients."""

import os

import pytest
from aiohttp import test_utils, web

from benchmarks import engine_client, http_client
from benchmarks.completions import chat_request
from benchmarks.harness import Figure
from benchmarks.servers import Server


async def test_both_gateways_relay_whole_answers():
    # A trial raises if an answer differs from the engine's.
    report = await engine_client.run(streams=2, tokens=5, count=20, rounds=1)
    assert [line.name for line in report if isinstance(line, Figure)] == [
        "own client, chunk / aiohttp's client, chunk",
        "own client, 1 KB / aiohttp's client, 1 KB",
    ]


@pytest.mark.parametrize("name", engine_client.GATEWAYS)
async def test_each_gateway_uses_the_client_that_it_is_named_after_and_keeps_its_connection(name):
    user_agents, connections = [], set()

    async def chat(request):
        await request.read()
        user_agents.append(request.headers.get("User-Agent", ""))
        connections.add(request.protocol)
        return web.json_response({})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    async with (
        test_utils.TestServer(app) as engine,
        engine_client.GATEWAYS[name]([Server(engine.port, os.getpid())]) as gateway,
    ):
        for _ in range(5):
            await http_client.send_once(gateway.port, chat_request([], 1))
    assert ["aiohttp" in agent for agent in user_agents] == [name == engine_client.AIOHTTP] * 5
    assert len(connections) < 5
