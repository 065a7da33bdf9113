"""How the gateway stands up to misbehaving clients and engines, and its access log, CORS and TLS."""

import asyncio
import contextlib
import json
import re
import shutil
import ssl
from pathlib import Path

import httpx
import pytest

from tests.support.engines.scripted_engine import DONE, answer_well, listener, token, url_of
from tests.support.gateway.certificates import certificate
from tests.support.gateway.process import HELLO, KEY, request_head, running_gateway, until

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
MEGABYTE = 10**6


def peak_bytes(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024


def logged(gateway, request_id):
    entries = [
        json.loads(line) for line in gateway.log.splitlines() if line.startswith("{") and line.endswith("}")
    ]
    return next((each for each in entries if each["requestId"] == request_id), None)


async def test_a_request_is_traced_and_logged_without_its_prompt_or_key(gateway, http, engine):
    engine.script = lambda call: call.reply({"usage": {"prompt_tokens": 4, "completion_tokens": 2}})
    body = {"model": "chat", "prompt": "opensesame"}
    response = await http.post("/v1/completions?opensesame", json=body, headers={"traceparent": TRACE})
    given, request_id = engine.calls[0].request.headers, response.headers["X-Request-Id"]
    assert (given["traceparent"], given["X-Request-Id"]) == (TRACE, request_id)
    entry = await until(lambda: logged(gateway, request_id))
    wanted = {"key": "all", "model": "chat@default", "status": 200, "promptTokens": 4, "traceId": TRACE[3:35]}
    assert wanted.items() <= entry.items()

    refused = await http.get("/opensesame", headers={"X-Request-Id": 'my "own"'})
    assert refused.headers["X-Request-Id"] == 'my "own"'
    assert (await until(lambda: logged(gateway, 'my "own"')))["error"] == "route_not_found"
    assert "opensesame" not in gateway.log


async def test_only_listed_origins_get_cors_headers(start_gateway, engine):
    ours, asking = {"Origin": "https://chat.example.com"}, {"Access-Control-Request-Headers": "authorization"}
    async with start_gateway("--cors-origin", "HTTPS://chat.example.com:443/").http() as http:
        allowed = await http.options("/v1/completions", headers=ours | asking)
        assert (allowed.status_code, allowed.headers["Access-Control-Allow-Headers"]) == (
            204,
            "authorization",
        )
        for key in ({}, {"x-api-key": KEY}):
            response = await http.post(
                "/v1/completions", json={"model": "chat", "stream": True}, headers=ours | key
            )
            assert response.headers["Access-Control-Allow-Origin"] == ours["Origin"]
        other = await http.options("/v1/completions", headers={"Origin": "https://other.example.com"})
        assert "Access-Control-Allow-Origin" not in other.headers


async def test_tls_streams_and_follows_a_renewed_certificate(start_gateway, engine, tmp_path):
    old, new = certificate(tmp_path / "old"), certificate(tmp_path / "new")
    live = shutil.copytree(old, tmp_path / "live")
    gateway = start_gateway(
        "--tls-cert", live / "cert", "--tls-key", live / "key", "--tls-listen", "127.0.0.1:0"
    )
    url = re.search(r"Serving TLS on (\S+)", gateway.log)[1]

    async def ask_trusting(folder):
        async with httpx.AsyncClient(verify=ssl.create_default_context(cafile=folder / "cert")) as http:
            body = {"model": "chat", "stream": True}
            response = await http.post(f"{url}/v1/completions", json=body, headers={"x-api-key": KEY})
            assert response.content.endswith(DONE)

    await ask_trusting(old)
    shutil.copy(new / "cert", live)
    await until(lambda: "Keeping the old certificate" in gateway.log)
    await ask_trusting(old)
    shutil.copy(new / "key", live)
    await until(lambda: "Loaded a new certificate" in gateway.log)
    await ask_trusting(new)


async def test_a_client_that_stops_reading_holds_little_slows_nobody_and_is_dropped(start_gateway, engine):
    async def flood(call):
        while call.json.get("stream"):
            await call.send(token("a" * 10_000))
            await asyncio.sleep(0)
        await answer_well(call)

    engine.script = flood
    gateway, body = start_gateway("--client-timeout", 2), b'{"model": "chat", "stream": true}'
    before = peak_bytes(gateway)
    async with gateway.connection() as (_, writer), gateway.openai(KEY) as client:
        writer.transport.pause_reading()
        writer.write(request_head(f"Content-Length: {len(body)}") + body)
        await until(lambda: engine.calls)
        assert (await client.chat.completions.create(model="chat", messages=HELLO)).choices
        assert not engine.calls[0].abandoned.is_set()
        await engine.calls[0].abandoned.wait()
    assert peak_bytes(gateway) - before < 10 * MEGABYTE


async def test_a_client_that_stalls_is_dropped_and_an_idle_one_kept(start_gateway, engine):
    gateway = start_gateway("--client-timeout", 0.5)
    async with gateway.connection() as (idle, to_idle):
        to_idle.write(b"GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\n")
        await idle.readuntil(b"}}")
        async with gateway.connection() as (reader, writer):
            writer.write(b"POST /v1/completions HTTP/1.1\r\nHost:")
            with contextlib.suppress(ConnectionResetError):
                assert await reader.read() == b""
        to_idle.write(request_head("Content-Length: 10") + b"{")
        assert b" 408 " in await idle.readline()


@pytest.mark.parametrize("headers", [["X-Long: " + "a" * 9000], [f"X-{number}: a" for number in range(200)]])
async def test_too_many_or_too_long_headers_are_refused(gateway, headers):
    async with gateway.connection() as (reader, writer):
        writer.write(request_head(*headers))
        assert b" 400 " in await reader.readline()


@pytest.mark.parametrize("opening", [b"[", b'{"a":'])
@pytest.mark.parametrize("field", [b"messages", b"stream_options"])
async def test_a_deeply_nested_body_is_refused(http, engines, opening, field):
    closing = b"]" if opening == b"[" else b"}"
    body = b'{"model":"trio","stream":true,"%b":%b1%b}' % (field, opening * 10**6, closing * 10**6)
    assert (await http.post("/v1/chat/completions", content=body)).status_code == 400


async def test_200_waiting_bodies_of_20_megabytes_stay_within_the_budget(sockets, engine, tmp_path):
    proceed = asyncio.Event()
    budget = 300 * MEGABYTE
    routes = tmp_path / "routes.yaml"
    route = {"name": "chat", "engine": "vllm", "backends": [url_of(sockets["first"])]}
    routes.write_text(json.dumps({"routes": [route | {"routing": {"maxConcurrency": 1}}]}))
    body = b'{"model":"chat","prompt":"%b"}' % (b"a" * 20 * MEGABYTE)
    statuses = []

    async def answer_later(call):
        await proceed.wait()
        call.body = b""
        await call.reply({})

    async def send():
        async with gateway.connection() as (reader, writer):
            writer.write(request_head(f"Content-Length: {len(body)}"))
            status = asyncio.create_task(reader.readline())
            for start in range(0, len(body), 2**18):
                if not status.done():
                    writer.write(body[start : start + 2**18])
                    await writer.drain()
                    await asyncio.sleep(0)
            statuses.append((await status)[9:12])

    engine.script = answer_later
    with running_gateway(tmp_path, "--routes", routes, "--no-auth", "--body-budget-bytes", budget) as gateway:
        before, sending = peak_bytes(gateway), asyncio.gather(*(send() for _ in range(200)))

        async def are_all_decided():
            assert await gateway.metric("body_bytes") <= budget
            return sending.done() or len(statuses) + await gateway.metric("requests_in_flight") == 200

        await until(are_all_decided)
        proceed.set()
        await sending
        assert set(statuses) == {b"200", b"429"}
        assert peak_bytes(gateway) - before < budget + 200 * 1.5 * MEGABYTE  # against 4,000 sent


async def test_a_replica_that_gives_only_errors_is_ejected(start_gateway, engines):
    engines[0].script = lambda call: call.reply({"error": "device lost"}, 500)
    gateway = start_gateway()
    async with gateway.http(KEY) as http:
        while not await gateway.metric("ejections_total", model="trio@default"):
            await http.post("/v1/embeddings", json={"model": "trio"})
        assert len(engines[0].calls) == 3
        responses = await asyncio.gather(
            *(http.post("/v1/embeddings", json={"model": "trio"}) for _ in range(9))
        )
    assert {each.status_code for each in responses} == {200}


async def test_killing_a_replica_under_load_fails_only_the_streams_that_it_had_begun(start_gateway, engines):
    proceed, begun = asyncio.Event(), set()

    async def stream(call):
        number = int(call.json["prompt"])
        if number % 2:  # the others are still in the engine's queue
            await call.send(token("a"))
            begun.add(number)
        await proceed.wait()
        await call.send(token("b"), DONE)

    for engine in engines:
        engine.script = stream
    gateway = start_gateway()
    async with gateway.http(KEY) as http:
        bodies = [{"model": "trio", "prompt": str(number), "stream": True} for number in range(90)]
        asking = asyncio.gather(*(http.post("/v1/completions", json=body) for body in bodies))
        await gateway.metric_reaches(45, "time_to_first_byte_seconds_count")
        await until(lambda: sum(len(engine.calls) for engine in engines) == 90)
        on_victim = {int(call.json["prompt"]) for call in engines[0].calls}
        begun_on_victim = on_victim & begun
        engines[0].script = lambda call: asyncio.sleep(0, call.reset())
        for call in engines[0].calls:
            call.reset()
        proceed.set()
        failed = {
            number for number, response in enumerate(await asking) if not response.content.endswith(DONE)
        }
    assert set() < failed == begun_on_victim < on_victim


OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


@pytest.mark.parametrize(
    ("raw_response", "status"),
    [
        (b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + OK, 200),
        (b"HTTP/1.0 200 OK\r\n\r\n{}", 200),
        (OK + OK.replace(b"{}", b"[]"), 200),
        (b"HTTP/1.1 200 OK\r\nX: " + b"a" * 10**6 + b"\r\nContent-Length: 2\r\n\r\n{}", 502),
        (b"not HTTP\r\n\r\n", 502),
    ],
    ids=["interim", "until closed", "twice", "endless header", "nonsense"],
)
async def test_an_engines_odd_http_reaches_no_other_request(tmp_path, raw_response, status):
    async def respond(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.readuntil(b"}")
            writer.write(raw_response)
            await writer.drain()

    routes, socket = tmp_path / "routes.yaml", listener()
    routes.write_text(json.dumps({"routes": [{"name": "m", "engine": "vllm", "backends": [url_of(socket)]}]}))
    async with await asyncio.start_server(respond, sock=socket):
        with running_gateway(tmp_path, "--routes", routes, "--no-auth") as gateway:
            async with gateway.http() as http:
                responses = [await http.post("/v1/completions", json={"model": "m"}) for _ in range(3)]
    assert {(each.status_code, each.content == b"{}") for each in responses} == {(status, status == 200)}


async def test_slow_uploads_past_the_connection_limit_are_refused_and_idle_connections_make_room(
    start_gateway, engine
):
    gateway = start_gateway("--max-connections", 10)
    body = b'{"model":"chat"}'
    head = request_head(f"Content-Length: {len(body)}")
    async with contextlib.AsyncExitStack() as stack:
        uploads = []
        for number in range(1, 11):
            uploads.append(await stack.enter_async_context(gateway.connection()))
            uploads[-1][1].write(head + body[:1])
            await gateway.metric_reaches(number, "body_bytes")

        async with gateway.http(KEY) as http:
            for _ in range(5):
                refused = await http.post("/v1/completions", content=b" " * MEGABYTE)
                assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
                assert "limit of 10 connections" in refused.json()["error"]["message"]
            assert await gateway.metric("refused_connections_total") == 5

            reader, writer = uploads[0]
            writer.write(body[1:])
            assert b"Hello there" in await reader.read()  # This ends when the gateway closes.
            assert (await http.post("/v1/completions", content=body)).status_code == 200
        assert await gateway.metric("body_bytes") == 9
