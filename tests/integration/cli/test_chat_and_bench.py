"""`chat` and `bench`, through a real gateway, to real llama.cpp or to a scripted engine."""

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
from tests.support.cli import run_in_process
from tests.support.engines.scripted_engine import DONE, ScriptedEngine, listener, token, url_of
from tests.support.gateway.process import KEY, environment, running_gateway, until

USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}\n\n'


@pytest.fixture(scope="module")
def addresses():
    """The scripted engine's listening socket, and a port for llama.cpp."""
    with listener() as scripted:
        yield scripted, free_port()


@pytest.fixture(scope="module")
def gateway(addresses, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    scripted, port = addresses
    routes = [{"name": name, "engine": "vllm", "backends": [url_of(scripted)]} for name in ("a", "b")]
    routes.append({"name": "smol", "engine": "llamacpp", "backends": [f"http://127.0.0.1:{port}"]})
    (folder / "routes.yaml").write_text(yaml.safe_dump({"routes": routes}))
    with running_gateway(folder, "--routes", folder / "routes.yaml", ROUNDHOUSE_API_KEY=KEY) as gateway:
        yield gateway


@pytest.fixture
async def engine(addresses):
    async with ScriptedEngine().serving(addresses[0]) as engine:
        yield engine


@pytest.fixture(scope="module")
def llamacpp(addresses):
    url = f"http://127.0.0.1:{addresses[1]}"
    command = [
        tool("llama-server"),
        "--model",
        models.directory() / models.GGUF_F32,
        "--port",
        str(addresses[1]),
    ]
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


@pytest.fixture
def roundhouse(gateway, monkeypatch):
    """Return a function that runs the command in this process, and gives its exit code and output."""
    monkeypatch.setenv("ROUNDHOUSE_URL", gateway.url)
    monkeypatch.setenv("ROUNDHOUSE_API_KEY", KEY)

    async def run(*arguments, piped=""):
        done = await asyncio.to_thread(run_in_process, *arguments, stdin=piped)
        return done.returncode, done.stdout, done.stderr

    return run


async def test_a_terminal_chat_keeps_its_history_through_a_stop_and_a_failure(gateway, engine):
    async def script(call):
        question = call.json["messages"][-1]["content"]
        await call.send(token("\x1b"), token("]0;title\x07partly"))
        if question == "endless":
            await asyncio.Event().wait()
        if question != "broken":
            await call.send(token("", "stop"), USAGE, DONE)

    engine.script = script
    screen = bytearray()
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
    sent = [[message["content"] for message in call.json["messages"]] for call in engine.calls]
    assert sent[2:] == [["endless", "\x1b]0;title\x07partly", "two\nlines"], ["anew"]]
    assert b"\x1b]" not in screen
    assert all(words in screen for words in (b"(stopped)", b"error: ", b"2 tokens")), screen


async def test_bench_takes_models_in_turn_and_counts_failures(roundhouse, engine):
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
    code, out, err = await roundhouse("bench", *flags)
    outcomes = [
        (each["succeeded"], each["failed"], each["completionTokens"]) for each in json.loads(out)["models"]
    ]
    assert (code, outcomes) == (1, [(4, 0, 8), (0, 1, None), (3, 1, 6)])
    assert [call.json["model"] for call in engine.calls] == ["a"] * 7 + ["b"] * 7
    assert "absent: the warm-up failed" in err
    assert "b: 1 of 4 failed" in err


async def test_a_real_model_answers_a_prompt_and_piped_input(roundhouse, llamacpp):
    flags = ["chat", "smol", "--temperature=0", "--max-tokens=16"]
    code, out, _ = await roundhouse(*flags, "What is the capital of", piped="France?\r\n")
    assert code == 0
    assert "Paris" in out
    code, out, err = await roundhouse(*flags, piped="word " * 2000)
    assert (code, out) == (1, "")
    assert "context size" in err
    assert (await roundhouse(*flags))[0] == 2
    assert (await roundhouse("chat", "absent", "Hello"))[0] == 2


@pytest.mark.parametrize(("concurrency", "words"), [(1, 25), pytest.param(2, 60, marks=pytest.mark.slow)])
async def test_bench_measures_a_real_model_directly_and_through_the_gateway(
    roundhouse, llamacpp, tmp_path, concurrency, words
):
    flags = ["bench", "--runs=2", f"--concurrency={concurrency}", "--max-tokens=8"]
    code, out, err = await roundhouse(*flags, f"--prompt-words={words}", "--base-url", llamacpp, "-o", "json")
    assert code == 0, err
    (figures,) = json.loads(out)["models"]
    assert 2 < figures["completionTokens"] <= 16
    assert figures["promptTokens"] > 2 * words
    assert figures["totalTokensPerSecond"] == figures["completionTokens"] / figures["seconds"]
    assert "from a cache" not in err

    flags.append("--prompt-words=1")
    code, out, err = await roundhouse(*flags, "-m", "smol", "--html", tmp_path / "report.html")
    assert (code, out.splitlines()[1].split()[:2]) == (0, ["smol", "2/2"]), err
    assert (tmp_path / "report.html").read_text().count("<figure>") == 4
