"""Engines and clients whose HTTP is unusual: stale connections, compression, garbage and HTTP/1.0."""

import asyncio
import gzip
import json
import re
import zlib
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import yaml

from tests.support.engines.scripted_engine import DONE, listener, never_answer, token, url_of
from tests.support.gateway.process import KEY, request_head, running_gateway

ANSWER = json.dumps({"choices": [{"text": "a" * 300}], "usage": {"prompt_tokens": 4, "completion_tokens": 7}})
WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(ANSWER), ANSWER.encode())
RAW_ENGINES = [f"raw{number}" for number in range(6)]


@pytest.fixture(scope="module")
def raw_sockets():
    bound = {name: listener() for name in RAW_ENGINES}
    yield bound
    for each in bound.values():
        each.close()


@pytest.fixture(scope="module")
def shared_gateway(sockets, raw_sockets, tmp_path_factory):
    def route(name, *backends, **routing):
        urls = [url_of((sockets | raw_sockets)[backend]) for backend in backends]
        return {"name": name, "engine": "vllm", "backends": urls, "routing": routing}

    routes = [
        route("chat", "first"),
        route("raw", "raw0"),
        route("wide", "raw0", "raw1", fallback="wider"),
        route("wider", "raw2", "raw3", fallback="widest"),
        route("widest", "raw4", "raw5"),
        route("thin", "raw0", fallback="thinner"),
        route("thinner", "raw2", fallback="widest"),
    ]
    folder = tmp_path_factory.mktemp("odd")
    (folder / "routes.yaml").write_text(yaml.safe_dump({"routes": routes}))
    with running_gateway(folder, "--routes", folder / "routes.yaml", ROUNDHOUSE_API_KEY=KEY) as gateway:
        yield gateway


@asynccontextmanager
async def raw_engine(bound, respond):
    """Call `respond(writer, number_of_earlier_requests)` for each request. True keeps the connection."""
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        try:
            for earlier in range(10**6):
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
                if not await respond(writer, earlier):
                    break
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(serve, sock=bound.dup()):
        yield
        for writer in writers:
            writer.close()


async def statuses(http, model, count):
    asked = (http.post("/v1/completions", json={"model": model}) for _ in range(count))
    return {response.status_code for response in await asyncio.gather(*asked)}


async def test_a_stale_connection_is_retried_on_a_new_one(gateway, http, raw_sockets):
    async def answer_only_once(writer, earlier):
        if not earlier:
            await asyncio.sleep(0.05)  # So that the first requests all need connections of their own.
            writer.write(WHOLE)
        return not earlier

    failures = await gateway.metric("backend_failures_total")
    async with raw_engine(raw_sockets["raw0"], answer_only_once):
        for count in (8, 1, 1, 1, 16, 16):
            assert await statuses(http, "raw", count) == {200}
    assert await gateway.metric("backend_failures_total") == failures


@pytest.mark.parametrize("seconds", [0, 0.002, 0.01])
async def test_an_engine_may_close_after_each_answer_without_saying_so(http, raw_sockets, seconds):
    async def answer_and_close(writer, earlier):
        writer.write(WHOLE)
        await asyncio.sleep(seconds)

    async def client():
        return [await statuses(http, "raw", 1) for _ in range(5)]

    async with raw_engine(raw_sockets["raw0"], answer_and_close):
        assert await asyncio.gather(*(client() for _ in range(8))) == [[{200}] * 5] * 8


@pytest.mark.parametrize("model", ["wide", "thin"])
async def test_a_request_that_crashes_engines_reaches_two_along_all_fallbacks(http, raw_sockets, model):
    reached = []

    async def crash(name):
        reached.append(name)

    async with AsyncExitStack() as stack:
        for name, bound in raw_sockets.items():
            await stack.enter_async_context(raw_engine(bound, lambda *_, name=name: crash(name)))
        response = await http.post("/v1/completions", json={"model": model})
    assert (response.status_code, response.headers["X-Should-Retry"]) == (502, "false")
    assert sorted(reached) == (["raw0", "raw1"] if model == "wide" else ["raw0", "raw2"])


async def test_a_response_that_is_not_http_is_reported_as_such(http, raw_sockets):
    async def babble(writer, earlier):
        writer.write(b"SSH-2.0-OpenSSH\r\n")

    async with raw_engine(raw_sockets["raw0"], babble):
        response = await http.post("/v1/completions", json={"model": "raw"})
    assert (response.status_code, "not a valid HTTP response" in response.text) == (502, True)


