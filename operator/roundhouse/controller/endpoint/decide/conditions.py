"""Which conditions hold for an endpoint and why, and the phase that sums them up. Pure."""

from dataclasses import replace
from datetime import UTC, datetime

from roundhouse.api.status import FailedStart, Phase, Reason
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.progress import (
    Progress,
    impairment_of,
    prefetch_progress,
    progress_of,
)
from roundhouse.controller.endpoint.decide.rollback import CAUSES, Trial, explained
from roundhouse.controller.endpoint.decide.scale import Scale
from roundhouse.controller.endpoint.decide.sleep import Sleep, retry_at
from roundhouse.diagnosis.findings import WAITS, Finding
from roundhouse.diagnosis.steps import NO_POD_YET

Verdicts = dict[str, tuple[bool, Finding]]

_STOPPED = Finding(Reason.STOPPED, "replicas is 0")
_WAKES = "the next request starts it"
_WHY_ASLEEP = {
    Sleep.IDLE: "it was idle",
    Sleep.DISPLACED: "its devices went to another model",
    Sleep.UNLOADED: "it was unloaded",
    Sleep.NO_ROOM: "no device was free to try it on",
    Sleep.FAILED: "its last start failed",
}


def standing_of(seen: Observed, scale: Scale, now: datetime) -> Progress:
    """Where the pods stand, with what keeps them from existing."""
    revision = seen.current_revision
    if scale.is_prefetching:
        return prefetch_progress(seen, revision, now)
    pods = progress_of(seen, revision, scale.size.replicas, now)
    if scale.wait and scale.wait.reason == Reason.NEVER_FITS:
        return replace(pods, problem=scale.wait)
    if scale.wait and not pods.ready:
        return replace(pods, step=scale.wait)
    if scale.asleep and scale.failed_start:
        return replace(pods, problem=_failure(scale.failed_start, now))
    return pods


def verdicts_of(
    seen: Observed, scale: Scale, pods: Progress, misconfigured: Finding | None, now: datetime
) -> Verdicts:
    verdicts = awake_verdicts(pods, misconfigured, scale.wanted or seen.endpoint.spec.replicas)
    has_served = seen.current_revision == seen.endpoint.status.get("lastServedRevision")
    can_start = scale.can_start and seen.deployment is not None
    is_trusted = has_served or misconfigured
    is_returning = can_start and is_trusted and scale.wanted and not (pods.ready or pods.problem)
    if scale.asleep and not scale.is_prefetching:
        reason = Reason.SLEEPING if has_served else Reason.NEVER_STARTED
        sleeping = Finding(reason, f"{_WHY_ASLEEP[scale.asleep]}; {_WAKES}")
        if not (misconfigured or pods.problem):
            verdicts["Ready"] = (True, sleeping)
        if can_start and not (scale.failed_start and now.timestamp() < retry_at(scale.failed_start)):
            verdicts["Available"] = (True, sleeping)
    elif pods.step and is_returning and (seen.endpoint.spec.may_sleep or misconfigured):
        # Saying so keeps the gateway holding requests, also beside a spec that is wrong.
        verdicts["Available"] = (True, pods.step)
    return verdicts


def trial_verdicts(seen: Observed, trial: Trial, pods: Progress, usual: Verdicts) -> Verdicts:
    """Those that a rollback, the prospect of one, or a pod without its device changes."""
    if rollback := trial.rollback:
        verdicts: Verdicts = {"Ready": (False, Finding(Reason.ROLLED_BACK, explained(rollback)))}
        if not pods.problem or pods.problem.is_passing:  # else the old one fails too, which is the news
            verdicts["Degraded"] = (True, Finding(rollback.reason, explained(rollback)))
            if not usual["Available"][0] and seen.endpoint.spec.replicas:
                verdicts["Available"] = (True, pods.step or NO_POD_YET)
        elif pods.problem.reason in WAITS and not pods.ready:
            verdicts["Available"] = (True, pods.problem)
        return verdicts
    if trial.has_way_back and pods.problem and pods.problem.reason in CAUSES and not pods.ready:
        # Saying so keeps the gateway holding requests.
        return {"Available": (True, Finding(pods.problem.reason, "if this lasts, it is rolled back"))}
    impairment = None if pods.problem else impairment_of(seen)
    return {"Degraded": (True, impairment)} if impairment else {}


def awake_verdicts(pods: Progress, misconfigured: Finding | None, wanted: int) -> Verdicts:
    problem = misconfigured or pods.problem
    serving = Finding(Reason.SERVING, f"{pods.ready} of {wanted} replicas ready")
    why_not = problem or ((pods.step or NO_POD_YET) if wanted else _STOPPED)
    is_ready = pods.serving and wanted > 0 and not misconfigured
    return {
        "Ready": (is_ready, serving if is_ready else why_not),
        "Available": (pods.ready > 0, serving if pods.ready else why_not),
        "Configured": (
            not misconfigured,
            misconfigured or Finding(Reason.VALID, "the spec was turned into pods"),
        ),
        "Progressing": (bool(pods.step), pods.step or Finding(Reason.SETTLED, "nothing is under way")),
        "Degraded": (bool(problem), problem or Finding(Reason.HEALTHY, "nothing needs a person")),
    }


def phase_of(verdicts: Verdicts) -> Phase:
    is_ready, why = verdicts["Ready"]
    if is_ready:
        return "Ready" if why.reason == Reason.SERVING else "Sleeping"
    if why.reason == Reason.STOPPED:
        return "Stopped"
    if why.reason == Reason.WAITING_FOR_DEVICES:
        return "Waiting"
    if why.is_passing or why.reason in (Reason.PULLING_IMAGE, Reason.DOWNLOADING, Reason.LOADING):
        return "Loading"
    return "Failed" if verdicts["Degraded"][0] and why.reason not in WAITS else "Pending"


def _failure(failed: FailedStart, now: datetime) -> Finding:
    due = datetime.fromtimestamp(retry_at(failed), UTC)
    request = "the next request" if due <= now else f"a request after {due:%H:%M:%S} UTC"
    again = f"Its devices were freed; an edit, roundhouse load or {request} starts it again"
    return Finding(failed.reason, f"{failed.message}. {again}")
