"""Where an endpoint's pods stand, against what was planned. Pure."""

from dataclasses import dataclass, replace
from datetime import datetime

from roundhouse.api.names import STAMP_LABEL, WORKER_ROLE, Object
from roundhouse.api.pods import (
    created,
    has_ended,
    is_live,
    is_overdue,
    is_ready,
    is_stopping,
    label_of,
    revision_of,
    role_of,
)
from roundhouse.api.status import Reason
from roundhouse.controller.endpoint.decide.observed import Observed, is_observed
from roundhouse.diagnosis.findings import WAITS, Finding
from roundhouse.diagnosis.problems import (
    beside_args,
    creation_problem,
    impairment,
    is_still_failing,
    last_crash,
    pod_problem,
    pod_refusal,
    stuck_problem,
)
from roundhouse.diagnosis.steps import NO_POD_YET, has_begun, step_of
from roundhouse.scheduler.status import free_since

_QUOTA_SECONDS = 15
_TERMINATED = 143


@dataclass(frozen=True)
class Progress:
    live: int
    ready: int
    serving: bool
    """The revision answers, and no other does."""
    step: Finding | None
    """What is under way."""
    problem: Finding | None


def progress_of(seen: Observed, revision: str | None, wanted: int, now: datetime) -> Progress:
    live = [pod for pod in seen.pods if is_live(pod)]
    ready = [pod for pod in live if is_ready(pod)]
    serving = bool(ready) and all(revision_of(pod) == revision for pod in live)
    step = _step(seen, live, _starting(seen, revision), serving, wanted) if revision else None
    return Progress(
        len(live), len(ready), serving, step, start_problem(seen, revision, now) if step else None
    )


def prefetch_progress(seen: Observed, revision: str | None, now: datetime) -> Progress:
    pods = [pod for pod in seen.fetchers if is_live(pod) and revision_of(pod) == revision]
    if not pods:
        return Progress(0, 0, False, Finding(Reason.DOWNLOADING, "filling the cache, without a device"), None)
    news = seen.news_of(pods[0])
    return Progress(0, 0, False, step_of(pods[0], news), pod_problem(pods[0], news, now))


def _starting(seen: Observed, revision: str | None) -> list[Object]:
    """Workers first, as a head that has lost one only fails for want of it."""
    stamps = {label_of(head, STAMP_LABEL) for head in seen.of_kind("Deployment")}
    workers = [pod for pod in seen.workers if label_of(pod, STAMP_LABEL) in stamps]  # others are going
    pods = sorted((*sorted(workers, key=created), *sorted(seen.pods, key=created)), key=_followed_its_head)
    return [pod for pod in pods if is_live(pod) and revision_of(pod) == revision and not is_ready(pod)]


def _followed_its_head(pod: Object) -> bool:
    """vLLM's workers stop themselves when their leader ends."""
    return role_of(pod) == WORKER_ROLE and (last_crash(pod) or "").startswith(
        f"exited with code {_TERMINATED}"
    )


def _step(
    seen: Observed, live: list[Object], starting: list[Object], serving: bool, wanted: int
) -> Finding | None:
    if starting and wanted:
        return step_of(starting[0], seen.news_of(starting[0]))
    if wanted == len(live) and (not wanted or (serving and _rolled_out(seen.deployment))):
        return None
    if seen.deployment and seen.deployment["spec"].get("paused"):
        name = seen.deployment["metadata"]["name"]
        return Finding(
            Reason.SCHEDULING, f"the rollout is paused; run kubectl rollout resume deployment/{name}"
        )
    if len(live) > wanted or any(map(is_stopping, seen.engine_pods)):
        return Finding(Reason.STOPPING, "waiting for old pods to stop")
    return NO_POD_YET


def _rolled_out(deployment: Object | None) -> bool:
    if deployment is None:
        return False
    updated = deployment.get("status", {}).get("updatedReplicas", 0)
    return is_observed(deployment) and bool(updated == deployment["spec"]["replicas"])


def start_problem(seen: Observed, revision: str | None, now: datetime) -> Finding | None:
    failed = [
        pod for pod in seen.pods if has_ended(pod) and not is_stopping(pod) and revision_of(pod) == revision
    ]
    failing = [pod for pod in sorted(failed, key=created)[-1:] if is_still_failing(pod, seen.pods)]
    problems = [_problem(seen, pod, now) for pod in _starting(seen, revision)]
    problems += [_end_problem(seen, pod, now) for pod in failing]
    problems.append(_refusal(seen, now) if revision == seen.current_revision else None)
    # What a stopping pod still holds is about to be free, unless its node has gone silent.
    overdue = [is_overdue(pod, now) for pod in seen.engine_pods if is_stopping(pod)]
    making_room = bool(overdue) and not any(overdue)
    problems += [stuck_problem(pod) for pod in seen.engine_pods if is_overdue(pod, now)]
    real = [each for each in problems if each and not (making_room and each.reason in WAITS)]
    return min(real, key=lambda each: each.is_passing, default=None)


def impairment_of(seen: Observed) -> Finding | None:
    ready = sorted(filter(is_ready, seen.pods), key=created)
    found = (impairment(pod, seen.logs.get(pod["metadata"]["name"], "")) for pod in ready)
    return next(filter(None, found), None)


def _problem(seen: Observed, pod: Object, now: datetime) -> Finding | None:
    problem = pod_problem(pod, seen.news_of(pod), now, seen.logs.get(pod["metadata"]["name"], ""))
    problem = problem and beside_args(problem, seen.endpoint.spec.args)
    if problem and role_of(pod) == WORKER_ROLE:
        # A worker is ready long before the model is loaded, so that alone proves nothing.
        is_passing = problem.is_passing and _is_proven(seen, pod)
        return Finding(problem.reason, f"worker {pod['metadata']['name']}: {problem.message}", is_passing)
    return problem


def creation_refusal(seen: Observed) -> Finding | None:
    of_workers = (seen.refused_workers.get(each["metadata"]["name"]) for each in seen.short_sets)
    problems = [pod_refusal(message, "a worker") for message in of_workers if message]
    return next(
        filter(None, [*problems, *map(creation_problem, filter(is_observed, seen.of_kind("Deployment")))]),
        None,
    )


def _end_problem(seen: Observed, pod: Object, now: datetime) -> Finding | None:
    """A kubelet that evicts a proven pod is short of something for now; one that refuses it is broken."""
    problem = pod_problem(pod, seen.news_of(pod), now)
    return problem and replace(problem, is_passing=_is_proven(seen, pod) and has_begun(pod))


def _is_proven(seen: Observed, pod: Object) -> bool:
    return revision_of(pod) == seen.endpoint.status.get("lastServedRevision")


def _refusal(seen: Observed, now: datetime) -> Finding | None:
    """The pod that a pool's member displaces may count against the same quota until it has gone."""
    problem = creation_refusal(seen)
    if (
        problem
        and problem.reason == Reason.QUOTA_EXCEEDED
        and seen.pool
        and not any(map(is_ready, seen.pods))
    ):
        since = free_since(seen.pool.status, seen.endpoint.full_name)
        if any(map(is_live, seen.pods)) or since is None or now.timestamp() < since + _QUOTA_SECONDS:
            return None
    return problem
