"""Real llama.cpp behind the gateway, for what a scripted engine cannot show: that generation stops."""

import asyncio
import subprocess

import httpx
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from hack import models
from hack.process import free_port
from hack.tools import tool
from tests.support.gateway.process import KEY, running_gateway, until
from tests.support.gateway.tgi_clients import COUNTING, check_inference_client, check_text_generation

QUESTION = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
# Takes far longer than a test waits, unless it is cancelled.
ENDLESS = {**QUESTION, "max_tokens": 1_000_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
async def llamacpp():
    port = free_port()
    command = [tool("llama-server"), "--model", models.directory() / models.GGUF_F32]
    command += ["--port", str(port), "--ctx-size", "512", "--context-shift", "--parallel", "1"]
    command += ["--threads", "1", "--log-disable"]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            await until(lambda: healthy(http))
            yield process, http
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.fixture
def gateway(llamacpp, tmp_path):
    routes = tmp_path / "routes.yaml"
    routes.write_text(f'routes: [{{name: smol, engine: llamacpp, backends: ["{llamacpp[1].base_url}"]}}]')
    with running_gateway(tmp_path, "--routes", routes, ROUNDHOUSE_API_KEY=KEY) as gateway:
        yield gateway


@pytest.fixture
async def client(gateway):
    async with gateway.openai(KEY) as client:
        yield client


async def healthy(http):
    try:
        return (await http.get("/health")).is_success
    except httpx.ConnectError:
        return False


async def generating_becomes(wanted, http):
    async with asyncio.timeout(60):
        # Ask seldom, because llama.cpp looks for a closed connection only after a quiet second.
        while (await http.get("/slots")).json()[0]["is_processing"] != wanted:  # noqa: ASYNC110
            await asyncio.sleep(1.5)


async def test_responses_and_errors(client):
    whole = await client.chat.completions.create(**QUESTION, temperature=0)
    stream = await client.chat.completions.create(**QUESTION, temperature=0, stream=True)
    assert "Paris" in whole.choices[0].message.content
    assert "Paris" in "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    with pytest.raises(openai.BadRequestError, match="context size"):
        await client.chat.completions.create(model="smol", messages=QUESTION["messages"] * 200)


async def test_generation_stops_when_the_client_leaves(client, llamacpp):
    _, http = llamacpp
    async with await client.chat.completions.create(**ENDLESS, stream=True) as stream:
        await anext(stream)
        await generating_becomes(True, http)
    await generating_becomes(False, http)

    asking = asyncio.create_task(client.chat.completions.create(**ENDLESS))
    await generating_becomes(True, http)
    asking.cancel()
    await generating_becomes(False, http)


async def test_a_killed_engines_stream_ends_in_an_error(client, llamacpp):
    stream = await client.chat.completions.create(**ENDLESS, stream=True)
    await anext(stream)
    llamacpp[0].kill()
    with pytest.raises(openai.APIError, match="ended before"):
        [chunk async for chunk in stream]


@pytest.mark.slow
async def test_tgis_clients(gateway):
    """This generates for a long time. `make test` runs the same checks in tests/e2e/test_conformance.py."""
    url = f"{gateway.url}/models/smol"
    check_text_generation(url, KEY)
    check_inference_client(url, KEY)


async def test_a_tgi_request_is_refused_or_ended_by_the_gateway(gateway, llamacpp):
    url = f"{gateway.url}/models/smol"
    with pytest.raises(ValidationError, match="`truncate`"):
        InferenceClient(url, token=KEY).text_generation(COUNTING, truncate=2, stream=True)

    # The gateway ends this request at the stop sequence, and the engine must notice.
    async with gateway.http(KEY) as http:
        body = {"inputs": "1, 2, 3,", "parameters": {"max_new_tokens": 1_000_000, "stop": ["6"]}}
        response = await http.post("/models/smol/generate", json=body)
    assert (response.json(), response.headers["x-prompt-tokens"]) == ({"generated_text": " 4, 5, 6"}, "8")
    await generating_becomes(False, llamacpp[1])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_tokens_are_counted_as_the_engine_counts_them(llamacpp, gateway, path, stream):
    body = QUESTION | {"temperature": 0, "max_tokens": 5}
    usage = (await llamacpp[1].post("/v1/chat/completions", json=body)).json()["usage"]
    if path == "/v1/responses":
        body = {"model": "smol", "input": QUESTION["messages"], "temperature": 0, "max_output_tokens": 5}
    async with gateway.http(KEY) as http:
        assert (await http.post(path, json=body | {"stream": stream})).status_code == 200
    await gateway.metric_reaches(5, "tokens_total", kind="completion")
    assert await gateway.metric("tokens_total", kind="prompt") == usage["prompt_tokens"]
