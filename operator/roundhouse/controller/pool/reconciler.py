"""Reconciles one pool: observe, schedule, store the decision in the status, and only then act on it."""

import logging
from collections import Counter
from collections.abc import Mapping

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe_validation_error
from roundhouse.api.errors import SpecError
from roundhouse.api.names import FullName, Object
from roundhouse.api.objects import Pod
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.controller import clock
from roundhouse.controller.allocation.mailbox import AllocationMailbox
from roundhouse.controller.allocation.messages import AllocationResult
from roundhouse.controller.apply import Writer
from roundhouse.controller.endpoint.decide.events import condition_events, event_about
from roundhouse.controller.metrics import OperatorMetrics
from roundhouse.controller.observe.observer import Observer
from roundhouse.controller.pool.scheduler_input import (
    ClusterDevices,
    MemberInput,
    name_in_seat,
    scheduler_member,
    scheduler_nodes,
)
from roundhouse.controller.workqueue import WorkQueue
from roundhouse.diagnosis.findings import sanitize_message
from roundhouse.kube.client import ApiError
from roundhouse.scheduler import messages
from roundhouse.scheduler.inputs import ANYWHERE, Rules
from roundhouse.scheduler.schedule import schedule
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Decision, PodToStop, WaitReason
from roundhouse.scheduler.status import build_status, read_state
from roundhouse.workloads.pod.accelerators import hardware_named
from roundhouse.workloads.scheduling_gate import is_gated, ungate_patch

log = logging.getLogger(__name__)

_DELETION_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_LOW_DELETION_COST = "-1000"


