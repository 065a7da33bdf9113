"""Moves an endpoint away from a GPU that has a hardware fault.

A fault is recorded in the endpoint's status, and then the pods that fail on it are deleted. For an hour, new
pods avoid its device or node. A pool does that for its members. Elsewhere Kubernetes' scheduler does, because
of a small pod that a Job keeps on the node. No pod template changes, so no healthy replica restarts.

A pod that is placed there all the same had nowhere else to go, and is not replaced within that hour.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from roundhouse.api.names import Object, child_name, digest
from roundhouse.api.objects import KubeObject, Pod
from roundhouse.api.status import DeviceFault, Reason
from roundhouse.api.timestamps import format_timestamp, parse_timestamp
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.diagnosis.findings import Finding
from roundhouse.diagnosis.problems import pod_problem
from roundhouse.workloads.node_jobs import avoidance_job
from roundhouse.workloads.revisions import Revision

AVOID_SECONDS = 3600

# A pod that fails in this way on one GPU after another is not moved on for ever.
_MAX_FAULTS = 8
# How long a failing pod's deletion waits for the Job's pod, which a quota or a policy may refuse.
_JOB_WAIT_SECONDS = 10
# How later runs fail on a GPU that has already shown a hardware fault.
_CONSEQUENCES = (Reason.NO_DEVICE_VISIBLE, Reason.ENGINE_CRASHED)


@dataclass(frozen=True)
class FaultChanges:
    """The writes that take an endpoint's pods away from faulty devices."""

    jobs_to_create: list[Object] = field(default_factory=list)
    jobs_to_keep: list[KubeObject] = field(default_factory=list)
    pods_to_replace: list[Pod] = field(default_factory=list)
    requeue_at: float | None = None
    """When a fault expires, or a deletion stops waiting for a Job."""


def current_faults(observed: Observed, now: datetime) -> list[DeviceFault]:
    """Return the recorded faults that have not expired, and then any new ones that failing pods show."""
    faults = [
        each for each in observed.recorded.device_faults if now.timestamp() < parse_timestamp(each.until)
    ]
    for pod, problem in _failing_pods(observed, now):
        is_new = problem.reason == Reason.DEVICE_FAULT and _fault_at(pod, faults) is None
        if is_new and len(faults) < _MAX_FAULTS:
            faults.append(_new_fault(observed, pod, problem, now))
    return faults


def explain_if_on_faulty_device(problem: Finding, pod: Pod, faults: Sequence[DeviceFault]) -> Finding:
    """Return the pod's problem as a DeviceFault that says what happens next, if one of `faults` causes it.

    Otherwise the problem is returned as it is. The result is transient if the pod is to be replaced.
    """
    fault = _fault_behind(problem, pod, faults)
    if fault is None:
        return problem
    place = _describe_place(fault)
    if pod.uid in fault.pod_uids:
        outlook = f"The pod is replaced, and new pods avoid {place} if there is room elsewhere"
        return Finding(Reason.DEVICE_FAULT, f"{fault.message}. {outlook}", is_transient=True)
    outlook = f"The pod was placed on {place} again, as there was no room elsewhere"
    if problem.reason != Reason.DEVICE_FAULT:  # This failure may have a cause of its own.
        outlook += f". It now fails with: {problem.message}"
    return Finding(Reason.DEVICE_FAULT, f"{fault.message}. {outlook}", problem.is_transient)


def describe_avoidance(faults: Sequence[DeviceFault]) -> str:
    """Return a clause that says which devices or nodes new pods avoid, and until when."""
    places = (
        f"{_describe_place(fault)} until {datetime.fromisoformat(fault.until).astimezone(UTC):%H:%M:%S} UTC"
        for fault in faults
    )
    return f"after a hardware fault, new pods avoid {' and '.join(places)}"


