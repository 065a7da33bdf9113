"""A gateway that watches a scripted API server, in which tests play the operator and the kubelet."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from roundhouse.api.limits import LIMITS_ANNOTATION
from tests.support.gateway.objects import condition, demand_secret, endpoint, key_secret, pod
from tests.support.gateway.process import KEY, Gateway, running_gateway, until
from tests.support.kube.scripted_api_server import ScriptedApiServer

ENDPOINTS = "inferenceendpoints"
TOKEN = "token-of-the-tests"
AVAILABLE = condition("Available", "True")


@asynccontextmanager
async def scripted_cluster(folder):
    async with ScriptedApiServer().serving(folder / "kubeconfig") as api:
        api.put("secrets", key_secret("admin", key=KEY, namespaces="*", admin="true"))
        api.put("secrets", key_secret("user", key="user-key", namespaces="team"))
        api.put("secrets", key_secret("lab", key="lab-key", namespaces="lab", admin="true"))
        api.put("secrets", demand_secret(TOKEN))
        yield api


@asynccontextmanager
async def synced_gateway(folder, kubeconfig, *flags):
    with running_gateway(folder, *flags, KUBECONFIG=str(kubeconfig)) as gateway:

        async def ready():
            return (await gateway.operations("/readyz")).status_code == 200

        await until(ready)
        yield gateway


@dataclass
class Stage:
    """One endpoint, which is asleep at first."""

    api: ScriptedApiServer
    gateway: Gateway
    name: str
    port: int
    spec: dict = field(default_factory=dict)

    @property
    def full_name(self):
        return f"{self.name}@team"

    @property
    def uid(self):
        return f"uid-{self.name}-1"

    async def report(self, phase="Sleeping", conditions=(AVAILABLE,), status=None, **spec):
        """Returns once the gateway has seen it."""
        self.spec |= spec
        item = endpoint(self.name, phase=phase, conditions=conditions, **self.spec)
        item["status"] |= {"model": (mark := f"org/{uuid.uuid4()}"), **(status or {})}
        self.api.put(ENDPOINTS, item)

        async def seen():
            return (await self.entry() or {}).get("model") == mark

        await until(seen)

    async def fail(self, status=None):
        cause = condition("Available", "False", "HostOutOfMemory", "Raise the limit.")
        await self.report("Failed", [cause], status)

    def delete(self):
        self.api.delete(ENDPOINTS, endpoint(self.name))

    def pod(self, number=1, make=pod, most=None, **options):
        item = make(f"{self.name}-{number}", of=self.name, **{"port": self.port, **options})
        if most:
            item["metadata"]["annotations"][LIMITS_ANNOTATION] = json.dumps({"maxConcurrentRequests": most})
        return item

    def put(self, item):
        self.api.put("pods", item)

    async def entry(self):
        async with self.gateway.http(KEY) as http:
            listed = (await http.get("/roundhouse/v1/models")).json()["data"]
        return next((each for each in listed if each["name"] == self.name), None)

    async def reaches(self, value, metric, **labels):
        await self.gateway.metric_reaches(value, metric, model=self.full_name, **labels)

    def ask(self, http, **fields):
        return asyncio.create_task(http.post("/v1/completions", json={"model": self.name, **fields}))

    async def hold(self, http, count, **fields):
        """Sends requests one by one, so that their order is known."""
        tasks = []
        for number in range(count):
            tasks.append(self.ask(http, n=number, **fields))
            await self.reaches(number + 1, "requests_held")
        return tasks

    @asynccontextmanager
    async def demand(self):
        """This model's entries in the demand stream, as they come."""
        entries = Entries()

        async def read(response):
            async for line in response.content:
                if (entry := json.loads(line).get(self.full_name)) is not None:
                    entries.append(entry)

        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session,
            session.get(f"{self.gateway.ops_url}/demand", raise_for_status=True) as response,
        ):
            entries.reading = asyncio.create_task(read(response))
            try:
                yield entries
            finally:
                entries.reading.cancel()


class Entries(list):
    async def reaches(self, **fields):
        """Absent fields count as 0."""
        await until(lambda: self and all(self[-1].get(name, 0) == value for name, value in fields.items()))
        return self[-1]
