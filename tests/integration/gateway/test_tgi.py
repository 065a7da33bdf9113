"""TGI's routes through the gateway as a process, with faults that a real engine cannot give on cue."""

import asyncio
import json

import pytest

from tests.support.engines.scripted_engine import DONE, never_answer, token
from tests.support.gateway.process import until

ASKED = {"inputs": "Hi", "parameters": {"max_new_tokens": 9, "details": True}}


async def stream_completion(call):
    await call.send(token("Hello"), token(" there", "length"), DONE)


def events_of(response):
    return [json.loads(line[5:]) for line in response.text.splitlines() if line]


def outcome(response):
    return response.status_code, response.json()["error_type"]


@pytest.fixture(autouse=True)
def _completing(engines):
    for engine in engines:
        engine.script = stream_completion


async def test_each_route_has_its_shape(http, engine):
    whole = await http.post("/models/chat/generate", json=ASKED)
    assert (whole.json()["generated_text"], whole.headers["x-generated-tokens"]) == ("Hello there", "2")
    for path in ("/models/chat", "/models/org/chat/"):
        assert [each["generated_text"] for each in (await http.post(path, json=ASKED)).json()] == [
            "HiHello there"
        ]
    for path in ("/models/chat/", "/models/chat/generate_stream"):
        events = events_of(await http.post(path, json=ASKED | {"stream": True}))
        assert [each["token"]["text"] for each in events] == ["Hello", " there"]
    assert {(call.request.path, call.json["model"]) for call in engine.calls} == {
        ("/v1/completions", "served")
    }


async def test_lmis_lines_of_json(http, engine):
    async def script(call):
        await call.begin("application/jsonlines")
        await call.send(token("a")[6:-1], token("b", "stop")[6:-1])

    engine.script = script
    assert (await http.post("/models/lmi/generate", json=ASKED)).json()["generated_text"] == "ab"
    assert engine.calls[0].request.path == "/invocations"


async def test_the_host_names_the_model_within_the_keys_reach(gateway, http):
    assert (await http.post("/", json=ASKED, headers={"Host": "chat.default.svc:80"})).status_code == 200
    assert "<title>Roundhouse" in (await http.get("/", headers={"Host": "chat"})).text
    async with gateway.http("lab-key") as lab, gateway.http() as keyless:
        for client, expected in ((lab, (404, "model_not_found")), (keyless, (401, "invalid_api_key"))):
            assert outcome(await client.post("/generate", json=ASKED, headers={"Host": "chat"})) == expected
        assert (await lab.get("/info", headers={"Host": "private"})).json()["model_id"] == "private"


async def test_an_open_model_needs_no_key(start_gateway, engines):
    async with start_gateway("--open-model", "chat@default").http() as http:
        assert (await http.post("/generate", json=ASKED, headers={"Host": "chat"})).status_code == 200
        assert (await http.post("/generate", json=ASKED, headers={"Host": "trio"})).status_code == 401


async def test_info_and_health(http, engine):
    info = (await http.get("/models/narrow/info")).json()
    assert (info["model_id"], info["max_input_tokens"], info["max_stop_sequences"]) == ("org/narrow", 99, 1)
    engine.script = lambda call: call.reply(b"")
    healthy = await http.get("/models/limping/health")
    assert (healthy.status_code, healthy.content) == (200, b"")
    engine.script = lambda call: call.reply({}, 500)
    for name in ("chat", "down"):
        assert outcome(await http.get(f"/models/{name}/health")) == (503, "healthcheck")


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
async def test_refusals(http, engine, path):
    url = f"/models/chat{path}"
    unhonoured = await http.post(url, json={"inputs": "Hi", "parameters": {"typical_p": 0.5}})
    assert outcome(unhonoured) == (422, "validation")
    assert "`typical_p`" in unhonoured.json()["error"]
    assert outcome(await http.post(url, content=b"{")) == (400, "validation")
    assert not engine.calls
    for status, expected in (
        (400, (422, "validation")),
        (429, (429, "overloaded")),
        (500, (424, "generation")),
    ):
        engine.script = lambda call, status=status: call.reply({"error": {"message": "Because"}}, status)
        response = await http.post(url, json=ASKED)
        assert (outcome(response), response.json()["error"][-7:]) == (expected, "Because")


