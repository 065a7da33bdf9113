"""One watching gateway for all of these. Each test has an endpoint and a scripted engine of its own."""

import itertools
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from tests.support.engines.scripted_engine import ScriptedEngine, listener
from tests.support.gateway.cluster import Stage, scripted_cluster, synced_gateway
from tests.support.gateway.process import KEY

# The scripted API server runs in the tests' own event loop, so they share one.
fixture = pytest_asyncio.fixture(loop_scope="session")
shared_fixture = pytest_asyncio.fixture(scope="package", loop_scope="session")
numbers = itertools.count()


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("waking")


@shared_fixture
async def api(folder):
    async with scripted_cluster(folder) as api:
        yield api


@shared_fixture
async def watching_gateway(api, folder):
    async with synced_gateway(folder, folder / "kubeconfig") as gateway:
        yield gateway


@fixture
async def gateway(watching_gateway):
    yield watching_gateway
    for name in ("requests_in_flight", "requests_held", "body_bytes"):
        await watching_gateway.metric_reaches(0, name)
    assert "Traceback" not in watching_gateway.log


@fixture
async def start_gateway(api, folder, tmp_path):
    async with AsyncExitStack() as stack:
        yield lambda *flags: stack.enter_async_context(
            synced_gateway(tmp_path, folder / "kubeconfig", *flags)
        )


@fixture
async def engine():
    with listener() as bound:
        async with ScriptedEngine().serving(bound) as engine:
            engine.port = bound.getsockname()[1]
            yield engine


@fixture
async def stage(api, gateway, engine):
    stage = Stage(api, gateway, f"model{next(numbers)}", engine.port)
    await stage.report()
    yield stage
    stage.delete()


@fixture
async def http(gateway):
    async with gateway.http(KEY) as client:
        yield client
