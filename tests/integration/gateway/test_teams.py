"""Many teams behind one gateway: shares, fallbacks, turns, limits, and what a key may see."""

import asyncio
import hashlib
import json
import re

import pytest
import yaml

from roundhouse.gateway.routes import FORWARDED, TGI_ROUTES, TRITON_ROUTES
from tests.support.engines.scripted_engine import DONE, answer_well, never_answer, token, url_of
from tests.support.gateway.process import HELLO, KEY, request_head, running_gateway, until

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def routes_file(sockets, tmp_path_factory):
    def route(name, backend, **fields):
        return {"name": name, "engine": "vllm", "backends": [url_of(sockets[backend])], **fields}

    routes = [
        route("stable", "first", engine="tgi"),
        route("canary", "second", aliases=["stable"], routing={"weight": 10}),
        route("narrow", "first", routing={"maxConcurrency": 1}),
        route("spills", "first", routing={"maxConcurrency": 1, "fallback": "spare"}),
        route("unlucky", "first", routing={"maxConcurrency": 1, "fallback": "gone"}),
        route("gone", "dead"),
        route("broken", "dead", routing={"fallback": "spare"}),
        route("spare", "second"),
        route("timed", "second"),
        route("mine", "dead", routing={"fallback": "secret"}),
        route("secret", "third", aliases=["mine", "hidden"]),
        route("secret", "third", namespace="other", engine="triton", aliases=["mine"]),
    ]
    user = {"userHeader": "X-User", "userRequestsPerMinute": 1}
    keys = [
        {"name": "all", "key": KEY},
        {"name": "quiet", "key": "quiet"},
        {"name": "scoped", "key": "scoped", "namespaces": ["default"], "models": ["mine"], "admin": True},
        {"name": "metered", "sha256": hashlib.sha256(b"metered").hexdigest(), "tokensPerMinute": 50},
        {"name": "burst", "key": "burst", "tokensPerMinute": 10_000},
        {"name": "front", "key": "front", **user},
        {"name": "old", "key": "old", "expires": "2020-01-01"},
    ]
    path = tmp_path_factory.mktemp("teams") / "routes.yaml"
    path.write_text(yaml.safe_dump({"routes": routes, "keys": keys}))
    return path


@pytest.fixture(scope="module")
def shared_gateway(routes_file):
    with running_gateway(routes_file.parent, "--routes", routes_file, "--max-held-requests", 40) as gateway:
        yield gateway


def ask(http, model, key=None, **more):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = {"model": model, "messages": HELLO, **more.pop("body", {})}
    return asyncio.create_task(http.post(CHAT, json=body, headers=headers | more.pop("headers", {})))


async def test_a_split_of_90_to_10_holds_on_tgis_routes_too(gateway, engines):
    async def script(call):
        is_tgi = call.request.path == "/generate"
        await (call.reply({"generated_text": "a"}) if is_tgi else call.send(token("a", "length"), DONE))

    engines[0].script = engines[1].script = script
    body = b'{"inputs": "a"}'
    async with gateway.connection() as (reader, writer):
        for _ in range(1000):
            writer.write(request_head(f"Content-Length: {len(body)}", path="/models/stable/generate") + body)
            assert b" 200 " in await reader.readuntil(b'"generated_text"')
    assert len(engines[0].calls) + len(engines[1].calls) == 1000
    assert 55 <= len(engines[1].calls) <= 150  # five standard deviations


async def test_a_fallback_takes_what_would_fail_or_wait(gateway, http, engines):
    fallbacks_before = await gateway.metric("fallbacks_total")
    assert (await ask(http, "broken")).headers["X-Roundhouse-Endpoint"] == "spare@default"
    engines[0].script = never_answer
    first = ask(http, "spills")
    await until(lambda: engines[0].calls)
    assert (await ask(http, "spills")).headers["X-Roundhouse-Endpoint"] == "spare@default"
    assert [call.json["model"] for call in engines[1].calls] == ["spare"] * 2
    assert await gateway.metric("fallbacks_total") == fallbacks_before + 2
    first.cancel()


