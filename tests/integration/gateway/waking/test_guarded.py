"""The gateway in front of the real guard, which is in front of a scripted engine."""

import asyncio
from dataclasses import replace

import pytest
import pytest_asyncio

from roundhouse.api.guard import ERROR_HEADER, TOKEN_HEADER, GuardError, GuardSecrets, Purpose
from roundhouse.gateway.balancing.health_check import Health, check, open_session
from roundhouse.gateway.discovery.table import Backend
from tests.support.engines.scripted_engine import (
    DONE,
    ScriptedEngine,
    answer_well,
    never_answer,
    refusing_socket,
    token,
)
from tests.support.gateway.guard import POD_IP, SECRETS, running_guard
from tests.support.gateway.objects import guard_secret, guarded, starting
from tests.support.gateway.process import until

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def serve_health_too(call):
    await (call.reply({}) if call.request.method == "GET" else answer_well(call))


def posts(engine):
    return [call for call in engine.calls if call.request.method == "POST"]


async def route_to_guarded_pod(endpoint):
    endpoint.put_pod(guarded(endpoint.pod(address=POD_IP)))
    await endpoint.metric_reaches(1, "backends")


@pytest_asyncio.fixture(loop_scope="session")
async def guard(endpoint, engine, tmp_path):
    engine.script = serve_health_too
    async with running_guard(tmp_path, endpoint.name, engine.port) as guard:
        yield guard
    assert guard.headers()[TOKEN_HEADER] not in endpoint.gateway.log


async def test_a_stream_passes_the_guard_as_it_arrives_and_a_disconnect_stops_it(
    endpoint, engine, guard, http
):
    async def script(call):
        for number in range(3):
            await call.send(token("x" * number))
            await has_arrived.get()
        await never_answer(call)

    has_arrived = asyncio.Queue()
    engine.script = script
    await route_to_guarded_pod(endpoint)
    async with http.stream(
        "POST", "/v1/completions", json={"model": endpoint.name, "stream": True}
    ) as stream:
        events = stream.aiter_raw()
        for number in range(3):
            assert await anext(events) == token("x" * number)
            has_arrived.put_nowait(True)
    await until(engine.calls[0].abandoned.is_set)


async def test_a_client_that_leaves_before_the_first_byte_stops_the_engine(endpoint, engine, guard, http):
    engine.script = never_answer
    await route_to_guarded_pod(endpoint)
    task = endpoint.ask(http)
    await until(lambda: engine.calls)
    task.cancel()
    await until(engine.calls[0].abandoned.is_set)


async def test_a_pod_without_a_guard_gets_no_token_and_cannot_pose_as_a_guard(endpoint, engine, http):
    engine.script = lambda call: call.reply({"error": "Mine."}, 503, {ERROR_HEADER: GuardError.UNREACHABLE})
    endpoint.put_pod(endpoint.pod())
    await endpoint.metric_reaches(1, "backends")
    response = await http.post("/v1/completions", json={"model": endpoint.name}, headers={TOKEN_HEADER: "x"})
    assert (response.status_code, response.json()["error"]["message"]) == (503, "Mine.")
    assert [TOKEN_HEADER in call.request.headers for call in engine.calls] == [False]


async def test_no_client_can_suspend_resume_or_load_a_model(endpoint, engine, guard, http):
    await route_to_guarded_pod(endpoint)
    http.headers.update(guard.headers(Purpose.CONTROL))
    body = {"model": endpoint.name}
    for path in ("sleep", "wake_up", "models/load", "models/unload", "api/generate", "v1/load_lora_adapter"):
        for base in ("", f"/models/{endpoint.name}", f"/models/{endpoint.name}/v1/completions/%2e%2e/%2e%2e"):
            assert (await http.post(f"{base}/{path}", json=body)).status_code == 404
    url = f"/models/{endpoint.name}/v1/completions?autoload=true&model=other"
    for second_name in (b'"Model"', b'"model"', rb'"mod\u0065l"'):
        assert (await http.post(url, content=b'{"model": "a", %s: "other"}' % second_name)).status_code == 400
    assert not engine.calls

    for body in ({"model": "other"}, {}):
        assert (await http.post(url, json=body)).status_code == 200
    received = [(call.request.raw_path, call.json["model"]) for call in engine.calls]
    assert received == [("/v1/completions", "served")] * 2


@pytest.mark.parametrize(("has_probe", "while_loading"), [(False, Health.HEALTHY), (True, Health.UNHEALTHY)])
async def test_a_health_check_tests_the_engine_and_the_token(tmp_path, has_probe, while_loading):
    with refusing_socket() as bound:
        port = bound.getsockname()[1]
        url = f"http://{POD_IP}:{port}"
        backend = Backend("uid", url, "vllm", "served", probe_url=f"{url}/health" if has_probe else "")
        async with running_guard(tmp_path, "chat", port) as guard, open_session() as session:

            async def health(headers):
                return await check(session, replace(backend, guard_headers=headers))

            assert await health(guard.headers()) is Health.UNHEALTHY
            async with ScriptedEngine().serving(bound) as engine:
                engine.script = lambda call: call.reply({}, 503)
                assert await health(guard.headers()) is while_loading
                engine.script = serve_health_too
                assert await health(guard.headers()) is Health.HEALTHY
                assert await health({TOKEN_HEADER: "wrong"}) is await health({}) is Health.TOKEN_REFUSED


