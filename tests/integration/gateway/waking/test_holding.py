"""Requests that wait for a replica."""

import asyncio
import json
import os
import signal
from dataclasses import replace

import aiohttp
import anthropic
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import TextGenerationError

from hack import wheels
from tests.support.engines.scripted_engine import DONE, ScriptedEngine, answer_well, refusing_socket, token
from tests.support.gateway.objects import probed, starting, stopping
from tests.support.gateway.process import HELLO, KEY, until

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def statuses(tasks):
    return [answer.status_code for answer in await asyncio.gather(*tasks)]


def posts(engine):
    return [call for call in engine.calls if call.request.method == "POST"]


def behind_health(engine):
    """Like llama.cpp, which listens while it loads. Returns what ends the load."""
    loaded = asyncio.Event()

    async def script(call):
        if not loaded.is_set():
            await call.reply({"error": "Loading model"}, 503)
        else:
            await (call.reply({}) if call.request.method == "GET" else answer_well(call))

    engine.script = script
    return loaded


async def test_200_requests_at_once_are_one_demand_and_all_answered(stage, engine):
    async with (
        stage.demand() as demand,
        aiohttp.ClientSession(
            stage.gateway.url, headers={"x-api-key": KEY}, connector=aiohttp.TCPConnector(limit=0)
        ) as session,
    ):

        async def ask():
            async with session.post("/v1/completions", json={"model": stage.name}) as answer:
                return (await answer.json())["choices"][0]["text"]

        tasks = asyncio.gather(*(ask() for _ in range(200)))
        assert "idleSeconds" not in await demand.reaches(waiting=200)
        stage.put(stage.pod())
        assert await tasks == ["Hello there"] * 200
        assert "idleSeconds" in await demand.reaches(waiting=0, inFlight=0)
    assert next(each for each in demand if not each.get("waiting"))["inFlight"] == len(engine.calls) == 200
    await stage.reaches(200, "holds_total", outcome="released")
    await stage.reaches(200, "hold_duration_seconds_count")


async def test_a_backlog_passes_a_request_limit_in_order_and_later_ones_are_shed(stage, engine, http):
    turns = asyncio.Semaphore(0)

    async def script(call):
        await turns.acquire()
        await answer_well(call)

    engine.script = script
    tasks = await stage.hold(http, 4)
    stage.put(stage.pod(most=1))
    await stage.reaches(3, "requests_held")
    tasks.append(stage.ask(http, n=4))
    await stage.reaches(4, "requests_held")
    for _ in range(3):
        turns.release()
    await stage.reaches(1, "requests_held")
    assert (await stage.ask(http)).json()["error"]["code"] == "model_overloaded"
    for _ in range(2):
        turns.release()
    assert await statuses(tasks) == [200] * 5
    assert [call.json["n"] for call in engine.calls] == [0, 1, 2, 3, 4]


async def test_an_engines_own_429_puts_a_held_request_back(stage, engine, http):
    engine.script = lambda call: answer_well(call) if len(engine.calls) == 2 else call.reply({}, 429)
    tasks = await stage.hold(http, 1)
    stage.put(stage.pod())
    assert await statuses(tasks) == [200]
    assert (await stage.ask(http)).status_code == 429


async def test_a_client_that_gives_up_leaves_no_demand_and_reaches_no_engine(stage, engine, http):
    async with stage.demand() as demand:
        first, second = await stage.hold(http, 2)
        first.cancel()
        await demand.reaches(waiting=1)
        second.cancel()
        assert await demand.reaches(waiting=0) == {}
    stage.put(stage.pod())
    assert (await stage.ask(http)).status_code == 200
    assert len(engine.calls) == 1
    await stage.reaches(2, "holds_total", outcome="client_left")


async def test_at_the_wake_timeout_the_answer_is_503_with_the_diagnosis(stage, http):
    waiting = {"type": "Progressing", "status": "True", "reason": "WaitingForDevices", "message": "In line."}
    await stage.report("Waiting", [waiting], scaling={"wakeTimeout": "100ms"})
    answer = await stage.ask(http)
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "5")
    assert "scaling.wakeTimeout" in answer.text
    assert "WaitingForDevices: In line." in answer.text


@pytest.mark.parametrize("cause", ["HostOutOfMemory: Raise", "spec.replicas is 0", "was deleted"])
async def test_those_held_fail_as_soon_as_waiting_is_useless(stage, http, cause):
    tasks = await stage.hold(http, 2)
    if "deleted" in cause:
        stage.delete()
    else:
        await (stage.report(replicas=0) if "replicas" in cause else stage.fail())
    for answer in await asyncio.gather(*tasks):
        assert (answer.status_code, answer.headers["X-Should-Retry"]) == (503, "false")
        assert cause in answer.text


async def test_a_request_for_an_adapter_fails_when_that_is_removed(stage, http):
    await stage.report(adapters=[{"name": "sql", "model": "org/sql"}])
    [task] = await stage.hold(http, 1, model="sql")
    await stage.report(adapters=[])
    assert "It was deleted" in (await task).text


