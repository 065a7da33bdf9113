"""The pods that an endpoint gets: what it wishes for, as far as its pool allows. Pure."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from roundhouse.api.durations import seconds_of
from roundhouse.api.names import ASLEEP_LABEL, POOL_UID_LABEL, RETRY_LABEL, Object
from roundhouse.api.pods import condition, is_live, revision_of
from roundhouse.api.pool import Pool
from roundhouse.api.status import FailedStart, Reason
from roundhouse.controller.allocation.messages import Claim
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.progress import creation_refusal
from roundhouse.controller.endpoint.decide.sleep import Sleep, Wish, wish_of
from roundhouse.diagnosis.findings import Finding
from roundhouse.scheduler.status import granted
from roundhouse.workloads.children import Size
from roundhouse.workloads.prefetch_job import can_prefetch, prefetch_job
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import is_gated

_RETRY_SECONDS = 3


@dataclass(frozen=True)
class Scale:
    size: Size = field(default_factory=lambda: Size(0))
    wanted: int = 0
    """Replicas that it would run with devices to spare."""
    asleep: Sleep | None = None
    """Why it has no pod and asks for none."""
    can_start: bool = True
    failed_start: FailedStart | None = None
    recheck_at: float | None = None
    claim: Claim | None = None
    wait: Finding | None = None
    """Why its pool has not let it start."""
    is_prefetching: bool = False
    job: Object | None = None
    """The prefetch Job, to make or to keep."""


def scale_of(
    seen: Observed, revision: Revision, pool: Pool | None, may_grow: bool, has_way_back: bool, now: datetime
) -> Scale:
    """`pool` is the one that has admitted it."""
    wish = wish_of(seen, revision.id, has_way_back, now)
    if pool and may_grow:
        return _retrying(seen, _in_pool(seen, revision, pool, wish), now)
    if may_grow and not seen.endpoint.spec.pool:
        return _sized(wish, wish.replicas)
    # Its pool or its host access is gone. What runs may stay as it is or shrink.
    template = seen.deployment and seen.deployment["spec"]["template"]
    has_gate = bool(template and seen.endpoint.spec.pool and is_gated(template))
    return replace(_sized(wish, min(wish.replicas, seen.running), has_gate), can_start=False)


def _retrying(seen: Observed, scale: Scale, now: datetime) -> Scale:
    """After a long drain under a quota, a ReplicaSet backs off for as long again, unless it is written to."""
    problem = creation_refusal(seen)
    is_blocked = problem and problem.reason == Reason.QUOTA_EXCEEDED and not any(map(is_live, seen.pods))
    if not (is_blocked and scale.size.replicas):
        return scale
    tick = int(now.timestamp() // _RETRY_SECONDS)
    size = replace(scale.size, labels=scale.size.labels | {RETRY_LABEL: str(tick)})
    return replace(scale, size=size, recheck_at=(tick + 1) * _RETRY_SECONDS)


def _sized(wish: Wish, replicas: int, has_gate: bool = False, pool_uid: str | None = None) -> Scale:
    marks = {ASLEEP_LABEL: None if replicas else wish.asleep, POOL_UID_LABEL: pool_uid}
    size = Size(replicas, {key: str(value) for key, value in marks.items() if value}, has_gate)
    asleep = None if wish.replicas else wish.asleep
    return Scale(size, wish.replicas, asleep, failed_start=wish.failed_start, recheck_at=wish.recheck_at)


def _in_pool(seen: Observed, revision: Revision, pool: Pool, wish: Wish) -> Scale:
    has = granted(pool.status, seen.endpoint.full_name)
    job = next((each for each in seen.of_kind("Job") if revision_of(each) == revision.id), None)
    is_unproven = revision.id != seen.endpoint.status.get("lastServedRevision")
    is_fetched = bool(job) and condition(job or {}, "Complete").get("status") == "True"
    is_off = not has and not any(map(is_live, seen.engine_pods)) and seen.endpoint.spec.replicas > 0
    said = seen.answer if seen.answer and seen.answer.claim.pod == revision.pod else None  # to whatever count
    is_unloaded = wish.asleep is Sleep.UNLOADED and not wish.replicas
    needs_fetch = is_unproven and is_off and not is_fetched and can_prefetch(revision)
    is_prefetching = needs_fetch and not is_unloaded and not (said and said.never_fits)

    claim = _claim(seen, revision, pool, 0 if is_prefetching else wish.replicas)
    answer = seen.answer if seen.answer and seen.answer.claim == claim else None
    if is_prefetching and answer and not job:
        job = prefetch_job(seen.endpoint, revision, answer.nodes)

    wait = None
    is_asking = claim.wanted or (is_unproven and is_off)
    if is_asking and said and said.never_fits and not has:
        wait, wish = Finding(Reason.NEVER_FITS, said.wait or ""), replace(wish, asleep=None)
    elif claim.wanted and answer and not has and not seen.demand.waiting:
        cause = Sleep.NO_ROOM if is_unproven else Sleep.DISPLACED
        wish = Wish(0, cause, wish.failed_start)
        claim = replace(claim, wanted=0)
    elif claim.wanted and (not has or (said and said.wait)):
        words = (said and said.wait) or f"asking the pool {pool.metadata.name} for devices"
        wait = Finding(Reason.WAITING_FOR_DEVICES, words)

    is_undecided = claim.is_joining and not answer
    replicas = min(wish.replicas, seen.running if is_undecided else has)
    scale = _sized(wish, replicas, True, None if is_undecided else claim.pool_uid)
    kept = job if needs_fetch or (is_fetched and is_unproven) else None
    return replace(scale, claim=claim, wait=wait, is_prefetching=is_prefetching, job=kept)


def _claim(seen: Observed, revision: Revision, pool: Pool, wanted: int) -> Claim:
    spec, uid = seen.endpoint.spec, pool.metadata.uid or ""
    labels = seen.deployment["metadata"]["labels"] if seen.deployment else {}
    return Claim(
        pool_uid=uid,
        pod=revision.pod,
        devices=revision.devices,
        wanted=wanted,
        priority=spec.pool.priority if spec.pool else 0,
        pinned=bool(spec.pool and spec.pool.pinned),
        wake_timeout=seconds_of(spec.scaling.wake_timeout),
        is_joining=seen.running > 0 and labels.get(POOL_UID_LABEL) != uid,
        workers=tuple(revision.workers),
    )
