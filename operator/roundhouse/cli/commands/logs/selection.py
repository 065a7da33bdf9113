"""Decides which pod, container and run of an endpoint has the log that is most worth reading."""

from dataclasses import dataclass

from roundhouse.api.errors import InputError
from roundhouse.api.names import ENGINE_CONTAINER, FETCH_CONTAINER, FETCH_ROLE, WORKER_ROLE
from roundhouse.api.objects import ContainerStatus, Pod, Termination, creation_order
from roundhouse.cli.client.endpoint import StoredEndpoint

_SIGTERM_EXIT_CODE = 143


@dataclass(frozen=True)
class LogFlags:
    """The flags that overrule the choice of a log."""

    workers: bool = False
    pod: str | None = None
    container: str | None = None
    previous: bool | None = None
    """True for --previous and False for --current. With None, the container's state decides."""


@dataclass(frozen=True, kw_only=True)
class ContainerRun:
    """One run of a container, from a start to an exit. Each run has a log of its own."""

    pod: str
    container: str
    container_id: str
    is_previous: bool
    termination: Termination | None
    """None while the run lasts."""

    def __str__(self) -> str:
        """Describe the run for the heading above its log, with the exit code if the run has ended."""
        text = f"pod {self.pod}, container {self.container}"
        if self.termination is None:
            return text
        reason = self.termination.reason
        detail = "" if reason in ("", "Error", "Completed") else f" ({reason})"
        which = "previous run" if self.is_previous else "run"
        return f"{text}: the {which} that exited with code {self.termination.exit_code}{detail}"


def select_pods(pods: list[Pod], flags: LogFlags) -> list[Pod]:
    """Return the pods whose logs to show. The list is empty if no pod fits.

    --workers selects every worker, and --pod selects the named pod. Otherwise the result is the one pod whose
    log is likeliest to explain a problem, with the newest pod winning a tie.
    """
    if flags.workers:
        return sorted((pod for pod in pods if pod.role == WORKER_ROLE), key=lambda pod: pod.name)
    if flags.pod:
        return [pod for pod in pods if pod.name == flags.pod]
    newest_first = sorted(pods, key=creation_order, reverse=True)
    return sorted(newest_first, key=lambda pod: _priority(pod, flags), reverse=True)[:1]


def select_runs(pod: Pod, flags: LogFlags) -> list[ContainerRun]:
    """Return the runs of the pod's selected container whose logs to show, oldest first.

    Usually this is only the current run. The previous run comes before it if the container has restarted and
    is not ready yet, unless --current is given. The previous run is returned alone with --previous, or if the
    container is waiting to restart. The list is empty if there is no such run.
    """
    status = _container_status(pod, select_container(pod, flags))
    if status is None:
        return []
    previous_runs = []
    if termination := status.previous_termination:
        previous_runs.append(
            ContainerRun(
                pod=pod.name,
                container=status.name,
                container_id=termination.container_id,
                is_previous=True,
                termination=termination,
            )
        )
    has_current_run = status.is_running or status.terminated is not None
    if flags.previous or not has_current_run:
        return previous_runs
    current_run = ContainerRun(
        pod=pod.name,
        container=status.name,
        container_id=status.container_id,
        is_previous=False,
        termination=status.terminated,
    )
    is_recovering = status.is_running and not status.is_ready and pod.is_live
    if is_recovering and flags.previous is None:
        return [*previous_runs, current_run]
    return [current_run]


def select_container(pod: Pod, flags: LogFlags) -> str:
    """Return the name of the container whose log to show.

    This is --container if given, else the first init container that has not succeeded (sidecars aside), else
    the pod's main container.
    """
    if flags.container:
        return flags.container
    for container in pod.spec.get("initContainers", ()):
        status = _container_status(pod, container["name"])
        has_succeeded = status and status.terminated and status.terminated.exit_code == 0
        is_sidecar = container.get("restartPolicy") == "Always"
        if not has_succeeded and not is_sidecar:
            return str(container["name"])
    return FETCH_CONTAINER if pod.role == FETCH_ROLE else ENGINE_CONTAINER


def check_flags(endpoint: StoredEndpoint, pods: list[Pod], flags: LogFlags) -> None:
    """Refuse a --pod, --workers or --container that names something which the endpoint does not have."""
    selected = select_pods(pods, flags)
    if flags.pod and not selected:
        pod_names = ", ".join(pod.name for pod in pods) or "none"
        raise InputError(f"--pod: {endpoint.name} has no pod {flags.pod}; it has {pod_names}")
    if flags.workers and not endpoint.spec.get("workers"):
        raise InputError(f"--workers: {endpoint.name} has none")
    for pod in selected:
        containers = (*pod.spec.get("initContainers", ()), *pod.spec["containers"])
        names = [container["name"] for container in containers]
        if flags.container and flags.container not in names:
            raise InputError(f"--container: the pod {pod.name} has only {', '.join(names)}")


def why_no_log(endpoint: StoredEndpoint, selected: list[Pod], flags: LogFlags) -> str:
    """Explain why the selected pods have no run to show, and add the endpoint's Ready condition."""
    cause = why_no_run(selected[0], flags) if selected else f"{endpoint.name} has no pod"
    ready = endpoint.conditions.get("Ready")
    if ready is None or flags.previous:
        return cause
    return f"{cause}. {ready.reason}: {ready.message}"


def why_no_run(pod: Pod, flags: LogFlags) -> str:
    """Explain why the pod's selected container has no run to show."""
    container = select_container(pod, flags)
    subject = f"{container} in the pod {pod.name}"
    if flags.previous:
        return f"{subject} has no previous run"
    status = _container_status(pod, container)
    waiting_reason = status.waiting.reason if status and status.waiting else ""
    return f"{subject} has not started ({waiting_reason or pod.phase})"


def _priority(pod: Pod, flags: LogFlags) -> tuple[bool, ...]:
    """Return a sort key that is highest for the pod whose log is likeliest to explain a problem."""
    runs = select_runs(pod, flags)
    is_worker = pod.role == WORKER_ROLE
    exit_code = runs[0].termination.exit_code if runs and runs[0].termination else 0
    was_told_to_stop = is_worker and exit_code == _SIGTERM_EXIT_CODE
    has_crashed = exit_code != 0 and not was_told_to_stop
    # The head pod, which takes the requests, fails when it loses a worker, so a worker's crash is the cause.
    # Without a crash, the head's log says more.
    has_preferred_role = is_worker if has_crashed else not is_worker
    return (
        bool(runs),
        pod.is_live,
        has_crashed,
        has_preferred_role,
        pod.role != FETCH_ROLE,
        not pod.is_ready,
    )


def _container_status(pod: Pod, container: str) -> ContainerStatus | None:
    return next((status for status in pod.all_container_statuses if status.name == container), None)
