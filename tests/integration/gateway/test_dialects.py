"""Anthropic's API, OpenAI's responses and Triton's protocol, each with its own client."""

import asyncio
import json
from functools import partial

import anthropic
import numpy as np
import openai
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.gateway.process import HELLO, KEY

ASKED = {"model": "chat", "messages": HELLO, "max_tokens": 8}
TRITON = "/models/triton@engines/v2"


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


MESSAGE = event("message_start", message={"model": "m"}) + event(
    "content_block_delta", index=0, delta={"type": "text_delta", "text": "message_stop"}
)
RESPONSE = event("response.created", sequence_number=0, response={"model": "m"}) + event(
    "response.output_text.delta", sequence_number=1, delta="a"
)


@pytest.fixture
async def claude(gateway):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=KEY, max_retries=0) as client:
        yield client


async def test_anthropics_headers_reach_the_engine_and_the_key_does_not(claude, engine):
    engine.script = lambda call: call.reply({"input_tokens": 3})
    await claude.beta.messages.create(**ASKED, betas=["one", "two"])
    assert (await claude.messages.count_tokens(model="chat", messages=HELLO)).input_tokens == 3
    first, second = (call.request for call in engine.calls)
    assert (first.raw_path, second.raw_path) == ("/v1/messages", "/v1/messages/count_tokens")
    assert first.headers["anthropic-version"] == claude.default_headers["anthropic-version"]
    assert first.headers["anthropic-beta"] == "one,two"
    assert KEY not in str(first.raw_headers)


async def test_errors_of_messages_have_anthropics_shape(claude, engine):
    engine.script = lambda call: call.reply({"error": {"message": "Busy"}}, status=429)
    for kind, message, asking in [
        ("rate_limit_error", "Busy", claude.messages.create(**ASKED)),
        ("not_found_error", "does not exist", claude.messages.create(**ASKED | {"model": "other"})),
        ("invalid_request_error", "runs on tgi", claude.messages.create(**ASKED | {"model": "tgi"})),
        ("api_error", "no replica", claude.messages.create(**ASKED | {"model": "down"})),
        ("authentication_error", "not valid", claude.with_options(api_key="no").messages.create(**ASKED)),
        ("not_found_error", "no route", claude.messages.batches.retrieve("any")),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=message) as raised:
            await asking
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)


@pytest.mark.parametrize(
    ("path", "stream"),
    [
        ("/v1/messages", MESSAGE + event("message_stop")),
        ("/v1/responses", RESPONSE + event("response.completed", response={"error": None})),
        ("/v1/responses", RESPONSE + event("response.incomplete", response={})),
        ("/v1/responses", RESPONSE + event("response.failed", response={"error": {"message": "No"}})),
    ],
)
async def test_a_stream_with_its_own_ending_passes_unchanged(http, engine, path, stream):
    engine.script = lambda call: call.send(stream)
    assert (await http.post(path, json=ASKED)).content == stream


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b"", "ended before"),
        (b"data: [DONE]\n\n", "ended before"),
        (event("error", error={"type": "api_error", "message": "No memory"}), "No memory"),
        (b'event: error\ndata: {"code":500,"message":"No memory"}\n\n' + event("message_stop"), "No memory"),
    ],
)
async def test_a_broken_stream_of_messages_raises(claude, engine, ending, message):
    engine.script = lambda call: call.send(MESSAGE, ending)
    with pytest.raises(anthropic.APIStatusError, match=message) as raised:
        [each async for each in await claude.messages.create(**ASKED, stream=True)]
    assert raised.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("ending", "message"),
    [(b"", "ended before"), (b'data: {"message":"No memory","type":"error"}\n\n', "No memory")],
)
async def test_a_broken_stream_of_responses_raises(client, http, engine, ending, message):
    engine.script = lambda call: call.send(RESPONSE, ending)
    with pytest.raises(openai.APIError, match=message):
        [each async for each in await client.responses.create(model="chat", input="Hi", stream=True)]
    last = (await http.post("/v1/responses", json=ASKED)).content.removeprefix(RESPONSE)
    fields = json.loads(last.removeprefix(b"event: error\ndata: "))
    assert (fields["type"], fields["sequence_number"]) == ("error", 2)
    assert message in fields["message"]


@pytest.fixture
def ask_triton(gateway):
    """Calls a method of Triton's client, which blocks, in a thread."""

    def ask(method, *arguments, **options):
        with triton.InferenceServerClient(f"{gateway.url.removeprefix('http://')}/models/triton") as client:
            return getattr(client, method)(*arguments, **options, headers={"Authorization": f"Bearer {KEY}"})

    return partial(asyncio.to_thread, ask)


