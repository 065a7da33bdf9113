"""The routes under /roundhouse: the overview, `load` and `unload`."""

import asyncio
import socket
from dataclasses import replace

import pytest

from roundhouse.cli.client.target import Target
from roundhouse.cli.commands.load.run import load_or_unload
from roundhouse.cli.options import Format
from tests.support.engines.scripted_engine import never_answer
from tests.support.gateway.cluster import AVAILABLE
from tests.support.gateway.objects import condition, key_secret, stopping
from tests.support.gateway.process import KEY, until

pytestmark = pytest.mark.asyncio(loop_scope="session")

MODELS = "/roundhouse/v1/models"


def command(http, endpoint, verb):
    return asyncio.create_task(http.post(f"{MODELS}/{endpoint.name}/{verb}"))


def failed_start(attempts):
    return {"failedStart": {"attempts": attempts, "time": f"2026-01-01T00:00:0{attempts}Z"}}


async def test_load_waits_like_a_request_and_responds_with_the_entry(endpoint, http):
    async with endpoint.demand() as demand:
        load = command(http, endpoint, "load")
        assert "loadSeconds" in await demand.reaches(waiting=1)
        ready = condition("Ready", "True", "Serving", "1 of 1.")
        await endpoint.set_status("Ready", [ready], {"accelerator": "nvidia x1"}, pool={"name": "lab"})
        assert not load.done()
        endpoint.put_pod(endpoint.pod())
        entry = (await load).json()
        assert await demand.reaches(waiting=0) == {}
    assert entry == await endpoint.overview_entry()
    assert entry.pop("model").startswith("org/")
    assert entry == {
        "name": endpoint.name,
        "namespace": "team",
        "engine": "vllm",
        "task": "generate",
        "state": "Ready",
        "degraded": False,
        "manageable": True,
        "requestsByKey": {},
        "reason": "Serving",
        "message": "1 of 1.",
        "pool": "lab",
        "accelerator": "nvidia x1",
        "share": None,
        "lastWake": None,
        "readyReplicas": 1,
        "pods": [
            {
                "name": f"{endpoint.name}-1",
                "node": "node-1",
                "ready": True,
                "stopping": False,
                "engineState": "awake",
                "shareBytes": None,
            }
        ],
        "inFlight": 0,
        "waiting": 0,
        "idleSeconds": None,
    }


@pytest.mark.parametrize("works", [True, False])
async def test_load_has_a_failed_start_retried_and_ends_at_the_next_failure(endpoint, http, works):
    await endpoint.fail(failed_start(1))
    async with endpoint.demand() as demand:
        load = command(http, endpoint, "load")
        await demand.reaches(waiting=1)
        if works:
            await endpoint.set_status("Loading", [], failed_start(1))
            endpoint.put_pod(endpoint.pod())
            await endpoint.set_status("Ready")
        else:
            cause = condition("Degraded", "True", "EngineCrashed", "Again.")
            await endpoint.set_status("Failed", [AVAILABLE, cause], failed_start(2))
        response = await load
    assert (response.status_code, "EngineCrashed: Again." in response.text) == (
        (200, False) if works else (503, True)
    )


async def test_load_cannot_start_a_stopped_endpoint(endpoint, http):
    await endpoint.set_status("Stopped", [], replicas=0)
    assert "spec.replicas is 0" in (await command(http, endpoint, "load")).text


async def test_unload_lasts_until_the_pods_that_it_knew_are_stopping(endpoint, http):
    endpoint.put_pod(endpoint.pod())
    await endpoint.set_status("Ready")
    async with endpoint.demand() as demand:
        unload = command(http, endpoint, "unload")
        await demand.reaches(unload=True)
        endpoint.put_pod(endpoint.pod(2))  # a load at another gateway
        endpoint.put_pod(stopping(endpoint.pod()))
        assert [each["stopping"] for each in (await unload).json()["pods"]] == [True, False]
        await demand.reaches(unload=False)


async def test_unloading_a_sleeping_endpoint_asks_for_nothing(endpoint, http):
    async with endpoint.demand() as demand:
        assert (await command(http, endpoint, "unload")).json()["state"] == "Sleeping"
    assert not demand


async def test_without_an_operator_load_and_unload_give_up(endpoint, start_gateway):
    short_timeouts = {
        "roundhouse.gateway.handlers.admin.OPERATOR_RETRY_SECONDS": 0.5,
        "roundhouse.gateway.handlers.admin.UNLOAD_TIMEOUT_SECONDS": 0.5,
    }
    endpoint = replace(endpoint, gateway=await start_gateway(constants=short_timeouts))
    endpoint.put_pod(endpoint.pod())
    await endpoint.metric_reaches(1, "backends")
    failed = replace(endpoint, name=f"failed-{endpoint.name}")
    await failed.fail()
    async with endpoint.gateway.http(KEY) as http:
        load, unload = await asyncio.gather(command(http, failed, "load"), command(http, endpoint, "unload"))
    assert (load.status_code, "HostOutOfMemory" in load.text) == (503, True)
    assert (unload.status_code, unload.json()["error"]["code"]) == (503, "unload_timeout")
    failed.delete()


