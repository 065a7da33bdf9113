"""Whether an endpoint should be awake, and with how many pods, if devices were no object. Pure."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from pydantic import ValidationError

from roundhouse.api.durations import seconds_of
from roundhouse.api.names import ASLEEP_LABEL
from roundhouse.api.pods import is_live, is_ready, moment, ready_since, revision_of
from roundhouse.api.status import FailedStart, Reason
from roundhouse.autoscaling.replicas import awake_replicas
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.progress import start_problem
from roundhouse.controller.endpoint.decide.rollback import CAUSES
from roundhouse.diagnosis.findings import WAITS, Finding

FIRST_RETRY_SECONDS = 120
LONGEST_RETRY_SECONDS = 3600

_LOOK_AGAIN_SECONDS = 2
_NO_ROOM = (Reason.INSUFFICIENT_DEVICES, Reason.DEVICE_IN_USE)


class Sleep(StrEnum):
    """Why it sleeps. Stored in a label of its Deployment."""

    IDLE = "idle"
    DISPLACED = "displaced"
    UNLOADED = "unloaded"
    NO_ROOM = "no-room"
    FAILED = "failed"


@dataclass(frozen=True)
class Wish:
    replicas: int
    asleep: Sleep | None = None
    """With `replicas` too while a wake has no pod yet: it sleeps on if its clients leave."""
    failed_start: FailedStart | None = None
    recheck_at: float | None = None


def wish_of(seen: Observed, revision: str, has_way_back: bool, now: datetime) -> Wish:
    spec, demand, time = seen.endpoint.spec, seen.demand, now.timestamp()
    if not spec.replicas:
        return Wish(0)
    asleep, failed = _why_asleep(seen, revision), _failed_start(seen, revision)
    if demand.unload:
        return Wish(0, Sleep.FAILED if asleep is Sleep.FAILED else Sleep.UNLOADED, failed)
    if asleep:
        if failed and time < retry_at(failed) and (demand.load_at or 0) <= moment(failed.time):
            return Wish(0, asleep, failed, retry_at(failed))
        return Wish(awake_replicas(spec, 0, demand, time) if demand.waiting else 0, asleep, failed)

    problem = None if any(map(is_ready, seen.pods)) else start_problem(seen, revision, now)
    if problem and has_way_back and problem.reason in CAUSES:
        problem = None  # a rollback will end it, and answer those who wait
    idle_at = _idle_at(seen, problem, time)
    is_idle = idle_at is not None and idle_at <= time and demand.is_complete
    if problem and _is_lasting(problem, seen) and (spec.pool or is_idle):
        return _given_up(problem, revision, failed, now)
    if is_idle:
        return Wish(0, Sleep.IDLE, failed)
    if problem and problem.reason in _NO_ROOM and _is_trial(seen):
        return Wish(0, Sleep.NO_ROOM, failed)

    replicas = awake_replicas(spec, seen.running, demand, time)
    soon = time + _LOOK_AGAIN_SECONDS
    due = soon if replicas > spec.replicas else idle_at and (idle_at if idle_at > time else soon)
    return Wish(replicas, None, failed, due)


def retry_at(failed: FailedStart) -> float:
    """Until then it answers 503, so that a broken model does not keep displacing others."""
    pause: int = FIRST_RETRY_SECONDS * 2 ** min(failed.attempts - 1, 10)
    return moment(failed.time) + min(pause, LONGEST_RETRY_SECONDS)


def _why_asleep(seen: Observed, revision: str) -> Sleep | None:
    status = seen.endpoint.status
    if seen.deployment:
        label = seen.deployment["metadata"]["labels"].get(ASLEEP_LABEL)
    else:
        label = (
            Sleep.IDLE if status.get("phase") == "Sleeping" else status.get("failedStart") and Sleep.FAILED
        )
    if not label:
        return None
    cause = next((each for each in Sleep if each == label), Sleep.IDLE)
    if cause is Sleep.UNLOADED:
        return cause
    needs_proof = cause is Sleep.FAILED or not status.get("lastServedRevision")
    is_new_trial = needs_proof and revision != seen.current_revision
    return None if is_new_trial or not seen.endpoint.spec.may_sleep else cause


def _failed_start(seen: Observed, revision: str) -> FailedStart | None:
    try:
        failed = FailedStart.model_validate(seen.endpoint.status.get("failedStart"))
    except ValidationError:
        return None
    has_served = any(is_ready(pod) and revision_of(pod) == revision for pod in seen.pods)
    return failed if failed.revision == revision and not has_served else None


def _idle_at(seen: Observed, problem: Finding | None, now: float) -> float | None:
    timeout, demand = seen.endpoint.spec.scaling.idle_timeout, seen.demand
    live = [pod for pod in seen.pods if is_live(pod)]
    ready = [since for pod in live if (since := ready_since(pod)) is not None]
    # A start that has begun finishes, whoever still waits for it.
    if timeout is None or not (ready or problem):
        return None
    began = min(
        ready or [moment(pod["metadata"]["creationTimestamp"]) for pod in live] or [_wanted_since(seen)]
    )
    ended = now if demand.total else max((time for _, time in demand.peaks), default=0)
    return max(began, ended, demand.last_used or 0, demand.watched_since) + seconds_of(timeout)


def _wanted_since(seen: Observed) -> float:
    conditions = seen.endpoint.status.get("conditions", ())
    return max((moment(each["lastTransitionTime"]) for each in conditions), default=0)


def _is_lasting(problem: Finding, seen: Observed) -> bool:
    if problem.reason == Reason.QUOTA_EXCEEDED:  # or each request would displace others for nothing
        return bool(seen.endpoint.spec.pool)
    return problem.reason not in WAITS and not problem.is_passing


def _is_trial(seen: Observed) -> bool:
    """A first start that nobody has asked for. A pool answers those itself."""
    spec, demand = seen.endpoint.spec, seen.demand
    is_unasked = demand.is_complete and not (demand.total or demand.peaks or demand.last_used)
    is_first = not seen.endpoint.status.get("lastServedRevision")
    return bool(spec.scaling.idle_timeout) and not spec.pool and is_first and is_unasked


def _given_up(problem: Finding, revision: str, before: FailedStart | None, now: datetime) -> Wish:
    failed = FailedStart(
        revision=revision,
        reason=str(problem.reason),
        message=problem.message,
        attempts=before.attempts + 1 if before else 1,
        time=f"{now:%Y-%m-%dT%H:%M:%S.%fZ}",
    )
    return Wish(0, Sleep.FAILED, failed, retry_at(failed))
