"""A wake and a swap, against scaling a copy of the same Deployment by hand."""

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

from benchmarks import stage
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


class Polled(Enum):
    READINESS = auto()
    ENGINE = auto()


async def wake(rounds: int) -> Report:
    async with _site() as site:
        await site.serve("model", scaling={"idleTimeout": "1h"})
        copy = site.copy_of("model")
        await site.unload("model")

        async def by_request() -> float:
            started = await _start_clock()
            await site.ask("model")
            seconds = time.perf_counter() - started
            await site.unload("model")
            return seconds

        async def by_hand(polled: Polled) -> float:
            started = await _start_clock()
            await copy.start_and_ask(polled)
            seconds = time.perf_counter() - started
            await copy.stop()
            return seconds

        trials: dict[str, Trial] = {
            "wake": by_request,
            "by hand, polling readiness": partial(by_hand, Polled.READINESS),
            "by hand, polling the engine": partial(by_hand, Polled.ENGINE),
        }
        ours, peer, floor = await interleaved(trials, rounds)
    return [ours, peer, floor, ratio(ours, peer, at_most=1.15), ratio(ours, floor)]


async def swap(rounds: int) -> Report:
    """Of the node's two devices, the pool has one and the copies take turns on the other."""
    async with _site(devices=2) as site:
        copies = []
        for name in ("first", "second"):
            await site.serve(name, pool={"name": site.namespace})
            copies.append(site.copy_of(name))
        await copies[-1].start_and_ask(Polled.READINESS)
        members = cycle(("first", "second"))

        async def by_request() -> float:
            started = await _start_clock()
            await site.ask(name := next(members))
            seconds = time.perf_counter() - started
            await site.until_ready(name)
            return seconds

        async def by_hand(polled: Polled) -> float:
            newcomer, holder = copies
            started = await _start_clock()
            await holder.stop()
            await newcomer.start_and_ask(polled)
            seconds = time.perf_counter() - started
            await newcomer.until_ready()
            copies.reverse()
            return seconds

        trials: dict[str, Trial] = {
            "swap": by_request,
            "stop and start, polling readiness": partial(by_hand, Polled.READINESS),
            "stop and start, polling the engine": partial(by_hand, Polled.ENGINE),
        }
        ours, peer, floor = await interleaved(trials, rounds)
    return [ours, peer, floor, ratio(ours, peer, at_most=1.15), ratio(ours, floor)]


async def _start_clock() -> float:
    """The kubelet looks at its containers once a second. A random pause keeps trials out of step with it."""
    await asyncio.sleep(_pauses.uniform(1, 2))
    return time.perf_counter()


@dataclass(frozen=True)
class _Pods:
    client: Client
    namespace: str
    selector: str

    async def running(self) -> list[Object]:
        listed = await self.client.call(
            "GET", POD.path(self.namespace), query={"labelSelector": self.selector}
        )
        return [pod for pod in listed["items"] if not Pod.parse(pod).has_ended]

    async def ready(self) -> Object | None:
        pods = await self.running()
        return next((pod for pod in pods if Pod.parse(pod).is_ready), None)

    async def addressed(self) -> Object | None:
        return next((pod for pod in await self.running() if pod["status"].get("podIP")), None)

    async def are_gone(self) -> bool:
        return not await self.running()


@dataclass(frozen=True)
class _Copy:
    """Driven through the API, so that no time goes to starting kubectl."""

    name: str
    pods: _Pods

    async def start_and_ask(self, polled: Polled) -> None:
        await self._scale(1)
        found = self.pods.ready if polled is Polled.READINESS else self.pods.addressed
        pod = await stage.until(found, f"a pod of {self.name}")
        engine = pod["spec"]["containers"][0]
        target = f"{pod['metadata']['name']}:{engine['ports'][0]['containerPort']}"
        base = f"{POD.path(self.pods.namespace, target)}/proxy"
        if polled is Polled.ENGINE:
            health = base + engine["readinessProbe"]["httpGet"]["path"]
            await stage.until(partial(self._answers, health), f"the engine of {self.name}")
        _check_token(await self.pods.client.call("POST", f"{base}/v1/chat/completions", _ONE_TOKEN))

    async def until_ready(self) -> None:
        await stage.until(self.pods.ready, f"{self.name} to be ready")

    async def stop(self) -> None:
        await self._scale(0)
        await stage.until(self.pods.are_gone, f"{self.name} to stop")

    async def _scale(self, replicas: int) -> None:
        path = f"{DEPLOYMENT.path(self.pods.namespace, self.name)}/scale"
        patch = {"spec": {"replicas": replicas}}
        await self.pods.client.call("PATCH", path, patch, content_type="application/merge-patch+json")

    async def _answers(self, path: str) -> bool:
        try:
            await self.pods.client.call("GET", path)
        except ApiError:
            return False
        return True


@dataclass(frozen=True)
class _Site:
    client: Client
    gateway: httpx.AsyncClient
    namespace: str

    async def serve(self, name: str, **spec: object) -> None:
        apply(stage.endpoint(name, self.namespace, **spec))
        kubectl(
            "wait", "--for=condition=Ready", f"ie/{name}", f"--namespace={self.namespace}", "--timeout=5m"
        )
        await asyncio.sleep(1)  # each gateway learns of it by itself
        await self.ask(name)
        await self.until_ready(name)

    async def ask(self, name: str) -> None:
        body = _ONE_TOKEN | {"model": f"{name}@{self.namespace}"}
        _check_token(await self._post("/v1/chat/completions", body))

    async def until_ready(self, name: str) -> None:
        await stage.until(self._pods(name).ready, f"{name} to be ready")

    async def unload(self, name: str) -> None:
        await self.until_ready(name)
        await self._post(f"/roundhouse/v1/models/{name}@{self.namespace}/unload", {})
        await stage.until(self._pods(name).are_gone, f"{name} to stop")

    def copy_of(self, name: str) -> _Copy:
        """Stopped, and without what only Roundhouse needs: the hook that drains, and a pool's gate."""
        deployment = get(f"deployment/{name}", f"--namespace={self.namespace}")
        copy = stage.by_hand(deployment, f"{name}-by-hand", self.namespace)
        copy["spec"]["replicas"] = 0
        pod = copy["spec"]["template"]["spec"]
        pod.pop("schedulingGates", None)
        pod["containers"][0].pop("lifecycle", None)
        apply(copy)
        selector = ",".join(map("=".join, copy["spec"]["selector"]["matchLabels"].items()))
        return _Copy(copy["metadata"]["name"], _Pods(self.client, self.namespace, selector))

    def _pods(self, name: str) -> _Pods:
        return _Pods(self.client, self.namespace, f"{ENDPOINT_LABEL}={name}")

    async def _post(self, path: str, body: Object) -> Object:
        response = await self.gateway.post(path, json=body)
        if not response.is_success:
            raise HackError(f"{path} answered {response.status_code}: {response.text}")
        answer: Object = response.json()
        return answer


def _check_token(answer: Object) -> None:
    if answer["usage"]["completion_tokens"] != 1:
        raise HackError(f"expected one token, and got {answer}")


@asynccontextmanager
async def _site(devices: int = 0) -> AsyncIterator[_Site]:
    """With `devices`, there is a pool of one of them, named as the namespace."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(stage.roundhouse())
        namespace = await stack.enter_async_context(stage.namespace())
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
        yield _Site(client, await stack.enter_async_context(gateway), namespace)
