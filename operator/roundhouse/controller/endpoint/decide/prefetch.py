"""Decides about the Jobs that download a revision's model and pull its image while it has no pod.

A pool member asks for devices only once its model is in the cache. Any other endpoint prefetches only while
it sleeps: if it wakes first, its own pod carries on with the download.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from roundhouse.api.names import Object, child_name
from roundhouse.api.objects import KubeObject
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.sleep import DesiredScale, SleepCause
from roundhouse.controller.endpoint.decide.start_problems import is_blocked_by_quota
from roundhouse.diagnosis.steps import has_run_a_container
from roundhouse.workloads.node_jobs import image_pull_job, image_pull_suffix
from roundhouse.workloads.prefetch_job import (
    can_prefetch,
    is_tied_to_nodes,
    needs_same_downloads,
    prefetch_job,
    prefetch_suffix,
    uses_same_claim,
)
from roundhouse.workloads.revisions import Revision


class PrefetchState(Enum):
    """Whether a revision's cache is to be filled before its first start."""

    NOT_NEEDED = auto()
    BEFORE_START = auto()
    """The pool member asks for no devices until the Job has completed."""
    WHILE_ASLEEP = auto()
    """The Job runs while the endpoint sleeps on."""
    ON_HOLD = auto()
    """The cache is not filled yet, but the member can never fit. No new Job is started."""
    COMPLETE = auto()
    """The Job has completed. It stays as the record of that until the revision has served."""


@dataclass(frozen=True, kw_only=True)
class Prefetch:
    """What to do about a revision's prefetch Job and image pull Job. A Job that is not listed is deleted."""

    state: PrefetchState = PrefetchState.NOT_NEEDED
    fetch_jobs_to_create: list[Object] = field(default_factory=list)
    pull_jobs_to_create: list[Object] = field(default_factory=list)
    jobs_to_keep: list[KubeObject] = field(default_factory=list)
    """An existing Job is kept as it is, because a Job cannot be edited."""
    awaits_nodes: bool = False
    """The prefetch Job can be made only once the nodes that could run a replica are known."""


def prefetch_state(
    observed: Observed,
    revision: Revision,
    last_served: Revision | None,
    desired: DesiredScale,
    *,
    is_granted: bool = False,
    never_fits: bool = False,
) -> PrefetchState:
    """Return the state of the Job that downloads the model before the revision's first start.

    `last_served` is the last revision that served. For a pool member, `is_granted` says that it has been
    granted devices, and `never_fits` that its pool could not hold it.
    """
    if _has_served(observed, revision) or not can_prefetch(revision):
        return PrefetchState.NOT_NEEDED
    job = _job(observed, prefetch_suffix(revision))
    if job and job.condition("Complete").is_true:
        return PrefetchState.COMPLETE
    is_cached = last_served is not None and needs_same_downloads(revision, last_served)
    is_running = is_granted or any(pod.is_live for pod in observed.engine_pods)
    if is_cached or is_running or not observed.endpoint.spec.replicas:
        return PrefetchState.NOT_NEEDED
    if never_fits:
        return PrefetchState.ON_HOLD
    if observed.pool:
        is_unloaded = desired.sleep_cause is SleepCause.UNLOADED and not desired.replicas
        return PrefetchState.WHILE_ASLEEP if is_unloaded else PrefetchState.BEFORE_START
    # After a failed start, a download that the start may have failed on is not tried again and again.
    is_asleep = not desired.replicas and not desired.failed_start
    return PrefetchState.WHILE_ASLEEP if is_asleep else PrefetchState.NOT_NEEDED


def prefetch_outside_pool(
    observed: Observed, revision: Revision, last_served: Revision | None, desired: DesiredScale
) -> Prefetch:
    """Return what to do about the Jobs of an endpoint that is in no pool.

    A new volume settles on the node that first uses it. So if the nodes that have the revision's devices
    cannot be known, the model is prefetched only into a claim that has been used before.
    """
    state = prefetch_state(observed, revision, last_served, desired)
    nodes = observed.usable_nodes if revision.devices else frozenset()
    is_claim_settled = last_served is not None and uses_same_claim(revision, last_served)
    if revision.devices and nodes == frozenset() and not is_claim_settled:
        state = PrefetchState.NOT_NEEDED
    return plan_prefetch(state, observed, revision, nodes)


def plan_prefetch(
    state: PrefetchState, observed: Observed, revision: Revision, nodes: frozenset[str] | None
) -> Prefetch:
    """Return the Jobs to create and to keep in this state.

    `nodes` could run a replica. With an empty set the Job may run anywhere, and with None it is not made yet.
    """
    fetch_job = _job(observed, prefetch_suffix(revision))
    pull_job = _job(observed, image_pull_suffix(revision))
    # A pull goes on while the engine's pod starts, as that pod needs the same image. But the pull's own pod
    # must not use up a quota that the engine's pod needs.
    may_pull = not _has_served(observed, revision) and not is_blocked_by_quota(observed)
    keep = [pull_job] if pull_job and may_pull else []
    if state is PrefetchState.NOT_NEEDED:
        return Prefetch(jobs_to_keep=keep)
    if fetch_job:
        node = _node_to_pull_on(observed, revision) if may_pull and not pull_job else None
        create = [image_pull_job(observed.endpoint, revision, node)] if node else []
        return Prefetch(state=state, pull_jobs_to_create=create, jobs_to_keep=[fetch_job, *keep])
    if state is PrefetchState.ON_HOLD or nodes is None:
        return Prefetch(state=state, jobs_to_keep=keep, awaits_nodes=state is not PrefetchState.ON_HOLD)
    create = [prefetch_job(observed.endpoint, revision, nodes)]
    return Prefetch(state=state, fetch_jobs_to_create=create, jobs_to_keep=keep)


def _node_to_pull_on(observed: Observed, revision: Revision) -> str | None:
    """Return the node on which the model is prefetched, if the engine's image is to be pulled there now.

    A kubelet pulls one image at a time, so the pull waits until the download has its own image. There is no
    pull on a node that may lack the revision's devices, or once the engine's own pod exists.
    """
    if any(pod.is_live for pod in observed.engine_pods):
        return None
    for pod in observed.prefetch_pods:
        has_begun = pod.revision == revision.id and not pod.is_terminating and has_run_a_container(pod)
        if has_begun and (not revision.devices or is_tied_to_nodes(pod.spec)):
            return pod.node_name
    return None


def _has_served(observed: Observed, revision: Revision) -> bool:
    return revision.id == observed.recorded.last_served_revision


def _job(observed: Observed, suffix: str) -> KubeObject | None:
    """Return the endpoint's Job whose name is the endpoint's name with `suffix`, or None."""
    return observed.child_named("Job", child_name(observed.endpoint.metadata.name, suffix))