async def test_a_replica_that_refused_is_tried_again(stage, http):
    with refusing_socket() as bound:
        stage.put(stage.pod(port=bound.getsockname()[1]))
        await stage.reaches(1, "backends")
        tasks = await stage.hold(http, 2)
        async with ScriptedEngine().serving(bound):
            assert await statuses(tasks) == [200, 200]
    await stage.reaches(2, "backend_failures_total", reason="unreachable")


async def test_a_request_outlives_the_only_replica_and_waits_out_its_reload(stage, engine, http):
    async def crash(call):
        call.reset()

    engine.script = crash
    stage.put(probed(stage.pod()))
    await stage.reaches(1, "backends")
    task = stage.ask(http)
    await stage.reaches(1, "requests_held")
    loaded, before = behind_health(engine), len(engine.calls)
    await until(lambda: len(engine.calls) > before)
    assert len(posts(engine)) == 1
    loaded.set()
    assert await statuses([task]) == [200]
    assert len(posts(engine)) == 2


async def test_a_request_that_crashes_the_next_replica_too_is_not_sent_again(stage, engine, http):
    async def crash(call):
        call.reset()
        stage.put(stopping(stage.pod(len(engine.calls))))
        stage.put(stage.pod(len(engine.calls) + 1))

    engine.script = crash
    stage.put(stage.pod())
    assert (await stage.ask(http)).json()["error"]["code"] == "engine_disconnected"
    assert len(engine.calls) == 2


async def test_a_starting_pod_serves_before_the_kubelet_says_so_until_it_restarts(stage, engine, http):
    loaded = behind_health(engine)
    stage.put(stage.pod(make=starting))
    tasks = await stage.hold(http, 2)
    await until(lambda: len(engine.calls) > 2)
    assert {call.request.path for call in engine.calls} == {"/health"}
    loaded.set()
    assert await statuses([*tasks, stage.ask(http)]) == [200] * 3

    stage.put(stage.pod(make=starting, restarts=1))
    await stage.reaches(0, "backends")
    assert await statuses([stage.ask(http)]) == [200]
    stage.put(stopping(stage.pod(make=starting, restarts=1)))
    await stage.reaches(0, "backends")


async def test_neither_a_pod_that_the_kubelet_has_failed_nor_a_worker_is_asked(stage, engine, http):
    behind_health(engine).set()
    stage.put(probed(stage.pod()))
    await stage.reaches(1, "backends")
    stage.put(stage.pod(make=starting))
    worker = stage.pod(2)
    worker["metadata"]["labels"]["roundhouse.dev/role"] = "worker"
    stage.put(worker)
    await stage.reaches(0, "backends")
    await stage.report(scaling={"wakeTimeout": "200ms"})
    assert await statuses([stage.ask(http)]) == [503]
    assert not engine.calls


async def test_health_and_metadata_neither_wake_a_model_nor_keep_it_awake(stage, engine, http):
    base = f"/models/{stage.name}"
    async with stage.demand() as demand:
        assert (await http.get(f"{base}/health")).status_code == 200
        assert "It is asleep" in (await http.get(f"{base}/info")).text
        await stage.fail()
        assert (await http.get(f"{base}/health")).status_code == 503
        behind_health(engine).set()
        stage.put(stage.pod())
        await stage.reaches(1, "backends")
        assert await statuses([http.get(f"{base}/health"), http.get(f"{base}/info")]) == [200, 200]
    assert not demand
    assert (await stage.entry())["idleSeconds"] is None


async def test_one_model_cannot_take_every_place_or_byte(stage, start_gateway):
    limits = "--max-held-requests", 6, "--max-body-bytes", 1000, "--body-budget-bytes", 4000
    stage = replace(stage, gateway=await start_gateway(*limits))
    other = replace(stage, name=f"other-{stage.name}")
    await other.report()
    async with stage.gateway.http(KEY) as http:
        tasks = await stage.hold(http, 3)
        refused = await stage.ask(http)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
        assert "6 held requests" in refused.text
        tasks += await other.hold(http, 2)
        for each in (stage, other):
            each.put(each.pod())
        assert await statuses(tasks) == [200] * 5
        await stage.reaches(1, "holds_total", outcome="queue_full")

        for each in (stage, other):
            each.put(stopping(each.pod()))
            await each.reaches(0, "backends")
        tasks = await stage.hold(http, 2, prompt="a" * 900) + await other.hold(http, 1, prompt="a" * 900)
        assert "4000 bytes" in (await stage.ask(http)).text
        other.delete()
        await stage.fail()
        assert await statuses(tasks) == [503] * 3


