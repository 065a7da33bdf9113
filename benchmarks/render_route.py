"""An adapter that gives llama.cpp vLLM's route for turning a chat into tokens.

vllm-router's cache-aware policy asks an engine for the tokens of every chat. Without the tokens the router
cannot see shared prefixes, and the comparison would be unfair.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from aiohttp import ClientSession, web

from benchmarks.servers import Server
from hack.process import free_port


@asynccontextmanager
async def with_render_route(engine: Server) -> AsyncIterator[Server]:
    """Serve the render route on a new port, and forward every other request to `engine`."""

    async def render(request: web.Request) -> web.Response:
        async with session.post("/apply-template", json=await request.json()) as upstream:
            prompt = (await upstream.json())["prompt"]
        async with session.post("/tokenize", json={"content": prompt}) as upstream:
            return web.json_response({"token_ids": (await upstream.json())["tokens"]})

    async def relay(request: web.Request) -> web.StreamResponse:
        async with session.request(request.method, request.path, data=await request.read()) as upstream:
            response = web.StreamResponse(
                status=upstream.status, headers={"content-type": upstream.content_type}
            )
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                await response.write(data)
            return response

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions/render", render), web.route("*", "/{path:.*}", relay)])
    runner, port = web.AppRunner(app), free_port()
    # Each request gets a new connection, because llama.cpp closes idle connections.
    async with ClientSession(engine.url, headers={"connection": "close"}) as session:
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port).start()
            yield replace(engine, port=port)
        finally:
            await runner.cleanup()
