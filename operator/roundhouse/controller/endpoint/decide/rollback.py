"""Going back from a revision that never served, and fails for a lasting cause, to the last that did. Pure."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from pydantic import ValidationError

from roundhouse.api.names import RESTARTED_AT_ANNOTATION, ROLLED_BACK_LABEL, Object
from roundhouse.api.pods import condition, is_ready, label_of, moment, restarts, revision_of
from roundhouse.api.status import Reason, Rollback
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.progress import start_problem
from roundhouse.diagnosis.findings import Finding

PATIENCE_SECONDS = 30

# The same pod would fail the same way on any node, however often it were tried.
_CERTAIN = frozenset(
    {
        Reason.BAD_ARGUMENT,
        Reason.BAD_CHAT_TEMPLATE,
        Reason.BAD_PARALLELISM,
        Reason.CHECKSUM_MISMATCH,
        Reason.COMPILE_FAILED,
        Reason.CONTEXT_TOO_LONG,
        Reason.HOST_OUT_OF_MEMORY,
        Reason.MODEL_CORRUPT,
        Reason.MODEL_NOT_FOUND,
        Reason.REMOTE_CODE_NEEDED,
        Reason.UNSUPPORTED_ARCHITECTURE,
        Reason.UNSUPPORTED_DEVICE,
        Reason.WRONG_FORMAT,
        Reason.WRONG_IMAGE,
    }
)
# These may pass: a Secret is applied a moment later, a registry comes back, the last pod's memory is freed.
_LIKELY = frozenset(
    {
        Reason.ACCESS_DENIED,
        Reason.CONTAINER_CONFIG,
        Reason.DEVICE_MEMORY_IN_USE,
        Reason.DEVICE_OUT_OF_MEMORY,
        Reason.DISK_FULL,
        Reason.DOWNLOAD_FAILED,
        Reason.DRIVER_MISMATCH,
        Reason.ENGINE_CRASHED,
        Reason.IMAGE_PULL_FAILED,
        Reason.MOUNT_FAILED,
        Reason.NEVER_FITS,
        Reason.NO_DEVICE_VISIBLE,
        Reason.POD_SECURITY,
        Reason.PROBE_FAILED,
        Reason.REFUSED,
        Reason.SHARED_MEMORY_TOO_SMALL,
        Reason.WORKER_UNREACHABLE,
    }
)
CAUSES = _CERTAIN | _LIKELY


@dataclass(frozen=True)
class Trial:
    """How the spec's revision stands."""

    rollback: Rollback | None = None
    has_way_back: bool = False
    """It is being tried, and one of CAUSES would end in a rollback."""
    recheck_at: float | None = None


def trial_of(seen: Observed, wanted: str, now: datetime) -> Trial:
    """For an endpoint that has an earlier revision to go back to."""
    status = seen.endpoint.status
    if (earlier := recorded(seen, now)) and earlier.revision == wanted:
        return Trial(earlier)
    if any(is_ready(pod) and revision_of(pod) == wanted for pod in seen.pods):
        return Trial()

    problem = start_problem(seen, wanted, now)
    if problem and problem.is_passing:  # it has served
        return Trial()
    if problem and problem.reason in _CERTAIN:
        return Trial(_rollback(wanted, problem, now))
    # By the status, which also knows of Events and of the pool, and keeps the time.
    degraded = condition({"status": status}, "Degraded")
    is_current = status.get("currentRevision") == wanted and "rollback" not in status
    if not (is_current and degraded.get("status") == "True" and degraded["reason"] in CAUSES):
        return Trial(has_way_back=True)
    tried = [pod for pod in seen.engine_pods if revision_of(pod) == wanted]
    if any(map(_is_on_second_try, tried)):
        return Trial(has_way_back=True)
    if now.timestamp() < (due := _failing_since(degraded, tried) + PATIENCE_SECONDS):
        return Trial(has_way_back=True, recheck_at=due)
    return Trial(_rollback(wanted, Finding(degraded["reason"], degraded["message"]), now))


def explained(rollback: Rollback) -> str:
    again = f"The last revision that served is back; an edit, or a new {RESTARTED_AT_ANNOTATION}, tries again"
    return f"{rollback.message}. {again}"


def recorded(seen: Observed, now: datetime) -> Rollback | None:
    """The Deployment's label is written with its template, and so outlasts a crash before the status is."""
    with suppress(ValidationError):
        return Rollback.model_validate(seen.endpoint.status.get("rollback"))
    if seen.deployment and (revision := label_of(seen.deployment, ROLLED_BACK_LABEL)):
        problem = Finding(Reason.ROLLED_BACK, f"revision {revision} did not start")
        return _rollback(revision, problem, now)
    return None


def _failing_since(degraded: Object, pods: list[Object]) -> float:
    """Degraded keeps its time when a wait for a node turns straight into a failure on it."""
    placed = [each for pod in pods if (each := condition(pod, "PodScheduled")).get("status") == "True"]
    return max(
        moment(each["lastTransitionTime"]) for each in (degraded, *placed) if "lastTransitionTime" in each
    )


def _is_on_second_try(pod: Object) -> bool:
    """Its one crash stays on record while it loads, which may take long and end well."""
    containers = pod.get("status", {}).get("containerStatuses", ())
    return restarts(pod) == 1 and not is_ready(pod) and all("running" in each["state"] for each in containers)


def _rollback(revision: str, problem: Finding, now: datetime) -> Rollback:
    time = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    return Rollback(revision=revision, reason=str(problem.reason), message=problem.message, time=time)
