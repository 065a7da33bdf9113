"""Real llama.cpp behind the gateway, for what a scripted engine cannot show: that generation stops, and
how tokens are counted.
"""

import asyncio

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from hack import builders, models
from hack.images import IMAGES
from tests.support.engines.llamacpp_process import running_llamacpp
from tests.support.gateway.process import KEY, running_gateway
from tests.support.gateway.tgi_clients import COUNTING, check_inference_client, check_text_generation

QUESTION = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
# Takes far longer than a test waits, unless it is cancelled.
ENDLESS = {**QUESTION, "max_tokens": 1_000_000, "extra_body": {"ignore_eos": True}}
INPUT_LIMIT = "{maxInputTokens: 40, enforceMaxInputTokens: true}"
TOO_LONG = "Input validation error: `inputs` must have less than 40 tokens. Given: 41"


def gateway_before(engine, folder, limits="{}"):
    routes = folder / "routes.yaml"
    route = f'{{name: smol, engine: llamacpp, backends: ["{engine.base_url}"], limits: {limits}}}'
    routes.write_text(f"routes: [{route}]")
    return running_gateway(folder, "--routes", routes, ROUNDHOUSE_API_KEY=KEY)


@pytest.fixture
async def llamacpp():
    async with running_llamacpp(models.GGUF_F32, "--context-shift") as running:
        yield running


@pytest.fixture
def gateway(llamacpp, tmp_path):
    with gateway_before(llamacpp[1], tmp_path) as gateway:
        yield gateway


@pytest.fixture
async def client(gateway):
    async with gateway.openai(KEY) as client:
        yield client


async def generating_becomes(wanted, http):
    async with asyncio.timeout(60):
        # Ask seldom, because llama.cpp looks for a closed connection only after a quiet second.
        while (await http.get("/slots")).json()[0]["is_processing"] != wanted:  # noqa: ASYNC110
            await asyncio.sleep(1.5)


async def test_responses_and_errors(client, gateway):
    whole = await client.chat.completions.create(**QUESTION, temperature=0)
    stream = await client.chat.completions.create(**QUESTION, temperature=0, stream=True)
    assert "Paris" in whole.choices[0].message.content
    assert "Paris" in "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    with pytest.raises(openai.BadRequestError, match="context size"):
        await client.chat.completions.create(model="smol", messages=QUESTION["messages"] * 200)
    async with gateway.http(KEY) as http:
        too_long = await http.post("/v1/messages", json=QUESTION | {"messages": QUESTION["messages"] * 200})
    assert (too_long.status_code, too_long.json()["error"]["type"]) == (400, "invalid_request_error")
    assert "context size" in too_long.text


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


async def test_the_input_limit_holds_to_the_token_on_every_route(tmp_path):
    def requests(tokens):
        """Return a path and a body for each way of sending a prompt of this many tokens."""
        text, ids = " word" * tokens, [28] * tokens
        messages = [{"role": "user", "content": "Hi" + " word" * (tokens - tokens_of_greeting)}]
        prompts = (text, ["Hi", text], ids, [[28], ids])
        return [
            ("/generate", {"inputs": text, "parameters": {"max_new_tokens": 1}}),
            *(("/v1/completions", {"prompt": prompt, "max_tokens": 1}) for prompt in prompts),
            ("/v1/chat/completions", {"messages": messages, "max_tokens": 1, "stream": True}),
            ("/v1/messages", {"messages": messages, "max_tokens": 1}),
            ("/v1/responses", {"input": messages, "max_output_tokens": 1}),
        ]

    # Of the tests' two builds, only this one can count a request to /v1/responses.
    program = builders.programs_of(IMAGES["llamacpp-rpc"]) / "llama-server"
    async with running_llamacpp(models.GGUF_F32, program=program) as (_, engine):
        greeting = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        usage = (await engine.post("/v1/chat/completions", json=greeting)).json()["usage"]
        tokens_of_greeting = usage["prompt_tokens"]
        with gateway_before(engine, tmp_path, INPUT_LIMIT) as gateway:
            async with gateway.http(KEY) as http:
                for path, body in requests(40):
                    assert (await http.post(f"/models/smol{path}", json=body)).status_code == 200, body
                for path, body in requests(41):
                    refused = await http.post(f"/models/smol{path}", json=body)
                    assert (refused.status_code, TOO_LONG in refused.text) == (422, True), body


async def test_an_embeddings_special_tokens_count_against_the_input_limit(tmp_path):
    async with running_llamacpp(models.EMBEDDER_GGUF, "--embeddings") as (_, engine):
        with gateway_before(engine, tmp_path, INPUT_LIMIT) as gateway:
            async with gateway.openai(KEY) as client:
                answer = await client.embeddings.create(model="smol", input="word " * 38)
                assert answer.usage.prompt_tokens == 40
                with pytest.raises(openai.UnprocessableEntityError, match=TOO_LONG):
                    await client.embeddings.create(model="smol", input=["Hi", "word " * 39])