async def test_requests_are_held_while_only_the_guard_listens(endpoint, http, tmp_path):
    with refusing_socket() as bound:
        endpoint = replace(endpoint, port=bound.getsockname()[1])
        async with running_guard(tmp_path, endpoint.name, endpoint.port):
            await route_to_guarded_pod(endpoint)
            tasks = await endpoint.enqueue(http, 3)
            await endpoint.metric_reaches(3, "backend_failures_total", reason="unreachable")
            async with ScriptedEngine().serving(bound) as engine:
                engine.script = serve_health_too
                assert [(await task).status_code for task in tasks] == [200] * 3
    assert await endpoint.gateway.metric("backend_failures_total", model=endpoint.full_name) == 3


async def test_a_large_request_that_the_guard_refuses_unread_is_not_taken_for_lost(endpoint, http, tmp_path):
    """The guard's reset races with its response, so this takes several requests."""
    with refusing_socket() as bound:
        endpoint = replace(endpoint, port=bound.getsockname()[1])
        async with running_guard(tmp_path, endpoint.name, endpoint.port):
            await route_to_guarded_pod(endpoint)
            for task in await endpoint.enqueue(http, 5, prompt="x" * 2**22):
                task.cancel()
    failures = await endpoint.gateway.metric(
        "backend_failures_total", model=endpoint.full_name, reason="unreachable"
    )
    assert failures == 5


async def has_status(guard, status, secrets=SECRETS):
    return await guard.status_of("GET /health", guard.headers(secrets=secrets)) == status


async def test_a_request_that_the_engine_drops_is_sent_twice_and_no_more(endpoint, engine, guard, http):
    async def script(call):
        if call.request.method == "POST":
            call.reset()

    engine.script = script
    await route_to_guarded_pod(endpoint)
    response = await endpoint.ask(http)
    assert (response.status_code, response.json()["error"]["code"]) == (502, "engine_disconnected")
    assert len(posts(engine)) == 2


async def test_a_stream_that_the_engine_cuts_ends_in_an_error(endpoint, engine, guard, http):
    async def script(call):
        await call.send(token("Hello"))
        await has_begun.wait()
        call.reset()

    has_begun = asyncio.Event()
    engine.script = script
    await route_to_guarded_pod(endpoint)
    async with http.stream(
        "POST", "/v1/completions", json={"model": endpoint.name, "stream": True}
    ) as stream:
        has_begun.set()
        content = await stream.aread()
    assert content.startswith(token("Hello"))
    assert b"stream_broken" in content
    assert DONE not in content


async def test_a_quick_wake_probes_the_engine_through_the_guard(endpoint, engine, guard, http):
    engine.script = lambda call: call.reply({}, 503)
    [task] = await endpoint.enqueue(http, 1)
    endpoint.put_pod(guarded(endpoint.pod(make=starting, address=POD_IP)))
    await until(lambda: len(engine.calls) > 1)
    assert not posts(engine)
    engine.script = serve_health_too
    assert (await task).status_code == 200


async def test_requests_are_held_and_the_operator_is_told_while_the_token_is_refused(
    api, endpoint, engine, guard, http
):
    """The Secret is replaced without its previous secret, so the pod lags behind the gateway."""

    async def is_held():
        task = endpoint.ask(http)
        await until(lambda: task.done() or (demand and demand[-1].get("tokenRefused")))
        return not task.done() and task

    await route_to_guarded_pod(endpoint)
    async with endpoint.demand() as demand:
        api.put("secrets", guard_secret(replacement := GuardSecrets(b"replacement")))
        try:
            task = await until(is_held)
            await demand.reaches(waiting=1, tokenRefused=True)
            guard.accept(replacement)
            assert (await task).status_code == 200
            await demand.reaches(waiting=0, tokenRefused=False)
        finally:
            api.put("secrets", guard_secret(SECRETS))
        guard.accept(SECRETS)
        await until(lambda: has_status(guard, 401, replacement))
        assert (await endpoint.ask(http)).status_code == 200  # so the next test finds the usual secret


async def test_a_held_request_is_served_once_the_gateway_has_the_pods_secret(api, endpoint, guard, http):
    guard.accept(ahead := GuardSecrets(b"ahead"))
    await until(lambda: has_status(guard, 401))
    await route_to_guarded_pod(endpoint)
    async with endpoint.demand() as demand:
        task = endpoint.ask(http)
        await demand.reaches(tokenRefused=True)
    # The usual secret stays among the two, for the next test.
    api.put("secrets", guard_secret(GuardSecrets(ahead.current, previous=SECRETS.current)))
    try:
        assert (await task).status_code == 200
    finally:
        api.put("secrets", guard_secret(SECRETS))


async def test_a_request_that_waits_in_vain_is_told_of_the_refused_token(endpoint, engine, http, tmp_path):
    await endpoint.set_status("Ready", scaling={"wakeTimeout": "1s"})
    async with running_guard(tmp_path, endpoint.name, engine.port, secrets=GuardSecrets(b"another secret")):
        await route_to_guarded_pod(endpoint)
        health = await http.get(f"/models/{endpoint.name}/health")
        response = await endpoint.ask(http)
    assert (health.status_code, response.status_code) == (503, 503)
    assert "no replica that accepts the gateway's token" in health.text
    assert "no replica that accepted the gateway's token" in response.text
    assert not engine.calls


async def test_the_gateway_keeps_its_token_while_the_secret_is_gone(api, endpoint, guard, http):
    await route_to_guarded_pod(endpoint)
    api.delete("secrets", guard_secret(SECRETS))
    try:
        await endpoint.set_status("Ready")
        assert (await endpoint.ask(http)).status_code == 200
    finally:
        api.put("secrets", guard_secret(SECRETS))