@pytest.mark.parametrize(
    ("ending", "whole", "streamed"),
    [
        (b"", (500, "incomplete_generation"), "incomplete_generation_stream"),
        (b'data: {"choices": 3}\n\n', (500, "incomplete_generation"), "incomplete_generation_stream"),
        (b'data: {"error": {"message": "Out of memory"}}\n\n' + DONE, (424, "generation"), "generation"),
    ],
)
async def test_a_broken_response(gateway, http, engine, ending, whole, streamed):
    engine.script = lambda call: call.send(token("Hello"), ending)
    before = await gateway.metric("backend_failures_total", reason="broken_answer")
    assert outcome(await http.post("/models/chat/generate", json=ASKED)) == whole
    first, last = events_of(await http.post("/models/chat/generate_stream", json=ASKED))
    assert (first["token"]["text"], last["error_type"]) == ("Hello", streamed)
    await gateway.metric_reaches(before + 2, "backend_failures_total", reason="broken_answer")


async def test_a_request_without_a_response_is_sent_once_more(http, engine):
    async def script(call):
        call.hang_up() if len(engine.calls) == 1 else await stream_completion(call)

    engine.script = script
    assert (await http.post("/models/chat/generate", json=ASKED)).json()["generated_text"] == "Hello there"
    assert len(engine.calls) == 2


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
async def test_a_stop_sequence_or_a_client_that_leaves_ends_the_engines_work(gateway, http, engine, path):
    async def script(call):
        await call.send(token("Hello"))
        await never_answer(call)

    engine.script = script
    stopped = await http.post(f"/models/chat{path}", json={"inputs": "Hi", "parameters": {"stop": ["ll"]}})
    assert '"generated_text":"Hell"' in stopped.text
    await until(engine.calls[0].abandoned.is_set)

    before = await gateway.metric("requests_total", route=path, code="499")
    asking = asyncio.create_task(http.post(f"/models/chat{path}", json=ASKED))
    await until(lambda: len(engine.calls) == 2)
    asking.cancel()
    await until(engine.calls[1].abandoned.is_set)
    await gateway.metric_reaches(before + 1, "requests_total", route=path, code="499")


async def test_a_full_replica_gets_no_more_on_any_route(http, engines):
    release = asyncio.Event()

    async def script(call):
        if call.request.method == "POST":
            await release.wait()
        await stream_completion(call)

    first, second, _ = engines
    first.script = second.script = script
    held = [asyncio.create_task(http.post("/models/narrow/generate", json=ASKED)) for _ in range(2)]
    await until(lambda: first.calls and second.calls)
    tgi = await http.post("/models/narrow/generate", json=ASKED)
    chat = await http.post("/v1/chat/completions", json={"model": "narrow"})
    assert (outcome(tgi), tgi.headers["Retry-After"]) == ((429, "overloaded"), "1")
    assert (chat.status_code, chat.json()["error"]["code"]) == (429, "model_overloaded")
    assert (await http.get("/models/narrow/health")).status_code == 200
    release.set()
    assert [each.status_code for each in await asyncio.gather(*held)] == [200, 200]
    assert (await http.post("/models/narrow/generate", json=ASKED)).status_code == 200


async def test_tgi_itself_is_passed_through(http, engine):
    sent = b'{"inputs": "Hi",  "parameters": {"watermark": true}}'
    engine.script = lambda call: call.reply(b'[{"generated_text": "x"}]', headers={"x-queue-time": "3"})
    whole = await http.post("/models/tgi", content=sent)
    assert (whole.content, whole.headers["x-queue-time"]) == (b'[{"generated_text": "x"}]', "3")
    await http.get("/models/tgi/info")
    assert [(call.request.path, call.body) for call in engine.calls] == [("/", sent), ("/info", b"")]

    error = {"error": "Input validation error: no", "error_type": "validation"}
    engine.script = lambda call: call.reply(error, 422)
    assert (await http.post("/models/tgi/generate", content=sent)).json() == error

    first, last = ({"token": {"text": '"generated_text":"'}, "generated_text": text} for text in (None, "x"))
    for events, ending in (([first, last], last), ([first, error], error), ([first], None)):
        data = [b"data:" + json.dumps(each).encode() + b"\n\n" for each in events]
        engine.script = lambda call, data=data: call.send(*data)
        got = events_of(await http.post("/models/tgi/generate_stream", content=sent))
        assert got == [first, ending] if ending else got[1]["error_type"] == "incomplete_generation_stream"
