"""What the gateway measures of each endpoint's responses."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hack.paths import ROOT
from tests.support.cluster.prometheus import promtool
from tests.support.engines.scripted_engine import DONE, answer_well, token
from tests.support.gateway.process import HELLO

FIRST, BETWEEN = "time_to_first_token_seconds", "time_between_tokens_seconds"
CHAT = "/v1/chat/completions"
PAUSE = 0.05


@pytest.fixture
def growth(gateway):
    """A function that awaits a request, and returns what the request added to each metric."""

    async def totals():
        await gateway.metric_reaches(0, "requests_in_flight")
        return {
            sample.name.removeprefix("roundhouse_gateway_"): sample.value
            for family in text_string_to_metric_families((await gateway.operations("/metrics")).text)
            for sample in family.samples
            if sample.labels == {"model": "chat@default"}
        }

    async def measure(request):
        before = await totals()
        await request
        return {name: value - before.get(name, 0) for name, value in (await totals()).items()}

    return measure


def counts(added):
    return added[f"{FIRST}_count"], added[f"{BETWEEN}_count"], added["errors_total"]


def ask(http, path=CHAT, stream=True):
    return http.post(path, json={"model": "chat", "messages": HELLO, "stream": stream})


def named(kind):
    return f'event: {kind}\ndata: {{"type":"{kind}","response":{{}}}}\n\n'.encode()


def sends(*events):
    return lambda call: call.send(*events)


async def test_a_streams_time_is_split_at_its_first_token_and_shared_among_the_rest(growth, http, engine):
    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 11}}

    async def script(call):
        await call.begin()
        await asyncio.sleep(PAUSE)
        await call.send(token("a"))
        await asyncio.sleep(PAUSE)
        await call.send(token("ten more"), f"data: {json.dumps(usage)}\n\n".encode(), DONE)

    engine.script = script
    added = await growth(ask(http))
    assert counts(added) == (1, 1, 0)
    assert added[f"{FIRST}_sum"] >= PAUSE
    whole = added[f"{FIRST}_sum"] + 10 * added[f"{BETWEEN}_sum"]
    assert whole == pytest.approx(added["request_duration_seconds_sum"])


@pytest.mark.parametrize(
    ("request_", "script", "expected"),
    [
        pytest.param({"stream": False}, answer_well, (0, 0, 0), id="whole"),
        pytest.param({}, sends(token("a"), DONE), (1, 0, 0), id="one token"),
        pytest.param({}, sends(token("a"), token("b")), (0, 0, 1), id="broken"),
        pytest.param({}, lambda call: call.reply({"error": "no"}, 400), (0, 0, 0), id="refused"),
        pytest.param({}, lambda call: call.reply({"error": "no"}, 500), (0, 0, 1), id="failed"),
        pytest.param(
            {"path": "/v1/responses"},
            sends(named("response.created"), named("response.completed")),
            (0, 0, 0),
            id="announced",
        ),
    ],
)
async def test_what_counts(growth, http, engine, request_, script, expected):
    engine.script = script
    added = await growth(ask(http, **request_))
    await engine_recovers(http, engine)
    assert counts(added) == expected


async def engine_recovers(http, engine):
    """Clear the engine's failures. Otherwise the shared gateway might eject it in a later test."""
    engine.script = answer_well
    assert (await ask(http)).status_code == 200


async def test_a_stream_counts_although_its_client_gave_up(growth, client, engine):
    async def script(call):
        await call.send(token("a") + token("b"))
        await asyncio.Event().wait()

    async def give_up():
        async with await client.chat.completions.create(model="chat", messages=HELLO, stream=True) as stream:
            await anext(stream)

    engine.script = script
    assert counts(await growth(give_up())) == (1, 1, 0)


async def test_metrics_pass_promtool(gateway, http):
    await ask(http)
    text = (await gateway.operations("/metrics")).text
    assert f"{BETWEEN}_bucket" in text
    await asyncio.to_thread(promtool, "check", "metrics", stdin=text)


async def test_every_metric_is_in_the_manual(gateway):
    text = (await gateway.operations("/metrics")).text
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    names = [each.name.removeprefix("roundhouse_gateway_") for each in text_string_to_metric_families(text)]
    own = [name for name in names if not name.startswith("process_") and not name.endswith("_created")]
    assert [name for name in own if f"`{name}" not in manual] == []
