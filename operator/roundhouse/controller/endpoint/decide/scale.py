"""Decides how many replicas an endpoint gets: as many as it desires, within what it is allowed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from roundhouse.api.names import ASLEEP_LABEL, POOL_UID_LABEL, RETRY_LABEL, ROLLED_BACK_LABEL
from roundhouse.api.status import DeviceFault, FailedStart
from roundhouse.controller.allocation.messages import AllocationRequest
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.pool_member import MemberDecision, decide_as_member
from roundhouse.controller.endpoint.decide.prefetch import Prefetch, prefetch_outside_pool
from roundhouse.controller.endpoint.decide.revision_choice import RevisionChoice
from roundhouse.controller.endpoint.decide.sleep import DesiredScale, SleepCause, desired_scale
from roundhouse.controller.endpoint.decide.start_problems import is_blocked_by_quota
from roundhouse.diagnosis.findings import Finding
from roundhouse.workloads.children import DeploymentSize
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import is_gated

_QUOTA_RETRY_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class Scale:
    """The replicas that an endpoint gets, and why."""

    size: DeploymentSize = field(default_factory=lambda: DeploymentSize(0))
    """The replica count and the state labels to write to the Deployment."""
    desired_replicas: int = 0
    """The replicas that the endpoint would run if devices were unlimited."""
    sleep_cause: SleepCause | None = None
    """Why the endpoint asks for no replica. It then has no pod, unless it is on standby."""
    can_start: bool = True
    """False if the endpoint may keep the pods that it has, but may start no more."""
    failed_start: FailedStart | None = None
    requeue_at: float | None = None
    """When the passing of time alone may change this decision."""
    prefetch: Prefetch = field(default_factory=Prefetch)

    # For pool members only:
    allocation_request: AllocationRequest | None = None
    pool_wait: Finding | None = None
    """Why the pool has not let the endpoint start."""
    is_on_standby: bool = False
    """The one replica in `size` is not granted, and only keeps the pod that is on standby."""

    def with_label(self, key: str, value: str) -> Self:
        """Return a copy that writes one more label to the Deployment."""
        return replace(self, size=replace(self.size, labels=self.size.labels | {key: value}))

    def with_replicas(self, replicas: int) -> Self:
        """Return a copy that writes this number of replicas to the Deployment."""
        return replace(self, size=replace(self.size, replicas=replicas))


def decide_scale(
    observed: Observed, choice: RevisionChoice, faults: Sequence[DeviceFault], now: datetime
) -> Scale:
    """Decide how many replicas of the chosen revision run, and which labels record that on the Deployment.

    `faults` are the hardware faults that a member asks its pool to avoid.
    """
    revision = choice.revision
    if revision is None:
        return Scale(can_start=False)
    desired = desired_scale(observed, revision.id, choice.rollout.can_roll_back, now)
    if not choice.can_start:
        scale = _without_new_pods(observed, revision, desired)
    elif choice.pool:
        member = decide_as_member(observed, revision, choice.last_served, choice.pool, desired, faults)
        scale = _as_pool_member(observed, member, now)
    else:
        prefetch = prefetch_outside_pool(observed, revision, choice.last_served, desired)
        scale = replace(_scale_with(desired, desired.replicas), prefetch=prefetch)
    if any(pod.revision != revision.id for pod in observed.heads_out_of_service):
        # This ends an outdated pod on standby at once. A rolling update could keep it, as it counts as Ready.
        scale = scale.with_replicas(0)
    if rollback := choice.rollout.rollback:
        scale = scale.with_label(ROLLED_BACK_LABEL, rollback.revision)
    return scale


def _scale_with(desired: DesiredScale, replicas: int, *, has_gate: bool = False) -> Scale:
    """Return the scale of an endpoint that gets `replicas` of the replicas that it desires.

    `has_gate` gives the pods a scheduling gate, so that they start only when their pool lets them.
    """
    labels = {}
    # A waking endpoint keeps the label until it gets a replica, so that it sleeps on if its clients leave.
    if desired.sleep_cause and not replicas:
        labels[ASLEEP_LABEL] = str(desired.sleep_cause)
    return Scale(
        size=DeploymentSize(replicas, labels, has_gate),
        desired_replicas=desired.replicas,
        sleep_cause=None if desired.replicas else desired.sleep_cause,
        failed_start=desired.failed_start,
        requeue_at=desired.requeue_at,
    )


def _without_new_pods(observed: Observed, revision: Revision, desired: DesiredScale) -> Scale:
    """Return a scale that may stay or shrink but not grow, for an endpoint that may start no new pod.

    That is an endpoint that has lost its pool, or whose access to the host is no longer allowed. Pods on
    shared devices are stopped, because they request no device: only their pool keeps others off it.
    """
    if revision.is_bound_by_pool:
        return replace(_scale_with(desired, 0, has_gate=True), can_start=False)
    deployment = observed.deployment
    # Adding or removing the scheduling gate would change the template, and so replace the pods.
    has_gate = bool(deployment and observed.endpoint.spec.pool and is_gated(deployment.template))
    replicas = min(desired.replicas, observed.applied_replicas)
    return replace(_scale_with(desired, replicas, has_gate=has_gate), can_start=False)


def _as_pool_member(observed: Observed, member: MemberDecision, now: datetime) -> Scale:
    """Return a pool member's scale: the replicas that its pool has granted, or one for a pod on standby."""
    scale = replace(
        _scale_with(member.desired, member.replicas, has_gate=True),
        allocation_request=member.request,
        pool_wait=member.wait,
        is_on_standby=member.is_on_standby,
        prefetch=member.prefetch,
    )
    if member.is_on_standby:
        scale = scale.with_replicas(1)
    if member.pool_uid:
        scale = scale.with_label(POOL_UID_LABEL, member.pool_uid)
    if member.replicas and is_blocked_by_quota(observed):
        scale = _retry_pod_creation(scale, now)
    return scale


def _retry_pod_creation(scale: Scale, now: datetime) -> Scale:
    """Return the scale with a label that changes every few seconds, so that Kubernetes retries the pod.

    While a preempted pod drains, the quota refuses the new pod and the ReplicaSet backs off. Without a
    write, the back-off would last about as long again as the drain did.
    """
    tick = int(now.timestamp() // _QUOTA_RETRY_SECONDS)
    return replace(scale.with_label(RETRY_LABEL, str(tick)), requeue_at=(tick + 1) * _QUOTA_RETRY_SECONDS)