async def echo_tensor(call):
    length = int(call.request.headers["Inference-Header-Content-Length"])
    header = json.dumps({"model_name": "echo", "outputs": json.loads(call.body[:length])["inputs"]}).encode()
    await call.begin(
        "application/octet-stream", headers={"Inference-Header-Content-Length": str(len(header))}
    )
    await call.send(header, call.body[length:])


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("size", [4, 1_000_000])
async def test_binary_tensors_pass_both_ways(ask_triton, engine, size, compression):
    engine.script, numbers = echo_tensor, np.arange(size, dtype=np.float32)
    tensor = triton.InferInput("x", [size], "FP32").set_data_from_numpy(numbers)
    result = await ask_triton(
        "infer",
        "echo",
        [tensor],
        model_version="2",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert np.array_equal(result.as_numpy("x"), numbers)
    assert engine.calls[0].request.raw_path == "/v2/models/echo/versions/2/infer"
    assert KEY not in str(engine.calls[0].request.raw_headers)


async def test_tritons_health_and_metadata(ask_triton, engine):
    engine.script = lambda call: call.reply(b"")
    assert await ask_triton("is_server_live")
    assert await ask_triton("is_server_ready")
    assert await ask_triton("is_model_ready", "echo")
    engine.script = lambda call: call.reply(b"", status=400)
    assert not await ask_triton("is_model_ready", "echo")
    engine.script = lambda call: call.reply({"path": call.request.path})
    assert await ask_triton("get_server_metadata") == {"path": "/v2"}
    assert await ask_triton("get_model_metadata", "echo") == {"path": "/v2/models/echo"}
    assert await ask_triton("get_model_config", "echo") == {"path": "/v2/models/echo/config"}
    assert [call.request.method for call in engine.calls] == ["GET"] * 7


@pytest.mark.parametrize(
    "call",
    [
        ("load_model", "echo"),
        ("unload_model", "echo"),
        ("get_model_repository_index",),
        ("register_system_shared_memory", "region", "/key", 8),
        ("unregister_cuda_shared_memory",),
        ("get_system_shared_memory_status",),
        ("update_log_settings", {"log_verbose_level": 1}),
        ("update_trace_settings", "echo", {"trace_level": ["OFF"]}),
        ("get_trace_settings",),
        ("get_inference_statistics",),
    ],
    ids=lambda call: call[0],
)
async def test_tritons_admin_routes_are_out_of_reach(ask_triton, engine, call):
    with pytest.raises(InferenceServerException, match=r"^\[404\] There is no route"):
        await ask_triton(*call)
    assert not engine.calls


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, {"error": "Request for unknown model: 'x' is not found"}, r"^\[404\] Request for unknown"),
        (501, {"error": "No decoupled models"}, r"^\[501\] No decoupled models$"),
        (404, {"detail": "Not Found"}, r"^\[400\] .* needs an endpoint with a Triton model repository"),
    ],
)
async def test_errors_have_tritons_shape(ask_triton, engine, status, body, message):
    engine.script = lambda call: call.reply(body, status)
    with pytest.raises(InferenceServerException, match=message):
        await ask_triton("get_model_metadata", "x")


async def test_tritons_routes_need_a_key_and_tritons_engine(gateway, http, engine):
    async with gateway.http() as keyless, gateway.http("lab-key") as other:
        assert (await keyless.get(f"{TRITON}/health/live")).status_code == 401
        assert (await other.get(f"{TRITON}/health/live")).status_code == 404
    assert "runs on vllm" in (await http.get("/models/chat/v2")).json()["error"]
    assert not engine.calls


async def test_a_generated_stream_ends_with_its_body_or_in_an_error(gateway, http, engine):
    word, sent = b'data: {"model_name":"m","text_output":"a"}\n\n', b'{"text_input":"Hi","model":1,"model":2}'
    generate = partial(http.post, f"{TRITON}/models/m/generate_stream", content=sent)
    engine.script = lambda call: call.send(word, word)
    assert (await generate()).content == word * 2
    assert engine.calls[0].body == sent

    failure = b'data: {"error":"No memory"}\n\n'
    engine.script = lambda call: call.send(word, failure)
    assert (await generate()).content == word + failure
    engine.script = lambda call: call.reply(failure, status=400)
    assert (await generate()).json() == {"error": "No memory"}

    async def cut(call):
        await call.send(word)
        call.hang_up()

    engine.script = cut
    assert (await generate()).content.startswith(word + b'data: {"error":"The stream ended before')
    route = "/v2/models/{model}/generate_stream"
    assert await gateway.metric("requests_total", route=route, code="502") == 1
