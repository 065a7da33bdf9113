"""Measures a wake and a swap, compared with scaling a copy of the same Deployment by hand."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import cycle

import httpx

from benchmarks import dev_cluster
from benchmarks.harness import Report, Trial, interleaved, ratio
from hack import cluster, install
from hack.clients import apply, get, kubectl
from hack.process import HackError
from roundhouse.api.names import API_VERSION, ENDPOINT_LABEL, Object
from roundhouse.api.objects import Pod
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import DEPLOYMENT, POD

_DEVICE = "nvidia.com/gpu"
_ONE_TOKEN = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
_pauses = random.Random(0)


class PollTarget(Enum):
    """What a start by hand waits for: the pod's Ready condition, or the engine's own health route."""

    READINESS = auto()
    ENGINE = auto()


async def wake(rounds: int) -> Report:
    """Compare a request to a sleeping endpoint with scaling up by hand and then sending the request."""
    async with _testbed() as testbed:
        await testbed.serve("model", scaling={"idleTimeout": "1h"})
        copy = testbed.copy_of("model")
        await testbed.unload("model")

        async def by_request() -> float:
            started = await _start_clock()
            await testbed.request_token("model")
            seconds = time.perf_counter() - started
            await testbed.unload("model")
            return seconds

        async def by_hand(poll_target: PollTarget) -> float:
            started = await _start_clock()
            await copy.start_and_request_token(poll_target)
            seconds = time.perf_counter() - started
            await copy.stop()
            return seconds

        trials: dict[str, Trial] = {
            "wake": by_request,
            "by hand, polling readiness": partial(by_hand, PollTarget.READINESS),
            "by hand, polling the engine": partial(by_hand, PollTarget.ENGINE),
        }
        ours, peer, lower_bound = await interleaved(trials, rounds)
    return [ours, peer, lower_bound, ratio(ours, peer, at_most=1.15), ratio(ours, lower_bound)]


async def swap(rounds: int) -> Report:
    """Compare a request that preempts another pool member with a stop and a start by hand.

    The node has two devices. The pool has one device, and the manual Deployments take turns on the other.
    """
    async with _testbed(devices=2) as testbed:
        copies = []
        for name in ("first", "second"):
            await testbed.serve(name, pool={"name": testbed.namespace})
            copies.append(testbed.copy_of(name))
        await copies[-1].start_and_request_token(PollTarget.READINESS)
        members = cycle(("first", "second"))

        async def by_request() -> float:
            started = await _start_clock()
            await testbed.request_token(name := next(members))
            seconds = time.perf_counter() - started
            await testbed.wait_until_ready(name)
            return seconds

        async def by_hand(poll_target: PollTarget) -> float:
            newcomer, holder = copies
            started = await _start_clock()
            await holder.stop()
            await newcomer.start_and_request_token(poll_target)
            seconds = time.perf_counter() - started
            await newcomer.wait_until_ready()
            copies.reverse()
            return seconds

        trials: dict[str, Trial] = {
            "swap": by_request,
            "stop and start, polling readiness": partial(by_hand, PollTarget.READINESS),
            "stop and start, polling the engine": partial(by_hand, PollTarget.ENGINE),
        }
        ours, peer, lower_bound = await interleaved(trials, rounds)
    return [ours, peer, lower_bound, ratio(ours, peer, at_most=1.15), ratio(ours, lower_bound)]


async def _start_clock() -> float:
    """Pause for a random time, and return the time at which the trial starts.

    The kubelet checks its containers once a second. The pause keeps trials out of step with that check.
    """
    await asyncio.sleep(_pauses.uniform(1, 2))
    return time.perf_counter()


@dataclass(frozen=True)
class _Pods:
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
class _ManualDeployment:
    """A copy of an endpoint's Deployment that the benchmark scales itself.

    The benchmark calls the API server directly, so that no measured time goes to starting kubectl.
    """

    name: str
    pods: _Pods

    async def start_and_request_token(self, poll_target: PollTarget) -> None:
        """Scale to one replica, wait for `poll_target`, and request a token through the pod proxy."""
        await self._scale(1)
        found = self.pods.ready if poll_target is PollTarget.READINESS else self.pods.with_ip
        pod = await dev_cluster.poll_until(found, f"a pod of {self.name}")
        engine = pod["spec"]["containers"][0]
        target = f"{pod['metadata']['name']}:{engine['ports'][0]['containerPort']}"
        base = f"{POD.path(self.pods.namespace, target)}/proxy"
        if poll_target is PollTarget.ENGINE:
            health = base + engine["readinessProbe"]["httpGet"]["path"]
            await dev_cluster.poll_until(partial(self._responds_ok, health), f"the engine of {self.name}")
        _check_token(await self.pods.client.call("POST", f"{base}/v1/chat/completions", _ONE_TOKEN))

    async def wait_until_ready(self) -> None:
        await dev_cluster.poll_until(self.pods.ready, f"{self.name} to be ready")

    async def stop(self) -> None:
        await self._scale(0)
        await dev_cluster.poll_until(self.pods.are_gone, f"{self.name} to stop")

    async def _scale(self, replicas: int) -> None:
        path = f"{DEPLOYMENT.path(self.pods.namespace, self.name)}/scale"
        patch = {"spec": {"replicas": replicas}}
        await self.pods.client.call("PATCH", path, patch, content_type="application/merge-patch+json")

    async def _responds_ok(self, path: str) -> bool:
        try:
            await self.pods.client.call("GET", path)
        except ApiError:
            return False
        return True


@dataclass(frozen=True)
class _Testbed:
    """A namespace for a benchmark's endpoints, with clients for Kubernetes and for the gateway."""

    client: Client
    gateway: httpx.AsyncClient
    namespace: str

    async def serve(self, name: str, **spec: object) -> None:
        """Create an endpoint, and return once it has served a request and has a ready pod."""
        apply(dev_cluster.endpoint(name, self.namespace, **spec))
        kubectl(
            "wait", "--for=condition=Ready", f"ie/{name}", f"--namespace={self.namespace}", "--timeout=5m"
        )
        await asyncio.sleep(1)  # Each gateway learns of the endpoint through its own watch.
        await self.request_token(name)
        await self.wait_until_ready(name)

    async def request_token(self, name: str) -> None:
        body = _ONE_TOKEN | {"model": f"{name}@{self.namespace}"}
        _check_token(await self._post("/v1/chat/completions", body))

    async def wait_until_ready(self, name: str) -> None:
        await dev_cluster.poll_until(self._pods(name).ready, f"{name} to be ready")

    async def unload(self, name: str) -> None:
        """Put an endpoint to sleep through the gateway, and wait until its pods are gone."""
        await self.wait_until_ready(name)
        await self._post(f"/roundhouse/v1/models/{name}@{self.namespace}/unload", {})
        await dev_cluster.poll_until(self._pods(name).are_gone, f"{name} to stop")

    def copy_of(self, name: str) -> _ManualDeployment:
        """Create a stopped copy of an endpoint's Deployment.

        The copy lacks what only Roundhouse needs: the drain hook, and a pool's scheduling gate.
        """
        deployment = get(f"deployment/{name}", f"--namespace={self.namespace}")
        copy = dev_cluster.unmanaged_copy(deployment, f"{name}-by-hand", self.namespace)
        copy["spec"]["replicas"] = 0
        pod = copy["spec"]["template"]["spec"]
        pod.pop("schedulingGates", None)
        pod["containers"][0].pop("lifecycle", None)
        apply(copy)
        selector = ",".join(map("=".join, copy["spec"]["selector"]["matchLabels"].items()))
        return _ManualDeployment(copy["metadata"]["name"], _Pods(self.client, self.namespace, selector))

    def _pods(self, name: str) -> _Pods:
        return _Pods(self.client, self.namespace, f"{ENDPOINT_LABEL}={name}")

    async def _post(self, path: str, body: Object) -> Object:
        response = await self.gateway.post(path, json=body)
        if not response.is_success:
            raise HackError(f"{path} answered {response.status_code}: {response.text}")
        completion: Object = response.json()
        return completion


