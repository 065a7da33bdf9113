"""Reconciles one pool: observe, schedule, store the decision in the status, and only then act on it."""

import logging
from collections import Counter
from collections.abc import Mapping

import httpx
from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe_validation_error
from roundhouse.api.errors import SpecError
from roundhouse.api.names import FullName, Object
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.controller import clock
from roundhouse.controller.allocation.mailbox import AllocationMailbox
from roundhouse.controller.allocation.messages import AllocationResult
from roundhouse.controller.apply import Writer
from roundhouse.controller.background import BackgroundTasks
from roundhouse.controller.endpoint.decide.events import condition_events, event_about
from roundhouse.controller.metrics import OperatorMetrics
from roundhouse.controller.observe.observer import Observer
from roundhouse.controller.placeholders.interface import DeviceHolder
from roundhouse.controller.pool.device_accounts import held_devices
from roundhouse.controller.pool.free_memory import FreeMemory
from roundhouse.controller.pool.pod_changes import Outcome, PodChanges
from roundhouse.controller.pool.scheduler_input import (
    ClusterDevices,
    MemberInput,
    former_members,
    scheduler_member,
    scheduler_nodes,
)
from roundhouse.controller.standby.runner import StandbyRunner
from roundhouse.controller.workqueue import WorkQueue
from roundhouse.kube.informer import Key
from roundhouse.scheduler.inputs import ANYWHERE, Rules
from roundhouse.scheduler.reporting import messages
from roundhouse.scheduler.reporting.status import build_status, read_state
from roundhouse.scheduler.schedule import schedule
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Decision, StopCause, WaitReason
from roundhouse.workloads.pod.accelerators import hardware_named

log = logging.getLogger(__name__)

_WARNING_REASONS = (Reason.STANDBY_FAILED, Reason.PLACEHOLDER_LOST)
_OUTDATED_REVISION = "its pods were made before the pool's `sharing` was turned on or off"


