"""Demand and drain queries."""

import asyncio
import json

import httpx
import pytest

from tests.support.engines.scripted_engine import DONE, token
from tests.support.gateway.cluster import TOKEN
from tests.support.gateway.objects import demand_secret, stopping
from tests.support.gateway.process import KEY, until

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.mark.parametrize("path", ["/demand", "/usage"])
@pytest.mark.parametrize("given", [b"", b"Bearer", f"Bearer {KEY}", f"Basic {TOKEN}", b"Bearer \xff"])
async def test_demand_needs_the_shared_secret(gateway, http, path, given):
    assert (await http.get(gateway.ops_url + path, headers={"Authorization": given})).status_code == 401


@pytest.mark.slow
async def test_a_stream_ends_with_its_secret_and_no_secret_admits_nobody(api, stage, http):
    async with stage.demand() as demand:
        api.delete("secrets", demand_secret(TOKEN))
        try:
            await demand.reading
            empty = await http.get(f"{stage.gateway.ops_url}/demand", headers={"Authorization": "Bearer"})
            assert empty.status_code == 401
        finally:
            api.put("secrets", demand_secret(TOKEN + "\r\n"))

    async def admitted():
        url = f"{stage.gateway.ops_url}/usage"
        return (await http.get(url, headers={"Authorization": f"Bearer {TOKEN}"})).is_success

    await until(admitted)
    assert TOKEN not in stage.gateway.log


async def test_a_short_request_counts_and_a_deleted_model_is_forgotten(stage, http):
    async def first_line():
        url, headers = f"{stage.gateway.ops_url}/demand", {"Authorization": f"Bearer {TOKEN}"}
        async with http.stream("GET", url, headers=headers) as stream:
            return json.loads(await anext(stream.aiter_lines()))

    stage.put(stage.pod())
    await stage.reaches(1, "backends")
    async with stage.demand() as demand:
        await stage.ask(http)
        await demand.reaches(inFlight=0)
        assert demand[0]["inFlight"] == 1
        assert (await first_line())[stage.full_name].keys() == {"idleSeconds"}
        stage.delete()
        await until(lambda: demand[-1] == {})
    assert stage.full_name not in await first_line()


async def drained(stage, uid=None, source="127.0.0.2"):
    """As a hook asks. The scripted pods have the address 127.0.0.1."""
    port = httpx.URL(stage.gateway.ops_url).port
    reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(source, 0))
    writer.write(f"GET /drained/{uid or stage.uid} HTTP/1.0\r\n\r\n".encode())
    answer = await reader.read()
    writer.close()
    return int(answer.split()[1])


async def test_a_pod_is_drained_once_it_is_neither_routed_to_nor_answering(stage, engine, http):
    go_on = asyncio.Event()

    async def script(call):
        await call.send(token("Hello"))
        await go_on.wait()
        await call.send(DONE)

    engine.script = script
    stage.put(stage.pod())
    await stage.reaches(1, "backends")
    assert await asyncio.gather(drained(stage), drained(stage, "unknown")) == [409, 200]
    task = stage.ask(http, stream=True)
    await until(lambda: engine.calls)
    stage.api.delete("pods", stopping(stage.pod()))
    await stage.reaches(0, "backends")
    assert await drained(stage) == 409
    go_on.set()
    assert (await task).content.endswith(DONE)
    assert await drained(stage) == 200


async def test_a_pod_that_asks_for_itself_gets_no_more_requests_until_it_restarts(stage, engine, http):
    stage.put(pod := stage.pod())
    await stage.reaches(1, "backends")
    assert await drained(stage, source="127.0.0.1") == 200
    stage.put(pod)
    [task] = await stage.hold(http, 1)
    assert not engine.calls
    stage.put(
        pod | {"status": pod["status"] | {"containerStatuses": [{"name": "engine", "restartCount": 1}]}}
    )
    assert (await task).status_code == 200