@pytest.mark.slow
async def test_a_stopping_gateway_reports_and_dispatches_until_it_is_empty(stage, start_gateway):
    stage = replace(stage, gateway=await start_gateway())
    async with stage.gateway.http(KEY) as http, stage.demand() as demand:
        tasks = await stage.hold(http, 2)
        stage.gateway.process.send_signal(signal.SIGTERM)

        async def has_stopped_accepting():
            try:
                async with stage.gateway.connection():
                    return False
            except ConnectionError:
                return True

        await until(has_stopped_accepting)
        await demand.reaches(waiting=2)
        stage.put(stage.pod())
        assert await statuses(tasks) == [200, 200]
        await demand.reading
        assert demand[-1].keys() == {"idleSeconds"}
        assert await stage.gateway.exit_code() == 0


@pytest.mark.slow
async def test_a_gateway_that_cannot_wait_tells_those_held_to_ask_again(stage, start_gateway):
    stage = replace(stage, gateway=await start_gateway())
    async with stage.gateway.http(KEY) as http, stage.demand() as demand:
        [task] = await stage.hold(http, 1)
        stage.gateway.process.send_signal(signal.SIGTERM)
        await until(lambda: "Stopping" in stage.gateway.log)
        stage.gateway.process.send_signal(signal.SIGTERM)
        answer = await task
        assert (answer.json()["error"]["code"], answer.headers["Retry-After"]) == ("gateway_stopping", "1")
        await demand.reading
        assert demand[-1] == {}
        assert await stage.gateway.exit_code() == 0


TEXT_GENERATION = """
import os, sys
from text_generation import Client
client = Client(sys.argv[1], headers={"x-api-key": os.environ["KEY"]}, timeout=120)
try:
    print(list(client.generate_stream("Hi"))[-1].generated_text, end="")
except Exception as error:
    print(type(error).__module__, error)
"""


def named_event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


async def stream_in_any_dialect(call):
    if call.request.path == "/v1/messages":
        delta = {"type": "text_delta", "text": "Hello"}
        await call.send(named_event("content_block_delta", index=0, delta=delta), named_event("message_stop"))
    elif call.request.path == "/v1/responses":
        delta = named_event("response.output_text.delta", delta="Hello")
        await call.send(delta, named_event("response.completed", response={}))
    elif call.json.get("stream"):
        await call.send(token("Hello", "length"), DONE)
    else:
        await answer_well(call)


async def streamed_by_each_client(stage):
    """Each one's text, or the error that it raised."""
    url, name = stage.gateway.url, stage.name

    async def chat():
        async with stage.gateway.openai(KEY) as client:
            stream = await client.chat.completions.create(model=name, messages=HELLO, stream=True)
            return "".join([each.choices[0].delta.content async for each in stream])

    async def responses():
        async with stage.gateway.openai(KEY) as client:
            stream = await client.responses.create(model=name, input="Hi", stream=True)
            return "".join([each.delta async for each in stream if each.type.endswith("delta")])

    async def messages():
        async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY, max_retries=0) as client:
            stream = await client.messages.create(model=name, max_tokens=1, messages=HELLO, stream=True)
            return "".join([each.delta.text async for each in stream if each.type.endswith("delta")])

    def hub():
        return "".join(InferenceClient(f"{url}/models/{name}", token=KEY).text_generation("Hi", stream=True))

    async def text_generation():
        process = await asyncio.create_subprocess_exec(
            *(wheels.tgi_client_python(), "-c", TEXT_GENERATION, f"{url}/models/{name}"),
            env=os.environ | {"KEY": KEY, "no_proxy": "*"},
            stdout=asyncio.subprocess.PIPE,
        )
        return (await process.communicate())[0].decode()

    clients = chat(), responses(), messages(), asyncio.to_thread(hub), text_generation()
    return await asyncio.gather(*clients, return_exceptions=True)


@pytest.mark.slow
async def test_real_clients_read_answers_and_errors_after_keep_alive_comments(stage, engine, http):
    engine.script = stream_in_any_dialect
    doomed = replace(stage, name=f"doomed-{stage.name}")
    await doomed.report()
    served, failed = (asyncio.create_task(streamed_by_each_client(each)) for each in (stage, doomed))
    whole = doomed.ask(http)
    await stage.reaches(5, "requests_held")
    await doomed.reaches(6, "requests_held")

    # It comes last, so all the others have had their comment when it has.
    async with http.stream("POST", "/v1/completions", json={"model": stage.name, "stream": True}) as raw:
        assert raw.headers["Content-Type"].startswith("text/event-stream")
        stage.put(stage.pod())
        await doomed.fail()
        assert await raw.aread() == b": waiting for the model\n\n" + token("Hello", "length") + DONE

    assert await served == ["Hello"] * 5
    *raised, printed = errors = await failed
    kinds = openai.APIError, openai.APIError, anthropic.APIStatusError, TextGenerationError
    assert all(isinstance(error, kind) for error, kind in zip(raised, kinds, strict=True)), raised
    assert not isinstance(raised[0], openai.APIStatusError)  # it came as an event
    assert printed.startswith("text_generation.errors")
    assert all("HostOutOfMemory" in str(error) for error in errors)
    assert (await whole).status_code == 503
    await doomed.reaches(6, "requests_total", code="503")
    doomed.delete()
