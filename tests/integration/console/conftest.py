"""One browser, gateway and llama.cpp for all. The API server is scripted, and tests play the operator."""

import asyncio
import subprocess
from contextlib import AsyncExitStack

import httpx
import pytest
import pytest_asyncio

from hack import models
from hack.process import free_port
from hack.tools import tool
from roundhouse.api.names import ENGINE_LABEL, ENGINE_STATE_LABEL
from tests.support.engines.scripted_engine import ScriptedEngine, listener
from tests.support.gateway.browser import chromium, console_at
from tests.support.gateway.cluster import AVAILABLE, ENDPOINTS, scripted_cluster, synced_gateway
from tests.support.gateway.objects import condition, endpoint, pod, stopping
from tests.support.gateway.process import KEY, until

fixture = pytest_asyncio.fixture(loop_scope="session")
shared_fixture = pytest_asyncio.fixture(scope="package", loop_scope="session")


class Scene:
    """Endpoints in the states that the operator reports. Their pods are all the one engine at `port`."""

    def __init__(self, api, gateway, port):
        self.api, self.gateway, self.port = api, gateway, port
        self._specs, self._objects = {}, {}

    def add(self, name, namespace="team", *, pool=None, model="org/smol", accelerator=None, **spec):
        spec = {"engine": "llamacpp", "model": model, **spec} | ({"pool": {"name": pool}} if pool else {})
        self._specs[name] = namespace, spec, accelerator or ("nvidia x1" if pool else "cpu")
        self.sleep(name)

    def report(self, name, phase, *conditions):
        namespace, spec, accelerator = self._specs[name]
        item = endpoint(name, namespace, phase=phase, conditions=conditions, **spec)
        item["status"]["accelerator"] = accelerator
        self._put(ENDPOINTS, name, item)

    def serve(self, name, port=None, **options):
        namespace, spec, _ = self._specs[name]
        item = pod(f"{name}-1", namespace, of=name, port=port or self.port, **options)
        item["metadata"]["labels"][ENGINE_LABEL] = spec["engine"]
        self._put("pods", name, item)
        self.report(name, "Ready", AVAILABLE, condition("Ready", "True", "Serving", "1 of 1 replicas ready"))

    def drain(self, name):
        item = self._objects["pods", name]
        self._put("pods", name, stopping(item | {"metadata": dict(item["metadata"])}))

    def suspend(self, name):
        item = self._objects["pods", name]
        labels = item["metadata"]["labels"] | {ENGINE_STATE_LABEL: "suspended"}
        self._put("pods", name, item | {"metadata": item["metadata"] | {"labels": labels}})
        self.report(name, "Standby", AVAILABLE, condition("Ready", "True", "Standby", "it keeps its pod"))

    def sleep(self, name, why="it was idle"):
        if item := self._objects.pop(("pods", name), None):
            self.api.delete("pods", item)
        asleep = condition("Ready", "True", "Sleeping", f"{why}; the next request starts it")
        self.report(name, "Sleeping", AVAILABLE, asleep)

    def wait(self, name, message):
        self.report(name, "Waiting", AVAILABLE, condition("Ready", "False", "WaitingForDevices", message))

    def fail(self, name, reason, message):
        causes = [("Available", "False"), ("Degraded", "True")]
        self.report(name, "Failed", *(condition(*each, reason, message) for each in causes))

    async def holds(self, name, count=1):
        await self.gateway.metric_reaches(count, "requests_held", model=f"{name}@team")

    async def clear(self):
        while self._objects:
            (plural, _), item = self._objects.popitem()
            self.api.delete(plural, item)

        async def is_empty():
            return not (await http.get("/v1/models")).json()["data"]

        async with self.gateway.http(KEY) as http:
            await until(is_empty)

    def _put(self, plural, name, item):
        self._objects[plural, name] = item
        self.api.put(plural, item)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@shared_fixture
async def api(folder):
    async with scripted_cluster(folder) as api:
        yield api


@shared_fixture
async def gateway(api, folder):
    async with synced_gateway(folder, folder / "kubeconfig", "--open-model", "free@lab") as gateway:
        yield gateway


@shared_fixture
async def browser():
    async with chromium() as browser:
        yield browser


@shared_fixture
async def llamacpp():
    port = free_port()
    command = [tool("llama-server"), "--model", models.directory() / models.GGUF_F32, "--port", str(port)]
    command += ["--ctx-size", "4096", "--parallel", "2", "--threads", "1", "--log-disable"]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.DEVNULL)

    async def is_healthy():
        try:
            return (await http.get("/health")).is_success
        except httpx.ConnectError:
            return False

    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            await until(is_healthy)
            yield http
    finally:
        process.kill()
        await process.wait()


@fixture
async def faulty():
    with listener() as bound:
        async with ScriptedEngine().serving(bound) as engine:
            engine.port = bound.getsockname()[1]
            yield engine


@fixture
async def scene(api, gateway, llamacpp):
    scene = Scene(api, gateway, llamacpp.base_url.port)
    yield scene
    await scene.clear()


@fixture
async def visit(browser, gateway, scene):
    async with AsyncExitStack() as stack:
        yield lambda key=KEY, url=gateway.url, **options: stack.enter_async_context(
            console_at(browser, url, key, **options)
        )