def plan_fault_changes(
    observed: Observed,
    revision: Revision,
    faults: Sequence[DeviceFault],
    image: str,
    now: datetime,
    *,
    may_run_jobs: bool,
) -> FaultChanges:
    """Return the Jobs that keep new pods off the nodes of these `faults`, and the pods to delete.

    `image` is Roundhouse's own image, for the Jobs. Without `may_run_jobs`, existing Jobs are dropped too.
    """
    jobs_to_create = []
    jobs_to_keep = []
    due_times = [parse_timestamp(fault.until) for fault in faults]
    # A pod is deleted only once its replacement is sure to be steered away, even after an operator restart.
    avoided = [fault for fault in faults if fault in observed.recorded.device_faults]
    for fault in faults if may_run_jobs else ():
        suffix = f"avoid-{digest(fault.node + fault.time)}"
        job = observed.child_named("Job", child_name(observed.endpoint.metadata.name, suffix))
        if job:
            jobs_to_keep.append(job)
        elif _pool_chooses_nodes(observed):
            continue
        else:
            job_to_create = avoidance_job(
                observed.endpoint, revision, suffix, fault.node, image, AVOID_SECONDS
            )
            jobs_to_create.append(job_to_create)
        wait_ends_at = parse_timestamp(fault.time) + _JOB_WAIT_SECONDS
        if now.timestamp() < wait_ends_at and not (job and job.raw.get("status", {}).get("active")):
            due_times.append(wait_ends_at)
            avoided = [each for each in avoided if each != fault]

    pods_to_replace = [
        pod
        for pod, problem in _failing_pods(observed, now)
        if pod.is_live and (cause := _fault_behind(problem, pod, avoided)) and pod.uid in cause.pod_uids
    ]
    return FaultChanges(jobs_to_create, jobs_to_keep, pods_to_replace, min(due_times, default=None))


def _pool_chooses_nodes(observed: Observed) -> bool:
    """Return whether the endpoint's pool places its pods. An elastic pool, or one of DRA devices, does not.

    Until the pool has given a result, it is taken to place them.
    """
    result = observed.allocation_result
    return observed.pool is not None and (result is None or bool(result.nodes))


def _failing_pods(observed: Observed, now: datetime) -> list[tuple[Pod, Finding]]:
    """Return each head or worker that fails on its node, with its problem. Pods on standby do not count."""
    found = []
    for pod in observed.engine_pods:
        is_suspect = pod.node_name and pod.is_awake and not pod.is_ready and not pod.is_terminating
        log = observed.logs.get(pod.name, "")
        if is_suspect and (problem := pod_problem(pod, observed.polled_details(pod), now, log)):
            found.append((pod, problem))
    return found


def _new_fault(observed: Observed, pod: Pod, problem: Finding, now: datetime) -> DeviceFault:
    """Return the record of the hardware fault that the pod's `problem` has shown just now."""
    fault = DeviceFault(
        node=pod.node_name or "",
        devices=list(pod.device_ids),
        message=problem.message,
        time=format_timestamp(now),
        until=format_timestamp(now.timestamp() + AVOID_SECONDS),
    )
    pod_uids = sorted(each.uid for each in observed.engine_pods if _fault_at(each, [fault]))
    return fault.model_copy(update={"pod_uids": pod_uids})


def _fault_at(pod: Pod, faults: Sequence[DeviceFault]) -> DeviceFault | None:
    """Return the first of the `faults` that is on one of the pod's devices, or on its whole node."""
    for fault in faults:
        if fault.node == pod.node_name and (not fault.devices or set(fault.devices) & set(pod.device_ids)):
            return fault
    return None


def _fault_behind(problem: Finding, pod: Pod, faults: Sequence[DeviceFault]) -> DeviceFault | None:
    """Return the fault at the pod's place, if the pod's `problem` is of a kind that such a fault causes."""
    return _fault_at(pod, faults) if problem.reason in (Reason.DEVICE_FAULT, *_CONSEQUENCES) else None


def _describe_place(fault: DeviceFault) -> str:
    """Return the fault's node, with its devices if they are known, as in "GPU-1a2b on node gpu-1"."""
    node = f"node {fault.node}"
    return f"{', '.join(fault.devices)} on {node}" if fault.devices else node
