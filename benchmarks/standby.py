"""Measures a swap through standby, compared with a cold start and with calling the engines by hand."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from benchmarks import dev_cluster
from benchmarks.harness import Report, Sample, interleaved, ratio
from benchmarks.testbed import ONE_TOKEN, Testbed, new_testbed
from hack import models, pretend_devices
from hack.process import HackError, say
from hack.settings import NAMESPACE
from roundhouse.api import guard
from roundhouse.api.names import HTTP_PORT_NAME, SERVED_MODEL_ANNOTATION, FullName, Object
from roundhouse.api.objects import Pod
from roundhouse.engines.registry import find_engine
from roundhouse.engines.standby import ServedModel, Step
from roundhouse.engines.traits import CHAT
from roundhouse.kube import kinds

# Without compiling, vLLM starts sooner, which makes the target harder to meet.
_EAGER = dev_cluster.SMALL_VLLM["options"] | {"cudaGraphs": False}
SPECS: dict[str, Object] = {
    "vllm": dev_cluster.SMALL_VLLM | {"options": _EAGER},
    "llamacpp": {"model": f"pvc://models/{models.GGUF_F32}"},
    "ollama": {"engine": "ollama", "args": []},
}
"""For each engine, its changes to the spec of the small model."""
MORE_THAN_HALF = {"type": pretend_devices.PROFILE, "memory": "5Gi"}
"""The `accelerator` of a member that fits on a pretend GPU only alone."""

_VLLM_TARGET = 1 / 30
_SETTLE_SECONDS = 1


async def run(engines: Sequence[str], rounds: int, cold_rounds: int) -> Report:
    """For each engine, let two members take turns on one pretend GPU, and time the first token of a swap."""
    if unknown := set(engines) - SPECS.keys():
        raise HackError(f"only {', '.join(SPECS)} can go on standby, not {', '.join(sorted(unknown))}")
    report: Report = []
    async with dev_cluster.roundhouse(engines) as client:
        pretend_devices.install()
        for engine in engines:
            async with new_testbed(client) as testbed, client.new_session([]) as session:
                report += await _measure(_Pair(testbed, session, engine), rounds, cold_rounds)
    return report


async def _measure(pair: "_Pair", rounds: int, cold_rounds: int) -> Report:
    """Start the pair of members in a new pool, and return the times and ratios of their engine."""
    accelerator = {"type": pretend_devices.PROFILE}
    with pair.testbed.pool(accelerator=accelerator, capacity=1, sharing={"standbyMemory": "8Gi"}) as pool:
        for name in (pair.asleep, pair.awake):
            await pair.testbed.serve(
                name, **SPECS[pair.engine], accelerator=MORE_THAN_HALF, pool={"name": pool}
            )
        trials = {f"{pair.engine}, from standby": pair.swap, f"{pair.engine}, by hand": pair.swap_by_hand}
        ours, by_hand = await interleaved(trials, rounds)
        cold_starts = []
        for _ in range(cold_rounds):
            cold_starts.append(await pair.swap_cold())
            say(f"    {pair.engine}, cold start: {cold_starts[-1]:.2f} s")
    cold = Sample(f"{pair.engine}, cold start", cold_starts)
    target = _VLLM_TARGET if pair.engine == "vllm" else None
    return [ours, by_hand, cold, ratio(ours, cold, at_most=target), ratio(ours, by_hand)]


@dataclass
class _Pair:
    """Two members on one device. Each method swaps them, and returns the seconds until the first token."""

    testbed: Testbed
    session: aiohttp.ClientSession
    """Logged in to the API server, whose proxy is the way to a pod from outside the cluster."""
    engine: str
    awake: str = "second"
    asleep: str = "first"

    async def swap(self) -> float:
        """Send a request for the member that is not awake."""
        await asyncio.sleep(_SETTLE_SECONDS)
        seconds = await self.testbed.request_token(self.asleep)
        self.awake, self.asleep = self.asleep, self.awake
        return seconds

    async def swap_cold(self) -> float:
        """End the pod of the member on standby, and then send a request for that member."""
        await self.testbed.unload(self.asleep)
        return await self.swap()

    async def swap_by_hand(self) -> float:
        """Call the engines' own routes, and afterwards put both engines back as the operator left them."""
        engine = find_engine(self.engine)
        assert engine
        assert engine.standby
        standby = engine.standby
        holder, newcomer = await self._engine_of(self.awake), await self._engine_of(self.asleep)
        # The last step of a resume is a check, for which the timed request stands in.
        *wake_steps, _ = standby.resume(newcomer.model)
        token_request = Step("POST", CHAT, ONE_TOKEN | {"model": newcomer.model.name})
        await asyncio.sleep(_SETTLE_SECONDS)

        started = time.perf_counter()
        await holder.run(standby.suspend(holder.model))
        await newcomer.run([*wake_steps, token_request])
        seconds = time.perf_counter() - started

        await newcomer.run(standby.suspend(newcomer.model))
        await holder.run(standby.resume(holder.model))
        return seconds

    async def _engine_of(self, name: str) -> "_GuardedEngine":
        """Return the engine in a member's pod, with the operator's token for its guard."""
        client, namespace = self.testbed.client, self.testbed.namespace
        pod = Pod.parse(await self.testbed.wait_until_ready(name))
        secrets = guard.GuardSecrets.parse(
            await client.call("GET", kinds.SECRET.path(NAMESPACE, guard.SECRET))
        )
        assert secrets
        target = f"{pod.name}:{pod.port_named(HTTP_PORT_NAME)}"
        return _GuardedEngine(
            session=self.session,
            url=f"{client.server}{kinds.POD.path(namespace, target)}/proxy",
            headers=secrets.headers(FullName(name, namespace), guard.Purpose.CONTROL),
            model=ServedModel(pod.annotations[SERVED_MODEL_ANNOTATION], "generate"),
        )


@dataclass(frozen=True)
class _GuardedEngine:
    """An engine that the benchmark calls itself, through the API server's proxy and the pod's guard."""

    session: aiohttp.ClientSession
    url: str
    headers: dict[str, str]
    model: ServedModel

    async def run(self, steps: Sequence[Step]) -> None:
        """Send each step's request, and repeat it every 10 ms until the step is done."""
        for step in steps:
            while not await self._is_done(step):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def _is_done(self, step: Step) -> bool:
        """Send the step's request once, and return whether the response shows that the step is done."""
        request = self.session.request(
            step.method, self.url + step.path, json=step.body, headers=self.headers
        )
        async with request as response:
            return step.is_done(response.status, await response.read())