def _check_token(completion: Object) -> None:
    if completion["usage"]["completion_tokens"] != 1:
        raise HackError(f"expected one token, and got {completion}")


@asynccontextmanager
async def _testbed(devices: int = 0) -> AsyncIterator[_Testbed]:
    """Install Roundhouse, and yield a testbed whose namespace has the models' volume claim.

    With `devices`, the node advertises that many devices, and a pool that is named after the namespace has
    one of them.
    """
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(dev_cluster.roundhouse())
        namespace = await stack.enter_async_context(dev_cluster.namespace())
        cluster.create_models_claim(namespace)
        volume = get("pvc/models", f"--namespace={namespace}")["spec"]["volumeName"]
        stack.callback(kubectl, "delete", "persistentvolume", volume, "--wait=false")
        if devices:
            cluster.advertise(_DEVICE, devices)
            stack.callback(cluster.advertise, _DEVICE, 0)
            spec = {"accelerator": {"type": "nvidia"}, "namespaces": [namespace], "capacity": 1}
            head = {"apiVersion": API_VERSION, "kind": "AcceleratorPool", "metadata": {"name": namespace}}
            apply(head | {"spec": spec | {"minResidency": "0s"}})
            stack.callback(kubectl, "delete", "acceleratorpool", namespace)
        headers = {"Authorization": f"Bearer {install.admin_key()}"}
        gateway = httpx.AsyncClient(
            base_url=cluster.GATEWAY_URL, headers=headers, timeout=300, trust_env=False
        )
        yield _Testbed(client, await stack.enter_async_context(gateway), namespace)