class PoolReconciler:
    """Runs the scheduler for a pool, and carries out its decision."""

    def __init__(
        self,
        observer: Observer,
        writer: Writer,
        mailbox: AllocationMailbox,
        queue: WorkQueue[str],
        config: ClusterConfig,
        metrics: OperatorMetrics,
    ) -> None:
        self._observer = observer
        self._writer = writer
        self._mailbox = mailbox
        self._queue = queue
        self._config = config
        self._metrics = metrics
        self._notified_holders: dict[str, Counter[str]] = {}
        """By pool, how many holders each member had when it was last told to read the pool's status."""

    async def reconcile(self, name: str) -> bool:
        """Schedule the pool's devices, store the decision in the pool's status, and carry the decision out.

        Each member (an endpoint in the pool) leaves a request for replicas in the mailbox, and gets its
        result there. The mailbox is empty when an operator becomes the leader, so for a short warm-up
        nothing is scheduled until every member has asked.

        Returns False if a change to a pod was refused, so that the reconcile must be retried.
        """
        raw = self._observer.pools.get("", name)  # a pool has no namespace
        if raw is None:
            self._notified_holders.pop(name, None)
            return True
        if not self._observer.node_observer.is_synced:
            return True  # the pool is queued again once the nodes are known
        try:
            pool = Pool.model_validate(raw)
        except ValidationError as error:
            log.warning("pool %s: %s", name, describe_validation_error(error))
            return True
        observed = self._observer.member_inputs(pool, self._mailbox)
        now = clock.timestamp()
        if self._mailbox.is_warming_up(now) and any(member.request is None for member in observed):
            self._queue.add_at(name, now + 1)  # a new leader waits for every member's request
            return True

        resource, spec_problem = _device_resource(pool, self._config)
        cluster = self._cluster_devices(resource)
        rules = Rules.from_spec(pool.spec)
        nodes = scheduler_nodes(pool, observed, cluster)
        members = [scheduler_member(pool, member, cluster) for member in observed]
        decision = schedule(rules, nodes, members, read_state(pool.status), now)
        snapshot = PoolSnapshot(rules, nodes, members, decision.state, now)

        status = build_status(pool, snapshot, decision, spec_problem)
        if status != pool.status:
            await self._writer.patch_pool_status(raw, status)
        self._queue.add_at(name, decision.recheck_at)
        refusals = await self._update_pods(decision, observed)
        self._send_results(snapshot, {**decision.wait_reasons, **refusals}, observed)
        self._notify_of_new_holders(name, decision, observed)
        await self._post_events(raw, status, decision)
        return not refusals

    def _cluster_devices(self, resource: str | None) -> ClusterDevices:
        """Return the present nodes, volumes and device-holding pods, for a pool of this `resource`."""
        node_observer = self._observer.node_observer
        return ClusterDevices(
            resource=resource,
            nodes=list(node_observer.nodes),
            volumes=list(node_observer.volumes),
            pods=list(node_observer.device_pods.values()),
        )

    async def _update_pods(self, decision: Decision, observed: list[MemberInput]) -> dict[str, WaitReason]:
        """Lift the scheduling gate of each pod that may start, and prepare the pods that must stop.

        Returns the API server's refusals by the member's full name. They are not raised, because a policy
        in one namespace must not stall the members in other namespaces.
        """
        nodes_of_released = {(each.member, each.pod): each.node for each in decision.releases}
        refusals = {}
        for member in observed:
            for pod in member.pods:
                pod_name = name_in_seat(pod)
                node = nodes_of_released.get((member.full_name, pod_name))
                try:
                    if PodToStop(member.full_name, pod_name) in decision.pods_to_stop:
                        await self._prepare_to_stop(pod, is_only_pod=len(member.pods) == 1)
                    elif node is not None and is_gated(pod.raw):
                        await self._writer.patch_pod(pod.raw, ungate_patch(pod.raw, node))
                except ApiError as error:
                    cause = sanitize_message(str(error))
                    message = f"the operator may not change pod {pod_name}, and retries: {cause}"
                    refusals[member.full_name] = WaitReason(message)
        return refusals

    async def _prepare_to_stop(self, pod: Pod, is_only_pod: bool) -> None:
        """Make Kubernetes choose this pod when its member scales down, by lowering its deletion cost.

        A member's only pod needs no such hint. A pod that has lost its gate but has no node yet is deleted
        instead, because it could start only on the devices that it is no longer granted.
        """
        if not pod.node_name and not is_gated(pod.raw):
            await self._writer.delete(pod.raw)
        elif not is_only_pod and pod.annotations.get(_DELETION_COST_ANNOTATION) != _LOW_DELETION_COST:
            annotations = {_DELETION_COST_ANNOTATION: _LOW_DELETION_COST}
            await self._writer.patch_pod(pod.raw, {"metadata": {"annotations": annotations}})

    def _send_results(
        self, snapshot: PoolSnapshot, wait_reasons: Mapping[str, WaitReason], observed: list[MemberInput]
    ) -> None:
        """Put an allocation result in the mailbox for each member that has made a request."""
        for each in observed:
            request = each.request
            if request is None:
                continue
            member = snapshot.members[each.full_name]
            # A member that asks for no replica yet is told if it can never fit, so that it downloads nothing.
            reason = (
                wait_reasons.get(member.name) if request.wanted else messages.cannot_fit(snapshot, member)
            )
            large_enough = {name for name, node in snapshot.nodes.items() if node.devices >= request.devices}
            head = member.pod_requests[0]
            result = AllocationResult(
                request,
                nodes=head.nodes & (large_enough - {ANYWHERE}),
                wait_message=reason.message if reason else None,
                never_fits=reason is not None and reason.never_fits,
            )
            self._mailbox.set_result(each.key, result)

    def _notify_of_new_holders(self, pool: str, decision: Decision, observed: list[MemberInput]) -> None:
        """Queue each member whose number of holders (granted replicas) has changed, so that it rescales."""
        before = self._notified_holders.get(pool, Counter())
        after = Counter(holder.member for holder in decision.state.holders)
        self._notified_holders[pool] = after
        for member in observed:
            if before[member.full_name] != after[member.full_name]:
                self._mailbox.notify(member.key)

    async def _post_events(self, pool: Object, status: Object, decision: Decision) -> None:
        """Post Events for changed conditions, and for each preemption on both the pool and the victim."""
        now = clock.now()
        events = condition_events(pool, status, now)
        for preemption in decision.preemptions:
            self._metrics.evictions.labels(pool["metadata"]["name"]).inc()
            victim = FullName.parse(preemption.victim)
            for item in (pool, self._observer.endpoints.get(victim.namespace, victim.name)):
                if item:
                    events.append(event_about(item, "Normal", Reason.EVICTED, preemption.message, now))
        await self._writer.post_events(events)


def _device_resource(pool: Pool, config: ClusterConfig) -> tuple[str | None, str | None]:
    """Return the extended resource that counts the pool's devices on nodes, and any problem with the spec.

    The resource is a name such as nvidia.com/gpu. It is None if the spec has a problem, and for a pool that
    counts its devices without knowing their nodes: an elastic pool, or a pool of DRA devices.
    """
    try:
        hardware = hardware_named(pool.spec.accelerator.type, config)
    except SpecError as error:
        return None, str(error)
    if hardware.device_class_name or not hardware.resource:
        if pool.spec.capacity:
            return None, None
        return None, f"nodes do not count {hardware.name} devices, so the pool needs capacity"
    if pool.spec.elastic:
        return None, None
    return hardware.resource, None
