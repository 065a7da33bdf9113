"""Holds pools' devices with placeholder pods: it observes them, has a plan made, and carries the plan out."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace

from roundhouse.api.config import ClusterConfig
from roundhouse.api.errors import SpecError
from roundhouse.api.names import (
    DEVICE_IDS_ANNOTATION,
    DEVICE_MEMORY_ANNOTATION,
    Object,
    child_name,
)
from roundhouse.api.objects import Pod
from roundhouse.api.pool import Pool
from roundhouse.controller import clock
from roundhouse.controller.apply import ApplyMemory, Writer
from roundhouse.controller.metrics import OperatorMetrics
from roundhouse.controller.observe.nodes import NodeObserver
from roundhouse.controller.placeholders import checks
from roundhouse.controller.placeholders.client import PlaceholderClient
from roundhouse.controller.placeholders.interface import DeviceError, Refusals
from roundhouse.controller.placeholders.observed import ObservedNode, PoolPods
from roundhouse.controller.placeholders.plan import (
    Plan,
    plan_nodes,
    plan_release,
    plan_release_of_lost,
    plan_removal,
)
from roundhouse.controller.placeholders.problems import profile_problem, refusal_problem
from roundhouse.controller.placeholders.readings import Reading
from roundhouse.controller.pool.refusals import describe_refusal
from roundhouse.kube import kinds
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Informer
from roundhouse.scheduler.inputs import Node, NodeCheck
from roundhouse.scheduler.reporting.status import read_node_checks
from roundhouse.workloads.placeholders import pods
from roundhouse.workloads.placeholders.pods import NODE_ANNOTATION, POOL_ANNOTATION, PoolPodInputs
from roundhouse.workloads.pod.accelerators import hardware_named

log = logging.getLogger(__name__)

_REFUSALS = (400, 403, 422)
_TIMER_MARGIN_SECONDS = 0.01  # so that the reconcile never runs just before the time that it waits for


class PlaceholderHolder:
    """The `DeviceHolder` that keeps one placeholder pod for each slot.

    `member_pods` is the informer of endpoints' pods. `read_token` returns the secret from which the
    placeholders' tokens are derived.
    """

    def __init__(
        self,
        client: Client,
        config: ClusterConfig,
        system_namespace: str,
        metrics: OperatorMetrics,
        *,
        nodes: NodeObserver,
        member_pods: Informer,
        read_token: Callable[[], Awaitable[str]],
        enqueue_pool: Callable[[str], None],
    ) -> None:
        self._config = config
        self._system_namespace = system_namespace
        self._nodes = nodes.nodes
        self._member_pods = member_pods
        self._enqueue_pool = enqueue_pool
        self._pods = Informer(
            client, kinds.POD, namespaces=[system_namespace], selector=pods.SELECTOR, on_change=self._changed
        )
        self._writer = Writer(client, {kinds.POD.name: self._pods}, metrics)
        self._client = PlaceholderClient(read_token)
        self._tasks = asyncio.TaskGroup()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._refusals: dict[str, dict[str, str]] = {}
        """By pool and node, why the API server refused a pod. Kept until the pool's status has stored it."""
        # The next four are keyed by the placeholder's UID.
        self._readings: dict[str, Reading | DeviceError] = {}
        self._being_read: set[str] = set()
        self._being_released: set[str] = set()
        self._release_errors: dict[str, ApiError] = {}

    async def run(self) -> None:
        """Watch the placeholders and check pods until cancelled."""
        async with aclosing(self._client), self._tasks:
            await self._pods.run()

    async def until_synced(self) -> None:
        await self._pods.synced.wait()

    def observe(self, pool: Pool, nodes: Sequence[Node]) -> list[Node]:
        """Return the pool's nodes, each with the result of its check and the state of its slots."""
        inputs = self._inputs(pool)
        if inputs is None:
            return list(nodes)
        if problem := profile_problem(inputs):
            return [replace(node, check=NodeCheck(problem=problem)) for node in nodes]
        stored = read_node_checks(pool.status)
        nodes = [replace(node, check=stored.get(node.name)) for node in nodes]
        now = clock.timestamp()
        return [
            replace(each.node, check=checks.next_check(inputs, each, now), slots=each.slots)
            for each in self._observed_nodes(pool, nodes, self._pods_of(pool.metadata.name))
        ]

    async def hold(
        self,
        pool: Pool,
        nodes: Sequence[Node],
        slots: Collection[tuple[str, int]],
        member_nodes: Collection[str],
    ) -> Refusals:
        """Hold these slots, give up the others once their pods have exited, and run the due checks."""
        name = pool.metadata.name
        inputs = self._inputs(pool)
        if inputs is None or profile_problem(inputs):
            return await self.release(name)
        self._refusals.pop(name, None)
        found = self._pods_of(name)
        observed = self._observed_nodes(pool, nodes, found)
        now = clock.timestamp()
        plan = plan_nodes(inputs, observed, slots, member_nodes, now)

        # The other pods are on a node that has left the pool, or are an earlier pool's check pods.
        planned = {each.pod.uid for node in observed for each in node.placeholders}
        planned |= {pod.uid for node in observed for pod in node.check_pods}
        plan_removal(plan, (each for each in found.placeholders if each.pod.uid not in planned), now)
        plan.check_pods_to_delete += [pod for pod in found.check_pods if pod.uid not in planned]
        return await self._change_pods(name, plan) | await self._create_pods(inputs, plan)

    async def release(self, pool_name: str) -> Refusals:
        """Give up the devices of a pool that is gone or has no sharing, each once its pods have exited."""
        self._refusals.pop(pool_name, None)
        return await self._change_pods(pool_name, plan_release(self._pods_of(pool_name), clock.timestamp()))

    async def release_lost(self, pool_name: str) -> Refusals:
        """Let the pool's terminating placeholders exit, each once its members' pods have exited."""
        plan = plan_release_of_lost(self._pods_of(pool_name), clock.timestamp())
        return await self._change_pods(pool_name, plan)

    async def free_memory(self, node: str, uuid: str) -> int | None:
        """Return a held device's free bytes, or None if the device does not say. Raises a DeviceError."""
        for raw in self._pods:
            annotations = raw["metadata"].get("annotations", {})
            if (annotations.get(NODE_ANNOTATION), annotations.get(DEVICE_IDS_ANNOTATION)) == (node, uuid):
                pod = Pod.parse(raw)
                if pod.is_live and pod.label(pods.COMPONENT_LABEL) == pods.PLACEHOLDER:
                    return await self._read_free_memory(pod, uuid)
        raise DeviceError("the device's placeholder pod is gone")

    async def _read_free_memory(self, pod: Pod, uuid: str) -> int | None:
        """Return the free bytes of a placeholder's device, or None if the device does not report them.

        Raises a DeviceError if the placeholder cannot be read, or if its device is no longer `uuid`. In the
        second case the placeholder is also deleted.
        """
        try:
            reading = await self._client.read(pod)
        except DeviceError as error:
            raise DeviceError(f"the device's placeholder pod {error}") from None
        if reading.uuid != uuid:
            try:
                await self._writer.delete(pod.raw)
            except ApiError as error:
                log.warning("cannot delete the placeholder pod %s: %s", pod.name, error)
            raise DeviceError("the device's placeholder pod has another device since it restarted")
        return reading.free_memory

    def _inputs(self, pool: Pool) -> PoolPodInputs | None:
        """Return what the pool's pods are built from, or None without sharing or with an unknown profile."""
        if pool.spec.sharing is None:
            return None
        try:
            hardware = hardware_named(pool.spec.accelerator.type, self._config)
        except SpecError:
            return None
        return PoolPodInputs(pool, hardware, self._config, self._system_namespace)

    def _pods_of(self, pool_name: str) -> PoolPods:
        """Return the placeholders and check pods that carry the pool's name."""
        own = [raw for raw in self._pods if _pool_name(raw) == pool_name]
        return PoolPods.parse(own, self._member_pods, self._readings) if own else PoolPods()

    def _observed_nodes(self, pool: Pool, nodes: Sequence[Node], found: PoolPods) -> list[ObservedNode]:
        """Return each node with its Node object, the pool's pods there, and any refusal of a pod."""
        refusals = self._refusals.get(pool.metadata.name, {})
        return [
            found.on_node(pool, node, raw, refusals.get(node.name))
            for node in nodes
            if (raw := self._nodes.get("", node.name))
        ]

    async def _change_pods(self, pool_name: str, plan: Plan) -> Refusals:
        """Carry out the plan, except for creating pods. Requests to placeholders go on in the background."""
        refusals: Refusals = {}
        self._set_timer(pool_name, plan.recheck_at)
        for placeholder in plan.to_read:
            self._start_once(self._being_read, placeholder.pod, self._read_device)
        for placeholder in plan.to_record:
            if reading := placeholder.reading:
                device = {
                    DEVICE_IDS_ANNOTATION: reading.uuid,
                    DEVICE_MEMORY_ANNOTATION: str(reading.memory or 0),
                }
                with _collecting(refusals, f"change pod {placeholder.pod.name}"):
                    await self._writer.patch_pod(placeholder.pod.raw, {"metadata": {"annotations": device}})
        for placeholder in plan.to_remove:
            with _collecting(refusals, f"delete pod {placeholder.pod.name}"):
                await self._remove(placeholder.pod)
        for pod in (*(placeholder.pod for placeholder in plan.to_stop), *plan.check_pods_to_delete):
            with _collecting(refusals, f"delete pod {pod.name}"):
                await self._writer.delete(pod.raw)
        return refusals

    async def _remove(self, pod: Pod) -> None:
        """Delete an unused placeholder and let it exit. Raises ApiError if that, or the last try, failed."""
        if not pod.is_terminating:
            await self._writer.delete(pod.raw, grace_seconds=1)
        # The kubelet may never report that a pod runs if it was deleted during its start.
        if pod.phase == "Running" or pod.is_terminating:
            self._start_once(self._being_released, pod, self._let_exit)
        if error := self._release_errors.get(pod.uid):
            raise error

    async def _create_pods(self, inputs: PoolPodInputs, plan: Plan) -> Refusals:
        """Create the plan's placeholders and check pods."""
        refusals: Refusals = {}
        pool_name = inputs.pool.metadata.name
        for observed, slot in plan.placeholders_to_create:
            name = child_name(pool_name, f"placeholder-{secrets.token_hex(4)}")
            with _collecting(refusals, f"create a placeholder pod on {observed.node.name}"):
                token = await self._client.token_for(name)
                pod = pods.placeholder_pod(inputs, name, observed.node.name, slot, observed.taints, token)
                await self._create(inputs, pod, "placeholder pod")
        for observed, placeholder in plan.checks_to_start:
            name = child_name(pool_name, f"check-{placeholder.pod.uid[:8]}")
            fingerprint = checks.fingerprint(inputs, observed)
            pod = pods.check_pod(
                inputs, name, placeholder.node, placeholder.uuid, observed.taints, fingerprint
            )
            with _collecting(refusals, f"create a check pod on {observed.node.name}"):
                await self._create(inputs, pod, "check pod")
        return refusals

    async def _create(self, inputs: PoolPodInputs, pod: Object, pod_kind: str) -> None:
        """Create a pod. A refusal is kept for the pool's next reconcile, which stores it in the status."""
        pool = inputs.pool.metadata
        try:
            await self._writer.apply(pod, ApplyMemory(pool.uid or ""))
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            node = pod["metadata"]["annotations"][NODE_ANNOTATION]
            self._refusals.setdefault(pool.name, {})[node] = refusal_problem(inputs, pod_kind, str(error))
            self._enqueue_pool(pool.name)

    def _start_once(
        self, started: set[str], pod: Pod, job: Callable[[Pod], Coroutine[None, None, None]]
    ) -> None:
        """Run `job` for the pod in the background and add its UID to `started`, unless it is there."""
        if pod.uid not in started:
            started.add(pod.uid)
            self._tasks.create_task(job(pod))

    async def _read_device(self, pod: Pod) -> None:
        """Ask a starting placeholder which device it has, and queue its pool."""
        result: Reading | DeviceError
        try:
            result = await self._client.read_once_listening(pod)
        except DeviceError as error:
            result = error
        if pod.uid in self._being_read:  # not if the pod has gone meanwhile
            self._readings[pod.uid] = result
            self._enqueue_pool(_pool_name(pod.raw))

    async def _let_exit(self, pod: Pod) -> None:
        """Release a terminating placeholder that no member uses.

        If it does not agree, as on a node that is down, its pod is deleted by force. That frees the device,
        which the placeholder's own process does not use.
        """
        try:
            if not await self._client.release(pod):
                await self._writer.delete(pod.raw, grace_seconds=0)
        except ApiError as error:
            if pod.uid in self._being_released:  # not if the pod has gone meanwhile
                self._being_released.remove(pod.uid)
                self._release_errors[pod.uid] = error

    def _set_timer(self, pool_name: str, timestamp: float | None) -> None:
        """Queue the pool at `timestamp`, in place of any earlier timer. With None, no new timer is set."""
        if earlier := self._timers.pop(pool_name, None):
            earlier.cancel()
        if timestamp is not None:
            delay = timestamp - clock.timestamp() + _TIMER_MARGIN_SECONDS
            self._timers[pool_name] = asyncio.get_running_loop().call_later(
                delay, self._enqueue_pool, pool_name
            )

    def _changed(self, before: Object | None, after: Object | None) -> None:
        """Queue the pool of a pod that has changed, and forget what was known of a pod that has gone."""
        if before and not after:
            uid = before["metadata"]["uid"]
            self._readings.pop(uid, None)
            self._being_read.discard(uid)
            self._being_released.discard(uid)
            self._release_errors.pop(uid, None)
        self._enqueue_pool(_pool_name(after or before or {}))


@contextmanager
def _collecting(refusals: Refusals, action: str) -> Iterator[None]:
    """Add an ApiError of the block to `refusals`, so that one pod's refusal stops no write to another."""
    try:
        yield
    except ApiError as error:
        refusals[action] = describe_refusal(action, error)


def _pool_name(pod: Object) -> str:
    return str(pod["metadata"].get("annotations", {}).get(POOL_ANNOTATION, ""))