async def test_with_a_dead_fallback_a_request_queues_and_one_that_leaves_pays(gateway, http, engine):
    engine.script = never_answer
    first = ask(http, "unlucky", body={"padding": "a" * 4000})
    await until(lambda: engine.calls)
    engine.script, second = answer_well, ask(http, "unlucky")
    await gateway.metric_reaches(1, "requests_held", model="unlucky@default")
    first.cancel()
    assert (await second).headers["X-Roundhouse-Endpoint"] == "unlucky@default"
    assert await gateway.metric("tokens_total", model="unlucky@default", kind="prompt") > 1000


async def test_one_keys_flood_does_not_starve_another(gateway, http, engine):
    turns = asyncio.Semaphore(0)

    async def answer_in_turn(call):
        await turns.acquire()
        await answer_well(call)

    engine.script = answer_in_turn
    flood = [ask(http, "narrow") for _ in range(60)]
    await until(lambda: sum(each.done() for each in flood) == 39)  # one runs, and twenty wait
    quiet = [ask(http, "narrow", "quiet", body={"user": "quiet"}) for _ in range(3)]
    await until(lambda: sum(each.done() for each in flood) == 42)
    for _ in range(21):
        turns.release()
    assert [each.status_code for each in await asyncio.gather(*quiet)] == [200] * 3
    assert sorted(each.status_code for each in await asyncio.gather(*flood)) == [200] * 18 + [429] * 42
    assert [index for index, call in enumerate(engine.calls) if "user" in call.json] == [2, 4, 6]


SPELLINGS = ["secret", "hidden", "secret@default", "secret@other", "mine@other", "SECRET", "%73ecret"]
SPELLINGS += ["mine/../secret", "mine%2F..%2Fsecret", "/secret", "secret%40default", "mine"]


async def test_a_key_neither_sees_nor_reaches_what_is_outside_its_scope(gateway, engines):
    async def call(method, path, name, host="gateway"):
        body = json.dumps({"model": name, "inputs": "a"})
        head = f"{method} {path} HTTP/1.1\r\nHost: {host}\r\nx-api-key: scoped\r\nConnection: close"
        async with gateway.connection() as (reader, writer):
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            return (await reader.read()).decode()

    routes = [*FORWARDED, *TGI_ROUTES.values(), *TRITON_ROUTES.values()]
    for name in SPELLINGS:
        for method, path in [(each.method, each.path.format(model="m")) for each in routes]:
            for prefix, named in (("", name), (f"/models/{name}", "mine"), ("/models/mine", name)):
                response = await call(method, prefix + path, named, host=f"{name}.other")
                assert response[9] in "45" or "Endpoint: mine@default" in response, response
                assert name != "mine" or "secret" not in response
        for method, path in (("GET", "/v1/models/{}"), ("POST", "/roundhouse/v1/models/{}/load")):
            response = await call(method, path.format(name), name)
            assert name == "mine" or response[9:12] == "404", response
    for path in ("/v1/models", "/roundhouse/v1/models", "/v1/models/mine", "/models/mine/v1/models"):
        response = await call("GET", path, "")
        assert (response[9:12], "secret" in response, "hidden" in response) == ("200", False, False)
    assert engines[2].calls == []


async def test_tokens_of_a_stream_are_counted_unseen_and_limit_the_key(gateway, http, engines):
    async def as_vllm(call):
        usage = b'data: {"choices":[],"usage":{"prompt_tokens":700,"completion_tokens":2}}\n\n'
        asked = call.json.get("stream_options", {}).get("include_usage")
        await call.send(token("a"), token("b", "stop"), usage if asked else b"", DONE)

    engines[1].script = as_vllm
    response = await ask(http, "spare", "metered", body={"stream": True})
    assert response.content == token("a") + token("b", "stop") + DONE
    await gateway.metric_reaches(700, "tokens_total", key="metered", model="spare@default", kind="prompt")
    refused = await ask(http, "spare", "metered")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert int(refused.headers["Retry-After"]) > 600


async def logged_tokens(gateway, request_id):
    """Wait for a request's line in the access log. Return its counts, and whether they are estimates."""
    line = await until(lambda: re.search(rf'.*"requestId":"{request_id}".*}}', gateway.log))
    entry = json.loads(line[0])
    return entry["promptTokens"], entry["completionTokens"], entry["estimated"]


