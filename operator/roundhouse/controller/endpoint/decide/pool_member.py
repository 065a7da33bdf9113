"""Decides what a pool member asks its pool for, and what the member does with the result.

The member's reconcile makes an allocation request. The pool's reconcile writes its grants to the pool's
status and then returns an allocation result, which brings the member's next reconcile. The number of
granted replicas is always read from the pool's status, because only that outlasts an operator restart.

A displaced member's pod may go on standby. The pool then takes the grant away and lists the pod in one
write, so the member never sees a moment in which it has neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from roundhouse.api.durations import duration_seconds
from roundhouse.api.names import POOL_UID_LABEL
from roundhouse.api.pool import Pool
from roundhouse.api.status import DeviceFault, Reason
from roundhouse.controller.allocation.messages import AllocationRequest, AllocationResult
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.prefetch import (
    Prefetch,
    PrefetchState,
    plan_prefetch,
    prefetch_state,
)
from roundhouse.controller.endpoint.decide.sleep import DesiredScale, SleepCause
from roundhouse.diagnosis.findings import Finding
from roundhouse.scheduler.reporting.status import granted_replicas
from roundhouse.workloads.revisions import Revision


@dataclass(frozen=True, kw_only=True)
class MemberDecision:
    """What a pool member runs, and what it asks its pool for."""

    desired: DesiredScale
    """The desired scale, changed by the pool's result."""
    replicas: int
    """The replicas that may run."""
    is_on_standby: bool
    """The member has no grant, but keeps one replica for its pod on standby."""
    request: AllocationRequest
    pool_uid: str | None
    """The value for the Deployment's pool label. None until the pool has counted the running pods."""
    wait: Finding | None
    """Why the pool has not let the member start."""
    prefetch: Prefetch


class _MemberState(Enum):
    """How a member stands with its pool."""

    NOT_ASKING = auto()
    """The member sleeps, is stopped or is filling its cache."""
    NEVER_FITS = auto()
    """The pool could not hold one replica even if it were empty."""
    DENIED = auto()
    """The pool grants nothing and no request waits for the member, so the member goes to sleep."""
    WAITING = auto()
    """The pool has yet to grant the first replica, or that replica's devices are not free yet."""
    GRANTED = auto()


@dataclass(frozen=True, kw_only=True)
class _MemberFacts:
    """The facts from which the `_MemberState` follows."""

    granted_replicas: int
    has_served: bool
    """The revision has served before."""
    awaits_first_start: bool
    """The revision has never served, and the member has no grant and no live pod but is not stopped."""
    never_fits: bool
    awaits_node_check: bool
    """The pool cannot tell whether it has room until it has checked a node, so no grant is no denial yet."""
    wait_message: str | None
    """The pool's reason why the member's first replica has no devices."""


def decide_as_member(
    observed: Observed,
    revision: Revision,
    last_served: Revision | None,
    pool: Pool,
    desired: DesiredScale,
    faults: Sequence[DeviceFault],
) -> MemberDecision:
    """Fit the `desired` scale to what the pool has granted, and make the next allocation request.

    `last_served` is the last revision that served. The request asks to avoid the places of the `faults`.
    """
    facts = _gather_facts(observed, revision, pool)
    prefetch = prefetch_state(
        observed,
        revision,
        last_served,
        desired,
        is_granted=facts.granted_replicas > 0,
        never_fits=facts.never_fits,
    )
    wanted = 0 if prefetch is PrefetchState.BEFORE_START else desired.replicas
    request = _allocation_request(observed, revision, pool, wanted, _may_keep_pod(desired), faults)
    result = _result_of(observed, request)
    is_decided = result is not None and result.is_stored

    wait = None
    match _member_state(facts, wanted, has_result=is_decided, has_clients=observed.demand.waiting > 0):
        case _MemberState.NEVER_FITS:
            wait = Finding(Reason.NEVER_FITS, facts.wait_message or "")
            desired = replace(desired, sleep_cause=None)
        case _MemberState.DENIED:
            was_displaced = facts.has_served or observed.standby_head is not None
            cause = SleepCause.PREEMPTED if was_displaced else SleepCause.NO_ROOM
            # The request stays until the Deployment records the sleep. If that write failed, a request for
            # no replica would be followed by a request for one, and so on without a pause.
            desired = DesiredScale(sleep_cause=cause, failed_start=desired.failed_start)
        case _MemberState.WAITING:
            message = facts.wait_message or f"asking the pool {pool.metadata.name} for devices"
            wait = Finding(Reason.WAITING_FOR_DEVICES, message)
        case _MemberState.NOT_ASKING | _MemberState.GRANTED:
            pass

    # An endpoint that joins a pool while it runs keeps its pods until the pool has decided about them.
    is_undecided = request.is_joining and not is_decided
    allowed_replicas = observed.applied_replicas if is_undecided else facts.granted_replicas
    replicas = min(desired.replicas, allowed_replicas)
    return MemberDecision(
        desired=desired,
        replicas=replicas,
        is_on_standby=not replicas and request.can_standby and observed.standby_head is not None,
        request=request,
        pool_uid=None if is_undecided else request.pool_uid,
        wait=wait,
        # A new Job waits for the pool's result, which names the nodes that could run a replica.
        prefetch=plan_prefetch(prefetch, observed, revision, result.nodes if result else None),
    )