def gzip_in_members(data):
    return b"".join(map(gzip.compress, (data[:100], b"", data[100:])))


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("gzip", gzip_in_members), ("Deflate", zlib.compress)]
)
async def test_an_answer_that_is_compressed_unasked_is_counted(gateway, http, engine, encoding, compress):
    engine.script = lambda call: call.reply(compress(ANSWER.encode()), headers={"Content-Encoding": encoding})
    tokens = await gateway.metric("tokens_total", kind="completion")
    response = await http.post("/v1/completions", json={"model": "chat"})
    assert (response.text, response.headers.get("Content-Encoding")) == (ANSWER, None)
    await gateway.metric_reaches(tokens + 7, "tokens_total", kind="completion")


async def test_a_stream_that_is_compressed_unasked_arrives_event_by_event(http, engine):
    events = [token("a"), token("b" * 2**20), DONE]
    client_has_read = asyncio.Semaphore(0)

    async def script(call):
        compressor = zlib.compressobj(wbits=31)
        await call.begin(headers={"Content-Encoding": "gzip"})
        for event in events:
            await call.send(compressor.compress(event) + compressor.flush(zlib.Z_SYNC_FLUSH))
            await client_has_read.acquire()
        await call.send(compressor.flush())

    engine.script = script
    received = b""
    async with http.stream("POST", "/v1/completions", json={"model": "chat", "stream": True}) as response:
        async for piece in response.aiter_raw():
            received += piece
            if received.endswith(b"\n\n"):
                client_has_read.release()
    assert received == b"".join(events)


async def read_response(reader):
    """Return the next response's status line, headers and body."""
    status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    return status_line, headers, await reader.readexactly(int(headers["Content-Length"]))


async def test_pipelined_requests_get_their_answers_in_order_however_those_are_written(gateway, engine):
    sizes = [10, 100_000, 10, 10]
    bodies = [json.dumps({"text": "a" * size}).encode() for size in sizes]
    unsent = iter(bodies)
    engine.script = lambda call: call.reply(next(unsent))
    async with gateway.connection() as (reader, writer):
        for number, connection in enumerate(["keep-alive"] * 3 + ["close"]):
            head = request_head("Content-Length: 16", f"X-Request-Id: {number}", f"Connection: {connection}")
            writer.write(head + b'{"model":"chat"}')
        for number, expected in enumerate(bodies):
            status_line, headers, body = await read_response(reader)
            assert (status_line, body) == ("HTTP/1.1 200 OK", expected)
            assert headers["X-Request-Id"] == str(number)
            assert headers["X-Roundhouse-Endpoint"] == "chat@default"
            assert headers["Content-Type"].startswith("application/json")
            assert headers["Date"].endswith(" GMT")
        assert await reader.read() == b""


def old_request(body):
    head = request_head("Connection: keep-alive", f"Content-Length: {len(body)}")
    return head.replace(b"HTTP/1.1", b"HTTP/1.0") + body


async def test_an_http_1_0_client_gets_the_length_of_an_answer_that_comes_in_pieces(gateway, engine):
    client_has_head = asyncio.Event()

    async def script(call):
        await call.begin("application/json", headers={"Content-Length": str(len(ANSWER))})
        await call.send(ANSWER[:100].encode())
        await client_has_head.wait()
        await call.send(ANSWER[100:].encode())

    engine.script = script
    async with gateway.connection() as (reader, writer):
        writer.write(old_request(b'{"model":"chat"}'))
        head = await reader.readuntil(b"\r\n\r\n")
        client_has_head.set()
        assert b"\r\nContent-Length: %d\r\n" % len(ANSWER) in head
        assert await reader.readexactly(len(ANSWER)) == ANSWER.encode()


async def test_an_http_1_0_clients_stream_ends_with_its_connection(gateway, engine):
    async with gateway.connection() as (reader, writer):
        writer.write(old_request(b'{"model":"chat","stream":true}'))
        assert (await reader.read()).endswith(b"\r\n\r\n" + token("Hello") + token(" there") + DONE)


async def test_an_http_1_0_client_can_tell_that_an_answer_broke_off(gateway, engine):
    async def script(call):
        await call.begin("application/json")
        await call.send(b'{"choices": [')
        await never_answer(call)

    engine.script = script
    async with gateway.connection() as (reader, writer):
        writer.write(old_request(b'{"model":"chat"}'))
        await reader.readuntil(b'{"choices": [')
        engine.calls[0].hang_up()
        with pytest.raises(ConnectionResetError):
            await reader.read()


@pytest.mark.parametrize("path", ["/models/chat/health", "/models/chat", "/v1/models"])
async def test_head_is_get_without_the_body(http, engine, path):
    engine.script = lambda call: call.reply({})
    response = await http.head(path)
    assert (response.status_code, response.content) == (200, b"")
    assert (await http.head("/v1/completions")).status_code == 405
    assert all(call.request.method == "GET" for call in engine.calls)
