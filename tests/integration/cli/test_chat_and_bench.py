"""`chat` and `bench` as processes, before a real gateway: with real llama.cpp, and scripted for faults."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
import yaml

from hack import models
from hack.process import free_port, wait_until
from hack.tools import tool
from tests.support.engines.scripted_engine import DONE, ScriptedEngine, listener, token, url_of
from tests.support.gateway.process import KEY, environment, running_gateway, until

USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}\n\n'


@pytest.fixture(scope="module")
def places():
    with listener() as scripted:
        yield scripted, free_port()


@pytest.fixture(scope="module")
def gateway(places, tmp_path_factory):
    folder, (scripted, port) = tmp_path_factory.mktemp("gateway"), places
    routes = [{"name": name, "engine": "vllm", "backends": [url_of(scripted)]} for name in ("a", "b")]
    routes.append({"name": "smol", "engine": "llamacpp", "backends": [f"http://127.0.0.1:{port}"]})
    (folder / "routes.yaml").write_text(yaml.safe_dump({"routes": routes}))
    with running_gateway(folder, "--routes", folder / "routes.yaml", ROUNDHOUSE_API_KEY=KEY) as gateway:
        yield gateway


@pytest.fixture
async def engine(places):
    async with ScriptedEngine().serving(places[0]) as engine:
        yield engine


@pytest.fixture(scope="module")
def llamacpp(places):
    url = f"http://127.0.0.1:{places[1]}"
    command = [tool("llama-server"), "--model", models.directory() / models.GGUF, "--port", str(places[1])]
    command += ["--ctx-size", "1024", "--parallel", "2", "--threads", "1", "--log-disable"]

    def is_healthy():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.ConnectError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_healthy, "llama.cpp", 60)
            yield url
        finally:
            process.kill()


@asynccontextmanager
async def started(gateway, *arguments, **streams):
    variables = environment(ROUNDHOUSE_URL=gateway.url, ROUNDHOUSE_API_KEY=KEY)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
    command = [sys.executable, "-m", "roundhouse", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, env=variables, **streams)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def roundhouse(gateway, *arguments, piped=b""):
    async with started(gateway, *arguments) as process:
        out, err = await process.communicate(piped)
    assert b"Traceback" not in err, err.decode()
    return process.returncode, out.decode(), err.decode()


async def test_a_terminal_chat_keeps_its_history_through_a_stop_and_a_failure(gateway, engine):
    async def script(call):
        question = call.json["messages"][-1]["content"]
        await call.send(token("\x1b"), token("]0;title\x07partly"))
        if question == "endless":
            await asyncio.Event().wait()
        if question != "broken":
            await call.send(token("", "stop"), USAGE, DONE)

    engine.script, screen = script, bytearray()
    ours, theirs = pty.openpty()
    loop = asyncio.get_running_loop()
    loop.add_reader(ours, lambda: screen.extend(os.read(ours, 4096)))

    async def enter(text, prompts):
        await until(lambda: screen.count(b">>> ") == prompts)
        os.write(ours, text)

    try:
        async with started(gateway, "chat", "a", stdin=theirs, stdout=theirs, stderr=theirs) as process:
            await enter(b"endless\n", 1)
            await until(lambda: b"partly" in screen)
            process.send_signal(signal.SIGINT)
            await until(engine.calls[0].abandoned.is_set)
            for prompts, text in enumerate([b"broken", b'"""two\nlines"""', b"/clear", b"anew", b"/bye"], 2):
                await enter(text + b"\n", prompts)
            assert await process.wait() == 0
    finally:
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)
    asked = [[message["content"] for message in call.json["messages"]] for call in engine.calls]
    assert asked[2:] == [["endless", "\x1b]0;title\x07partly", "two\nlines"], ["anew"]]
    assert b"\x1b]" not in screen
    assert all(words in screen for words in (b"(stopped)", b"error: ", b"2 tokens")), screen


async def test_bench_takes_models_in_turn_and_counts_failures(gateway, engine):
    together = asyncio.Barrier(2)

    async def script(call):
        number = engine.calls.index(call)
        if number % 7:  # all but a model's first, which comes alone
            await together.wait()
        await call.send(token("x"), token("y"))
        if number != 13:
            await call.send(token("", "length"), USAGE, DONE)

    engine.script = script
    flags = ["-m", "a", "-m", "absent", "-m", "b", "--runs=4", "--concurrency=2", "-o", "json"]
    code, out, err = await roundhouse(gateway, "bench", *flags)
    outcomes = [
        (each["succeeded"], each["failed"], each["completionTokens"]) for each in json.loads(out)["models"]
    ]
    assert (code, outcomes) == (1, [(4, 0, 8), (0, 1, None), (3, 1, 6)])
    assert [call.json["model"] for call in engine.calls] == ["a"] * 7 + ["b"] * 7
    assert "absent: the warm-up failed" in err
    assert "b: 1 of 4 failed" in err


@pytest.mark.slow
async def test_a_real_model_answers_a_prompt_and_piped_input(gateway, llamacpp):
    flags = ["chat", "smol", "--temperature=0", "--max-tokens=16"]
    code, out, _ = await roundhouse(gateway, *flags, "What is the capital of", piped=b"France?\r\n")
    assert code == 0
    assert "Paris" in out
    code, out, err = await roundhouse(gateway, *flags, piped=b"word " * 2000)
    assert (code, out) == (1, "")
    assert "context size" in err
    assert (await roundhouse(gateway, *flags))[0] == 2
    assert (await roundhouse(gateway, "chat", "absent", "Hello"))[0] == 2


@pytest.mark.slow
async def test_bench_measures_a_real_model_directly_and_through_the_gateway(gateway, llamacpp, tmp_path):
    flags = ["bench", "--runs=2", "--concurrency=2", "--max-tokens=8", "--prompt-words=60"]
    code, out, err = await roundhouse(gateway, *flags, "--base-url", llamacpp, "-o", "json")
    assert code == 0, err
    (figures,) = json.loads(out)["models"]
    assert 2 < figures["completionTokens"] <= 16
    assert figures["promptTokens"] > 2 * 60
    assert figures["totalTokensPerSecond"] == figures["completionTokens"] / figures["seconds"]
    assert "from a cache" not in err

    code, out, err = await roundhouse(gateway, *flags, "-m", "smol", "--html", tmp_path / "report.html")
    assert (code, out.splitlines()[1].split()[:2]) == (0, ["smol", "2/2"]), err
    assert (tmp_path / "report.html").read_text().count("<figure>") == 4