class PoolReconciler:
    """Runs the scheduler for a pool, and carries out its decision.

    `holder` keeps the devices of pools with sharing. `http` reaches gateways and engines, in `background`.
    """

    def __init__(
        self,
        observer: Observer,
        writer: Writer,
        mailbox: AllocationMailbox,
        queue: WorkQueue[str],
        config: ClusterConfig,
        system_namespace: str,
        metrics: OperatorMetrics,
        *,
        holder: DeviceHolder,
        http: httpx.AsyncClient,
        background: BackgroundTasks,
    ) -> None:
        self._observer = observer
        self._writer = writer
        self._mailbox = mailbox
        self._queue = queue
        self._config = config
        self._metrics = metrics
        self._system_namespace = system_namespace
        self._holder = holder
        self._background = background
        self._free_memory = FreeMemory(holder, observer.pods_on, background, queue.add)
        self._standby = StandbyRunner(
            observer, writer, http, self._free_memory, background, metrics, queue.add
        )
        self._pod_changes = PodChanges(writer, self._standby, self._free_memory)
        self._notified_grants: dict[str, dict[Key, tuple[int, str | None]]] = {}
        """By pool and member, the number of holders and the standby pod's name at the last reconcile."""

    async def reconcile(self, name: str) -> bool:
        """Schedule the pool's devices, store the decision in the pool's status, and carry the decision out.

        Each member (an endpoint in the pool) leaves a request for replicas in the mailbox, and gets its
        result there. The mailbox is empty when an operator becomes the leader, so for a short warm-up
        nothing is scheduled until every member has asked.

        Returns False if a change to a pod was refused, so that the reconcile must be retried.
        """
        raw = self._observer.pools.get("", name)  # a pool has no namespace
        if raw is None:
            await self._forget(name)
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
        nodes = self._holder.observe(pool, scheduler_nodes(pool, observed, cluster, self._system_namespace))
        nodes = self._free_memory.with_foreign_memory(nodes)
        bound_pods = self._observer.pods_on([slot.uuid for node in nodes for slot in node.slots])
        observed += former_members(bound_pods, observed)
        members = [scheduler_member(pool, member, cluster, self._standby.progress_of) for member in observed]
        decision = schedule(rules, nodes, members, read_state(pool.status), now)
        snapshot = PoolSnapshot(rules, nodes, members, decision.state, now)

        status = build_status(pool, snapshot, decision, spec_problem)
        if status != pool.status:
            await self._writer.patch_pool_status(raw, status)
        self._queue.add_at(name, decision.recheck_at)
        devices = held_devices(name, rules, nodes)
        outcome = await self._pod_changes.carry_out(name, decision, observed, devices)
        self._send_results(snapshot, {**decision.wait_reasons, **outcome.refusals}, observed, outcome)
        self._notify_of_new_grants(name, decision, observed)
        self._announce(raw, status, decision, outcome)

        slots = decision.placeholders | self._free_memory.short_slots(name)
        member_nodes = {node for each in members for request in each.pod_requests for node in request.nodes}
        await self._holder.hold(pool, nodes, slots, member_nodes)
        return not outcome.refusals

    async def _forget(self, name: str) -> None:
        """Drop all that is kept about a deleted pool, and give up the devices that it holds."""
        self._notified_grants.pop(name, None)
        self._standby.follow(name, [])
        self._free_memory.keep_only(name, {}, ())
        await self._holder.release(name)

    def _cluster_devices(self, resource: str | None) -> ClusterDevices:
        """Return the present nodes, volumes and device-holding pods, for a pool of this `resource`."""
        node_observer = self._observer.node_observer
        return ClusterDevices(
            resource=resource,
            nodes=list(node_observer.nodes),
            volumes=list(node_observer.volumes),
            pods=list(node_observer.device_pods.values()),
        )

    def _send_results(
        self,
        snapshot: PoolSnapshot,
        wait_reasons: Mapping[str, WaitReason],
        observed: list[MemberInput],
        outcome: Outcome,
    ) -> None:
        """Put an allocation result in the mailbox for each member that has made a request."""
        for each in observed:
            request = each.request
            if request is None:
                continue
            member = snapshot.members[each.full_name]
            if not member.pod_requests:
                self._mailbox.set_result(each.key, AllocationResult(request, wait_message=_OUTDATED_REVISION))
                continue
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
                awaits_node_check=reason is not None and reason.awaits_node_check,
                refusal=outcome.refusals[member.name].message if member.name in outcome.refusals else None,
            )
            self._mailbox.set_result(each.key, result)

    def _notify_of_new_grants(self, pool: str, decision: Decision, observed: list[MemberInput]) -> None:
        """Queue each member whose number of holders or pod on standby has changed, so that it rescales."""
        holders = Counter(holder.member for holder in decision.state.holders)
        standby_pods = {each.member: each.seat.pod for each in decision.state.standby}
        before = self._notified_grants.get(pool, {})
        after = {each.key: (holders[each.full_name], standby_pods.get(each.full_name)) for each in observed}
        self._notified_grants[pool] = after
        for key, grant in after.items():
            if grant != before.get(key, (0, None)):
                self._mailbox.notify(key)

    def _announce(self, pool: Object, status: Object, decision: Decision, outcome: Outcome) -> None:
        """Count evictions and failed standbys, and post the Events without waiting for the API server.

        A preemption and a deleted pod get an Event on both the pool and the member. Changed conditions and
        devices that cannot be read get an Event on the pool.
        """
        name = pool["metadata"]["name"]
        now = clock.now()
        events = condition_events(pool, status, now)
        for warning in self._free_memory.take_warnings(name):
            events.append(event_about(pool, "Warning", Reason.DEVICES_TAKEN, warning, now))
        news = [(each.victim, StopCause(Reason.EVICTED, each.message)) for each in decision.preemptions]
        for member, cause in (*news, *outcome.deletions):
            if cause.reason == Reason.EVICTED:
                self._metrics.evictions.labels(name).inc()
            elif cause.reason == Reason.STANDBY_FAILED:
                self._metrics.standby_failures.labels(name).inc()
            event_type = "Warning" if cause.reason in _WARNING_REASONS else "Normal"
            endpoint = FullName.parse(member)
            for item in filter(None, (pool, self._observer.endpoints.get(endpoint.namespace, endpoint.name))):
                events.append(event_about(item, event_type, cause.reason, cause.message, now))
        if events:
            self._background.start(self._writer.post_events(events))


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
