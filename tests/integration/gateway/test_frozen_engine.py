"""Real llama.cpp, frozen by SIGSTOP beside a healthy replica."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack

import pytest

from hack import models
from tests.support.engines.llamacpp_process import running_llamacpp
from tests.support.gateway.process import KEY, running_gateway
from tests.support.gateway.silence import QUICK_SILENCE

ENDLESS = {"model": "first", "prompt": "1, 2,", "stream": True, "max_tokens": 1_000_000, "ignore_eos": True}
ROUTES = """
routes:
  - {{name: pair, engine: llamacpp, backends: ["{first}", "{second}"]}}
  - {{name: first, engine: llamacpp, backends: ["{first}"]}}
"""


@pytest.mark.parametrize(
    ("constants", "requests", "seconds_apart"),
    [(QUICK_SILENCE, 16, 0.05), pytest.param({}, 40, 0.5, marks=pytest.mark.slow)],
    ids=["shortened", "real"],
)
async def test_waiting_requests_move_and_begun_streams_fail(tmp_path, constants, requests, seconds_apart):
    async def answer_seconds(model, number):
        await asyncio.sleep(number * seconds_apart)
        sent_at = time.monotonic()
        body = {"model": model, "prompt": f"{number},", "max_tokens": 1}
        response = await http.post("/v1/completions", json=body)
        assert response.json()["usage"]["completion_tokens"] == 1
        return time.monotonic() - sent_at

    async def failure_seconds(pieces):
        frozen_at = time.monotonic()
        *_, last_piece = [piece async for piece in pieces]
        assert b"The engine stopped answering" in last_piece
        return time.monotonic() - frozen_at

    async with AsyncExitStack() as stack:
        frozen, first = await stack.enter_async_context(running_llamacpp(models.GGUF_F32, "--context-shift"))
        _, second = await stack.enter_async_context(running_llamacpp(models.GGUF_F32))
        routes = tmp_path / "routes.yaml"
        routes.write_text(ROUTES.format(first=first.base_url, second=second.base_url))
        gateway = stack.enter_context(
            running_gateway(tmp_path, "--routes", routes, constants=constants, ROUNDHOUSE_API_KEY=KEY)
        )
        http = await stack.enter_async_context(gateway.http(KEY))
        stream = await stack.enter_async_context(http.stream("POST", "/v1/completions", json=ENDLESS))

        frozen.send_signal(signal.SIGSTOP)
        answers = [answer_seconds("pair", number) for number in range(requests)]
        broke_after, *served_after = await asyncio.gather(failure_seconds(stream.aiter_raw()), *answers)
        assert await gateway.metric("backend_failures_total", model="pair@default") > 0

        frozen.send_signal(signal.SIGCONT)
        await answer_seconds("first", 0)
    print(f"served after at most {max(served_after):.1f} s; the stream failed after {broke_after:.1f} s")
    if not constants:  # These are the documented timeouts, and no measure of speed.
        assert max(served_after) < 15
        assert broke_after < 60
