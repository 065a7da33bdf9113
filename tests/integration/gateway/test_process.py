"""Starting and stopping."""

import asyncio
import signal
import subprocess

import openai
import pytest

from tests.support.engines.scripted_engine import DONE, answer_well, listener, never_answer, token
from tests.support.gateway.certificates import certificate
from tests.support.gateway.process import (
    ANY_PORTS,
    COMMAND,
    HELLO,
    KEY,
    PATIENCE_SECONDS,
    environment,
    running_gateway,
    until,
)

STREAM = {"model": "chat", "messages": HELLO, "stream": True}
KEYLESS = 'routes: [{name: chat, engine: vllm, backends: ["http://127.0.0.1:1"]}]'


def run(*flags):
    return subprocess.run(
        [*COMMAND, *ANY_PORTS, *flags],
        input=KEYLESS,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "no API key is set"),
        (["--listen", "8080"], "is not HOST:PORT"),
        (["--open-model", "chat"], "NAME@NAMESPACE"),
        (["--body-budget-bytes", "1"], "at least --max-body-bytes"),
        (["--watch-namespace", "team"], "cannot be used with --routes"),
    ],
)
def test_bad_flags_exit_2(flags, cause):
    result = run("--routes", "-", *flags)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert cause in result.stderr


def test_a_taken_port_exits_1():
    with listener() as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run("--routes", "-", "--no-auth", "--listen", address)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"cannot listen on {address}: Address already in use" in result.stderr


def test_without_a_cluster_or_routes_it_says_so():
    result = run()
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "no Kubernetes cluster" in result.stderr


async def test_the_key_may_come_from_the_environment(tmp_path):
    (routes := tmp_path / "routes.yaml").write_text(KEYLESS)
    with running_gateway(tmp_path, "--routes", routes, ROUNDHOUSE_API_KEY="mine") as gateway:
        async with gateway.openai("mine") as client:
            assert [model.id async for model in client.models.list()] == ["chat"]


async def stop(gateway):
    gateway.process.send_signal(signal.SIGTERM)
    await until(lambda: "Stopping" in gateway.log)


async def test_an_answer_that_was_awaited_when_the_stop_began_closes_its_connection(start_gateway, engine):
    async def script(call):
        await stop(gateway)
        await call.reply(b"{}")

    engine.script = script
    gateway = start_gateway()
    async with gateway.http(KEY) as http:
        response = await http.post("/v1/completions", json={"model": "chat"})
    assert (response.content, response.headers["Connection"]) == (b"{}", "close")


async def test_a_stopping_gateway_finishes_its_streams_and_then_exits(start_gateway, engine):
    proceed = asyncio.Event()

    async def script(call):
        await call.send(token("Hello"))
        await proceed.wait()
        await call.send(token(" there"), DONE)

    engine.script = script
    gateway = start_gateway()
    async with gateway.openai(KEY) as client, gateway.http(KEY) as kept_alive:
        stream = await client.chat.completions.create(**STREAM)
        await kept_alive.get("/v1/models")
        assert (await gateway.operations("/readyz")).status_code == 200
        await stop(gateway)
        assert (await gateway.operations("/readyz")).status_code == 503
        assert (await gateway.operations("/healthz")).status_code == 200

        engine.script = answer_well
        late = await kept_alive.post("/v1/chat/completions", json=STREAM)
        assert (late.content.endswith(DONE), late.headers["Connection"]) == (True, "close")

        proceed.set()
        assert [chunk.choices[0].delta.content async for chunk in stream] == ["Hello", " there"]
        assert await gateway.exit_code() == 0


@pytest.mark.parametrize(("flags", "signals"), [(["--drain-timeout", "0.1"], 1), ([], 2)])
async def test_requests_that_outlast_the_drain_get_an_error(start_gateway, engine, flags, signals):
    async def script(call):
        if call.json.get("stream"):
            await call.send(token("Hello"))
        await never_answer(call)

    engine.script = script
    gateway = start_gateway(*flags)
    async with gateway.openai(KEY) as client:
        stream = await client.chat.completions.create(**STREAM)
        unanswered = asyncio.create_task(client.chat.completions.create(model="chat", messages=HELLO))
        await anext(stream)
        await until(lambda: len(engine.calls) == 2)
        for _ in range(signals):
            await stop(gateway)
        with pytest.raises(openai.APIError, match="ended before"):
            await anext(stream)
        with pytest.raises(openai.APIConnectionError):
            await unanswered
    assert await gateway.exit_code() == 0
    await until(lambda: all(call.abandoned.is_set() for call in engine.calls))


@pytest.mark.parametrize(
    "constant",
    [
        "balancing.silence.SWEEP_SECONDS",
        "auth.accounting.PEER_SYNC_SECONDS",
        "server.connection_limit._CROWDED_FRACTION",  # The task that closes connections reads this.
        "server.tls._POLL_SECONDS",
    ],
)
async def test_a_background_task_that_fails_ends_the_process_and_says_why(routes_file, tmp_path, constant):
    broken = {f"roundhouse.gateway.{constant}": "not a number"}
    files = certificate(tmp_path / "tls")
    tls = ("--tls-cert", files / "cert", "--tls-key", files / "key", "--tls-listen", "127.0.0.1:0")
    with (
        pytest.raises(AssertionError, match="TypeError"),  # The log must have the traceback.
        running_gateway(tmp_path, "--routes", routes_file, *tls, constants=broken) as gateway,
    ):
        exit_code = await gateway.exit_code()
    assert exit_code == 1
