"""A namespace in the development cluster, in which a benchmark serves models and times their first token."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

import httpx

from benchmarks import dev_cluster
from hack import cluster, install
from hack.clients import apply, get, kubectl
from hack.process import HackError
from roundhouse.api.names import API_VERSION, ENDPOINT_LABEL, HEAD_ROLE, POOL_KIND, ROLE_LABEL, Object
from roundhouse.api.objects import Pod
from roundhouse.kube.client import Client
from roundhouse.kube.kinds import POD

ONE_TOKEN = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
_START_SECONDS = 600


@dataclass(frozen=True)
class Pods:
    """Queries for the pods that match a label selector."""

    client: Client
    namespace: str
    selector: str

    async def running(self) -> list[Object]:
        """Return the pods that have not ended, including those that are starting or terminating."""
        listed = await self.client.call(
            "GET", POD.path(self.namespace), query={"labelSelector": self.selector}
        )
        return [pod for pod in listed["items"] if not Pod.parse(pod).has_ended]

    async def ready(self) -> Object | None:
        pods = await self.running()
        return next((pod for pod in pods if Pod.parse(pod).is_ready), None)

    async def with_ip(self) -> Object | None:
        return next((pod for pod in await self.running() if pod["status"].get("podIP")), None)

    async def are_gone(self) -> bool:
        return not await self.running()


@dataclass(frozen=True)
class Testbed:
    """A namespace for a benchmark's endpoints, with clients for Kubernetes and for the gateway."""

    client: Client
    gateway: httpx.AsyncClient
    namespace: str

    async def serve(self, name: str, **spec: object) -> None:
        """Create an endpoint, and return once it has served a request and has a ready pod."""
        await self.create(name, **spec)
        await self.request_token(name)
        await self.wait_until_ready(name)

    async def create(self, name: str, **spec: object) -> None:
        """Create an endpoint, and return once the gateways hold requests for it."""
        apply(dev_cluster.endpoint(name, self.namespace, **spec))
        kubectl(
            "wait",
            "--for=condition=Available",
            f"ie/{name}",
            f"--namespace={self.namespace}",
            "--timeout=10m",
        )
        await asyncio.sleep(1)  # Each gateway learns of the endpoint through its own watch.

    async def request_token(self, name: str) -> float:
        """Ask an endpoint for one token through the gateway, and return the seconds that this took."""
        started = time.perf_counter()
        body = ONE_TOKEN | {"model": f"{name}@{self.namespace}"}
        check_token(await self._post("/v1/chat/completions", body))
        return time.perf_counter() - started

    async def wait_until_ready(self, name: str) -> Object:
        """Wait until the endpoint has a ready pod, and return that pod."""
        return await dev_cluster.poll_until(self.pods(name).ready, f"{name} to be ready")

    async def unload(self, name: str) -> None:
        """Put an endpoint to sleep through the gateway, and wait until its pods are gone."""
        await self.wait_until_ready(name)
        await self._post(f"/roundhouse/v1/models/{name}@{self.namespace}/unload", {})
        await dev_cluster.poll_until(self.pods(name).are_gone, f"{name} to stop")

    def pods(self, name: str) -> Pods:
        """Return the queries for the pods that take an endpoint's requests."""
        return Pods(self.client, self.namespace, f"{ENDPOINT_LABEL}={name},{ROLE_LABEL}={HEAD_ROLE}")

    @contextmanager
    def pool(self, **spec: object) -> Iterator[str]:
        """Create a pool for this namespace in which a swap waits for nothing, and yield its name."""
        head = {"apiVersion": API_VERSION, "kind": POOL_KIND, "metadata": {"name": self.namespace}}
        apply(head | {"spec": {"namespaces": [self.namespace], "minResidency": "0s"} | spec})
        try:
            yield self.namespace
        finally:
            kubectl("delete", "acceleratorpool", self.namespace)

    async def _post(self, path: str, body: Object) -> Object:
        """Send a request to the gateway, and return its JSON response. Raises a HackError for an error."""
        response = await self.gateway.post(path, json=body)
        if not response.is_success:
            raise HackError(f"{path} answered {response.status_code}: {response.text}")
        completion: Object = response.json()
        return completion


def check_token(completion: Object) -> None:
    """Raise a HackError unless the chat completion has exactly one token."""
    if completion["usage"]["completion_tokens"] != 1:
        raise HackError(f"expected one token, and got {completion}")


@asynccontextmanager
async def new_testbed(client: Client) -> AsyncIterator[Testbed]:
    """Yield a testbed in a new namespace that has the models' volume claim."""
    async with AsyncExitStack() as stack:
        namespace = await stack.enter_async_context(dev_cluster.namespace())
        cluster.create_models_claim(namespace)
        volume = get("pvc/models", f"--namespace={namespace}")["spec"]["volumeName"]
        stack.callback(kubectl, "delete", "persistentvolume", volume, "--wait=false")
        headers = {"Authorization": f"Bearer {install.admin_key()}"}
        gateway = httpx.AsyncClient(
            base_url=cluster.GATEWAY_URL, headers=headers, timeout=_START_SECONDS, trust_env=False
        )
        yield Testbed(client, await stack.enter_async_context(gateway), namespace)