@pytest.mark.parametrize(
    ("key", "status", "sees"), [(None, 401, False), ("user-key", 403, True), ("lab-key", 404, False)]
)
async def test_who_may_see_and_who_may_manage(endpoint, key, status, sees):
    async with endpoint.gateway.http(key) as http:
        assert (endpoint.name in (await http.get(MODELS)).text) == sees
        for verb in ("load", "unload"):
            assert (await command(http, endpoint, verb)).status_code == status


async def test_use_is_summed_over_gateways_and_needs_no_key_under_no_auth(
    endpoint, engine, http, start_gateway
):
    peers = endpoint.gateway.ops_url.removeprefix("http://")
    second = replace(endpoint, gateway=await start_gateway("--no-auth", "--peers", peers))
    engine.script = never_answer
    async with second.gateway.http() as keyless:
        tasks = await endpoint.enqueue(http, 2) + await second.enqueue(keyless, 1)
        assert (await second.overview_entry())["waiting"] == 3
        endpoint.put_pod(endpoint.pod())
        await until(lambda: len(engine.calls) == 3)
        await endpoint.set_status("Ready")
        entry = (await command(keyless, endpoint, "load")).json()
        assert (entry["inFlight"], entry["waiting"], entry["idleSeconds"]) == (3, 0, None)
        assert (await keyless.get(MODELS)).json()["complete"]
        for task in tasks:
            task.cancel()
        for each in (endpoint, second):
            await each.metric_reaches(0, "requests_in_flight")
        assert (await second.overview_entry())["idleSeconds"] >= 0


async def test_only_an_admin_of_the_model_sees_other_keys_behind_its_requests(endpoint, start_gateway):
    peers = endpoint.gateway.ops_url.removeprefix("http://")
    second = replace(
        endpoint, gateway=await start_gateway("--peers", peers, "--open-model", endpoint.full_name)
    )

    async def seen_by(key):
        async with second.gateway.http(key) as http:
            listed = (await http.get(MODELS)).json()["data"]
        return next(each["requestsByKey"] for each in listed if each["name"] == endpoint.name)

    async with endpoint.gateway.http("user-key") as user, second.gateway.http(KEY) as admin:
        tasks = await endpoint.enqueue(user, 2) + await second.enqueue(admin, 1)
        assert await seen_by(KEY) == {"user": 2, "admin": 1}
        assert await seen_by("user-key") == {"user": 2}
        assert await seen_by("lab-key") == {}  # an admin elsewhere, who sees this model because it is open
        for task in tasks:
            task.cancel()


@pytest.fixture
def reserved_address():
    """An address that refuses connections until a gateway listens there. No other test can get its port."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reservation.getsockname()[1]}"


@pytest.mark.parametrize("peer_is_itself", [True, False])
async def test_a_gateway_counts_itself_once_and_says_when_a_peer_is_silent(
    endpoint, start_gateway, reserved_address, peer_is_itself
):
    flags = ["--peers", reserved_address, "--open-model", endpoint.full_name]
    if peer_is_itself:
        flags += ["--ops-listen", reserved_address]
    endpoint = replace(endpoint, gateway=await start_gateway(*flags))
    async with endpoint.gateway.http(KEY) as http, endpoint.gateway.http("lab-key") as outsider:
        [task] = await endpoint.enqueue(http, 1)
        assert (await endpoint.overview_entry())["waiting"] == 1
        assert (await http.get(MODELS)).json()["complete"] == peer_is_itself
        assert (await command(outsider, endpoint, "unload")).status_code == 404  # open to use, not to manage
        task.cancel()


async def test_a_key_for_an_alias_uses_lists_and_loads_the_endpoint_under_that_name_only(
    api, gateway, endpoint, monkeypatch, capsys
):
    api.put("secrets", key_secret("follower", key="follower-key", models="shared@team", admin="true"))
    endpoint.put_pod(endpoint.pod(adapters={"sql": {"model": "sql"}}))
    await endpoint.set_status("Ready", aliases=["shared"], adapters=[{"name": "sql"}])
    async with gateway.http("follower-key") as http:

        async def is_served():
            return (await endpoint.ask(http, model="shared")).status_code == 200

        await until(is_served)
        for path in ("/v1/models", "/models/shared/v1/models"):
            assert [each["id"] for each in (await http.get(path)).json()["data"]] == ["shared"]
        (entry,) = (await http.get(MODELS)).json()["data"]
        assert (entry["name"], entry["manageable"]) == (endpoint.name, False)
        monkeypatch.setenv("ROUNDHOUSE_API_KEY", "follower-key")
        target = Target.from_flags(url=gateway.url, context=None, gateway_namespace=None, namespace=None)
        await asyncio.to_thread(load_or_unload, "load", "shared", target, Format.TEXT)
        assert f"{endpoint.full_name} is ready" in capsys.readouterr().out
        refused = [endpoint.ask(http), command(http, endpoint, "load"), command(http, endpoint, "unload")]
        assert [each.status_code for each in await asyncio.gather(*refused)] == [404] * 3