async def test_a_burst_of_long_requests_overruns_a_token_limit_by_one_request(gateway, http, engines):
    may_answer = asyncio.Event()

    async def answer_at_full_length(call):
        await may_answer.wait()
        await call.reply({"usage": {"prompt_tokens": 10, "completion_tokens": call.json["max_tokens"]}})

    engines[1].script = answer_at_full_length
    burst = [ask(http, "spare", "burst", body={"max_tokens": 4096}) for _ in range(20)]
    await until(lambda: sum(each.done() for each in burst) + len(engines[1].calls) == 20)
    may_answer.set()
    waits = [response.headers.get("Retry-After") for response in await asyncio.gather(*burst)]
    assert (waits.count(None), waits.count("1")) == (3, 17)


async def test_counts_at_the_start_of_a_long_answer_are_read(gateway, http, engines):
    answer = {"usage": {"prompt_tokens": 256_000}, "data": [{"embedding": [-0.0123456789] * 768}] * 100}
    engines[1].script = lambda call: call.reply(answer)
    await ask(http, "spare", headers={"X-Request-Id": "long"})
    assert await logged_tokens(gateway, "long") == (256_000, 0, False)


async def test_a_client_that_leaves_a_stream_pays_for_its_prompt_and_what_it_got(gateway, http, engines):
    next_event = asyncio.Semaphore(1)

    async def eight_tokens_an_event(call):
        for _ in range(30):
            await next_event.acquire()  # One event at a time, so that the events take the fast path.
            await call.send(token("data: a " * 4))
        await never_answer(call)

    engines[1].script = eight_tokens_an_event
    body = {"model": "spare", "messages": [{"role": "user", "content": "abc " * 120_000}], "stream": True}
    async with http.stream("POST", CHAT, json=body, headers={"X-Request-Id": "left"}) as response:
        lines = response.aiter_lines()
        for _ in range(30):
            assert "data: a" in await anext(lines) + await anext(lines)
            next_event.release()
    assert await logged_tokens(gateway, "left") == (pytest.approx(120_000, abs=50), 240, True)


async def test_an_abandoned_whole_answer_costs_its_time_up_to_its_length(gateway, http, engines):
    async def very_fast(call):
        await asyncio.sleep(0.15)
        await call.reply({"usage": {"prompt_tokens": 1, "completion_tokens": 10**9}})

    engines[1].script = very_fast
    await ask(http, "timed")
    engines[1].script = never_answer
    request = ask(http, "timed", body={"n": 2, "max_tokens": 4000}, headers={"X-Request-Id": "abandoned"})
    await until(lambda: len(engines[1].calls) == 2)
    await asyncio.sleep(0.01)
    request.cancel()
    assert (await logged_tokens(gateway, "abandoned"))[1:] == (8000, True)
    await engines[1].calls[1].abandoned.wait()


async def test_deeply_nested_stream_options_are_refused(http, engines):
    options = json.loads('{"a":' * 300 + "1" + "}" * 300)
    response = await ask(http, "spare", body={"stream": True, "stream_options": options})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "stream_options")
    assert engines[1].calls == []


async def test_users_of_one_key_are_limited_apart_and_an_old_key_says_so(http):
    users = ("ann", "ann", "bo")
    responses = [await ask(http, "spare", "front", headers={"X-User": user}) for user in users]
    assert [each.status_code for each in responses] == [200, 429, 200]
    assert "expired at 2020-01-01" in (await ask(http, "spare", "old")).json()["error"]["message"]


async def test_no_label_grows_with_what_clients_send(gateway, http):
    async def series_after(numbers):
        for number in numbers:
            await ask(http, f"m{number}", headers={"X-Request-Id": f"r{number}"})
            await ask(http, "spare", f"key{number}")
            await ask(http, "spare", "front", headers={"X-User": f"u{number}"})
            await http.get(f"/v1/models/m{number}"), await http.get(f"/p{number}")
        return len((await gateway.operations("/metrics")).text.splitlines())

    assert await series_after(range(2)) == await series_after(range(2, 12))
