"""Which pod, container and run of an endpoint has the log worth reading. Pure."""

from dataclasses import dataclass

from roundhouse.api.errors import InputError
from roundhouse.api.names import ENGINE_CONTAINER, FETCH_CONTAINER, FETCH_ROLE, WORKER_ROLE, Object
from roundhouse.api.pods import created, is_live, is_ready, role_of

_TERMINATED = 143


@dataclass(frozen=True)
class Wanted:
    workers: bool = False
    pod: str | None = None
    container: str | None = None
    previous: bool | None = None
    """None leaves it to the container's state."""


@dataclass(frozen=True)
class Run:
    """One life of a container."""

    pod: str
    container: str
    identity: str
    is_previous: bool
    ended: Object | None
    """Its `terminated` state."""

    def __str__(self) -> str:
        text = f"pod {self.pod}, container {self.container}"
        if self.ended is None:
            return text
        reason = self.ended.get("reason")
        why = "" if reason in (None, "Error", "Completed") else f" ({reason})"
        which = "previous run" if self.is_previous else "run"
        return f"{text}: the {which} that exited with code {self.ended.get('exitCode')}{why}"


def pods_for(pods: list[Object], wanted: Wanted) -> list[Object]:
    """Every worker, or else one pod. Empty if there is none at the moment."""
    by_name = {pod["metadata"]["name"]: pod for pod in pods}
    if wanted.workers:
        return [by_name[name] for name in sorted(by_name) if role_of(by_name[name]) == WORKER_ROLE]
    if wanted.pod:
        return [by_name[wanted.pod]] if wanted.pod in by_name else []
    newest_first = sorted(pods, key=created, reverse=True)
    return sorted(newest_first, key=lambda pod: _rank(pod, wanted))[:1]


def runs_of(pod: Object, wanted: Wanted) -> list[Run]:
    """Oldest first: a crash that the pod has not got over, then what runs now."""
    name, container = pod["metadata"]["name"], container_of(pod, wanted)
    status = _status(pod, container)
    state, before = status.get("state", {}), status.get("lastState", {}).get("terminated")
    earlier = [Run(name, container, before.get("containerID", ""), True, before)] if before else []
    now = Run(name, container, status.get("containerID", ""), False, state.get("terminated"))
    if wanted.previous or not state.keys() & {"running", "terminated"}:
        return earlier
    is_recovering = "running" in state and not status.get("ready") and is_live(pod)
    return [*earlier, now] if is_recovering and wanted.previous is None else [now]


def container_of(pod: Object, wanted: Wanted) -> str:
    first = pod["spec"].get("initContainers", ())
    if wanted.container:
        return wanted.container
    for container in first:
        ended = _status(pod, container["name"]).get("state", {}).get("terminated", {})
        if ended.get("exitCode") != 0 and container.get("restartPolicy") != "Always":
            return str(container["name"])
    return FETCH_CONTAINER if role_of(pod) == FETCH_ROLE else ENGINE_CONTAINER


def check_container(pod: Object, wanted: Wanted) -> None:
    names = [each["name"] for each in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])]
    if wanted.container and wanted.container not in names:
        raise InputError(f"--container: the pod {pod['metadata']['name']} has only {', '.join(names)}")


def why_no_log(pod: Object, wanted: Wanted) -> str:
    container = container_of(pod, wanted)
    subject = f"{container} in the pod {pod['metadata']['name']}"
    if wanted.previous:
        return f"{subject} has no previous run"
    waiting = _status(pod, container).get("state", {}).get("waiting", {})
    return f"{subject} has not started ({waiting.get('reason') or pod.get('status', {}).get('phase')})"


def _rank(pod: Object, wanted: Wanted) -> tuple[bool, ...]:
    """Lowest first."""
    runs, role = runs_of(pod, wanted), role_of(pod)
    code = runs[0].ended.get("exitCode") if runs and runs[0].ended else 0
    # A head that has lost a worker fails for want of it; a worker that was told to stop did not fail.
    has_crashed = bool(code) and not (role == WORKER_ROLE and code == _TERMINATED)
    return (
        not runs,
        not is_live(pod),
        not has_crashed,
        (role == WORKER_ROLE) != has_crashed,
        role == FETCH_ROLE,
        is_ready(pod),
    )


def _status(pod: Object, container: str) -> Object:
    status = pod.get("status", {})
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return next((each for each in statuses if each["name"] == container), {})
