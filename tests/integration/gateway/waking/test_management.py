"""The routes under /roundhouse."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.engines.scripted_engine import never_answer, refusing_socket
from tests.support.gateway.cluster import AVAILABLE
from tests.support.gateway.objects import condition, stopping
from tests.support.gateway.process import KEY, until

pytestmark = pytest.mark.asyncio(loop_scope="session")

MODELS = "/roundhouse/v1/models"


def command(http, stage, verb):
    return asyncio.create_task(http.post(f"{MODELS}/{stage.name}/{verb}"))


def failed_start(attempts):
    return {"failedStart": {"attempts": attempts, "time": f"2026-01-01T00:00:0{attempts}Z"}}


async def test_load_waits_like_a_request_and_answers_with_the_entry(stage, http):
    async with stage.demand() as demand:
        load = command(http, stage, "load")
        assert "loadSeconds" in await demand.reaches(waiting=1)
        ready = condition("Ready", "True", "Serving", "1 of 1.")
        await stage.report("Ready", [ready], {"accelerator": "nvidia x1"}, pool={"name": "lab"})
        assert not load.done()
        stage.put(stage.pod())
        entry = (await load).json()
        assert await demand.reaches(waiting=0) == {}
    assert entry == await stage.entry()
    assert entry.pop("model").startswith("org/")
    assert entry == {
        "name": stage.name,
        "namespace": "team",
        "engine": "vllm",
        "task": "generate",
        "state": "Ready",
        "degraded": False,
        "manageable": True,
        "reason": "Serving",
        "message": "1 of 1.",
        "pool": "lab",
        "accelerator": "nvidia x1",
        "readyReplicas": 1,
        "pods": [{"name": f"{stage.name}-1", "node": "node-1", "ready": True, "stopping": False}],
        "inFlight": 0,
        "waiting": 0,
        "idleSeconds": None,
    }


@pytest.mark.parametrize("works", [True, False])
async def test_load_has_a_failed_start_retried_and_ends_at_the_next_failure(stage, http, works):
    await stage.fail(failed_start(1))
    async with stage.demand() as demand:
        load = command(http, stage, "load")
        await demand.reaches(waiting=1)
        if works:
            await stage.report("Loading", [], failed_start(1))
            stage.put(stage.pod())
            await stage.report("Ready")
        else:
            cause = condition("Degraded", "True", "EngineCrashed", "Again.")
            await stage.report("Failed", [AVAILABLE, cause], failed_start(2))
        answer = await load
    assert (answer.status_code, "EngineCrashed: Again." in answer.text) == (
        (200, False) if works else (503, True)
    )


async def test_load_cannot_start_a_stopped_model(stage, http):
    await stage.report("Stopped", [], replicas=0)
    assert "spec.replicas is 0" in (await command(http, stage, "load")).text


async def test_unload_lasts_until_the_pods_that_it_knew_are_stopping(stage, http):
    stage.put(stage.pod())
    await stage.report("Ready")
    async with stage.demand() as demand:
        unload = command(http, stage, "unload")
        await demand.reaches(unload=True)
        stage.put(stage.pod(2))  # a load at another gateway
        stage.put(stopping(stage.pod()))
        assert [each["stopping"] for each in (await unload).json()["pods"]] == [True, False]
        await demand.reaches(unload=False)


async def test_unloading_a_sleeping_model_asks_for_nothing(stage, http):
    async with stage.demand() as demand:
        assert (await command(http, stage, "unload")).json()["state"] == "Sleeping"
    assert not demand


@pytest.mark.slow
async def test_without_an_operator_both_give_up(stage, http):
    stage.put(stage.pod())
    failed = replace(stage, name=f"failed-{stage.name}")
    await failed.fail()
    load, unload = await asyncio.gather(command(http, failed, "load"), command(http, stage, "unload"))
    assert (load.status_code, "HostOutOfMemory" in load.text) == (503, True)
    assert (unload.status_code, unload.json()["error"]["code"]) == (503, "unload_timeout")
    failed.delete()


@pytest.mark.parametrize(
    ("key", "status", "sees"), [(None, 401, False), ("user-key", 403, True), ("lab-key", 404, False)]
)
async def test_who_may_see_and_who_may_manage(stage, key, status, sees):
    async with stage.gateway.http(key) as http:
        assert (stage.name in (await http.get(MODELS)).text) == sees
        for verb in ("load", "unload"):
            assert (await command(http, stage, verb)).status_code == status


@pytest.mark.slow
async def test_use_is_summed_over_gateways_and_needs_no_key_under_no_auth(stage, engine, http, start_gateway):
    peers = stage.gateway.ops_url.removeprefix("http://")
    second = replace(stage, gateway=await start_gateway("--no-auth", "--peers", peers))
    engine.script = never_answer
    async with second.gateway.http() as keyless:
        tasks = await stage.hold(http, 2) + await second.hold(keyless, 1)
        assert (await second.entry())["waiting"] == 3
        stage.put(stage.pod())
        await until(lambda: len(engine.calls) == 3)
        await stage.report("Ready")
        entry = (await command(keyless, stage, "load")).json()
        assert (entry["inFlight"], entry["waiting"], entry["idleSeconds"]) == (3, 0, None)
        assert (await keyless.get(MODELS)).json()["complete"]
        for task in tasks:
            task.cancel()
        for each in (stage, second):
            await each.reaches(0, "requests_in_flight")
        assert (await second.entry())["idleSeconds"] >= 0


@pytest.mark.slow
@pytest.mark.parametrize("itself", [True, False])
async def test_a_gateway_counts_itself_once_and_says_when_a_peer_is_silent(stage, start_gateway, itself):
    with refusing_socket() as unused:
        peers = f"127.0.0.1:{unused.getsockname()[1]}"
    flags = ["--peers", peers, "--open-model", stage.full_name, *(["--ops-listen", peers] if itself else [])]
    stage = replace(stage, gateway=await start_gateway(*flags))
    async with stage.gateway.http(KEY) as http, stage.gateway.http("lab-key") as outsider:
        [task] = await stage.hold(http, 1)
        assert (await stage.entry())["waiting"] == 1
        assert (await http.get(MODELS)).json()["complete"] == itself
        assert (await command(outsider, stage, "unload")).status_code == 404  # open to use, not to manage
        task.cancel()