def _gather_facts(observed: Observed, revision: Revision, pool: Pool) -> _MemberFacts:
    """Collect what the pool has granted and told the member, and whether the revision has served yet."""
    granted = granted_replicas(pool.status, observed.endpoint.full_name)
    has_served = revision.id == observed.recorded.last_served_revision
    holds_nothing = not granted and not any(pod.is_live for pod in observed.engine_pods)
    # What the pool said about this pod template holds even if the request was for another replica count.
    result = observed.allocation_result
    if result and result.request.head_template != revision.pod:
        result = None
    return _MemberFacts(
        granted_replicas=granted,
        has_served=has_served,
        awaits_first_start=not has_served and holds_nothing and observed.endpoint.spec.replicas > 0,
        never_fits=result.never_fits if result else False,
        awaits_node_check=result.awaits_node_check if result else False,
        wait_message=result.wait_message if result else None,
    )


def _member_state(facts: _MemberFacts, wanted: int, *, has_result: bool, has_clients: bool) -> _MemberState:
    """Return how a member that asks for `wanted` replicas stands with its pool.

    `has_result` says that the pool has decided on this very request, and `has_clients` that requests are
    waiting for the member at a gateway.
    """
    if facts.never_fits and not facts.granted_replicas and (wanted or facts.awaits_first_start):
        return _MemberState.NEVER_FITS
    if not wanted:
        return _MemberState.NOT_ASKING
    if facts.granted_replicas:
        return _MemberState.WAITING if facts.wait_message else _MemberState.GRANTED
    if has_result and not has_clients and not facts.awaits_node_check:
        return _MemberState.DENIED
    return _MemberState.WAITING


def _may_keep_pod(desired: DesiredScale) -> bool:
    """Return whether the member wants to run, or sleeps only because it was displaced.

    A member that is idle, unloaded, stopped or failed has no pod, not even on standby.
    """
    return desired.replicas > 0 or desired.sleep_cause is SleepCause.PREEMPTED


def _allocation_request(
    observed: Observed,
    revision: Revision,
    pool: Pool,
    wanted: int,
    may_keep_pod: bool,
    faults: Sequence[DeviceFault],
) -> AllocationRequest:
    """Build the member's request to its pool for `wanted` replicas of the revision.

    With `may_keep_pod`, the request lets the pool suspend the member's pod instead of stopping it, if the
    revision is able to. New pods are to avoid the devices or nodes of the `faults`.
    """
    spec = observed.endpoint.spec
    membership = spec.pool
    assert membership is not None
    has_outdated_head = any(pod.is_live and pod.revision != revision.id for pod in observed.heads)
    pool_uid = pool.metadata.uid or ""
    # The label names the pool that has counted the running pods. Without it, they started outside the pool.
    counted_by = observed.deployment.labels.get(POOL_UID_LABEL) if observed.deployment else None
    return AllocationRequest(
        pool_uid=pool_uid,
        head_template=revision.pod,
        devices=revision.devices,
        wanted=wanted,
        # A member on shared devices stays in its pool even while its spec asks for more than is allowed.
        priority=min(membership.priority, pool.spec.max_priority),
        pinned=membership.pinned and pool.spec.allow_pinned,
        wake_timeout=duration_seconds(spec.scaling.wake_timeout),
        is_joining=observed.applied_replicas > 0 and counted_by != pool_uid,
        workers=tuple(revision.workers),
        is_bound_by_pool=revision.is_bound_by_pool,
        share=revision.share,
        can_standby=revision.can_standby and membership.standby and may_keep_pod and not has_outdated_head,
        nodes_to_avoid=frozenset(fault.node for fault in faults if not fault.devices),
        devices_to_avoid=frozenset(device for fault in faults for device in fault.devices),
    )


def _result_of(observed: Observed, request: AllocationRequest) -> AllocationResult | None:
    """Return the pool's result for exactly this request, or None if the pool has yet to decide on it."""
    result = observed.allocation_result
    return result if result and result.request == request else None
