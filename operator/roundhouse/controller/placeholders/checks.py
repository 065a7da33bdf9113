"""Decides the result of each node's check, and when the node is checked again. Nothing here does I/O."""

from dataclasses import replace

from roundhouse.api.names import digest
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import MIB, quantity_value
from roundhouse.controller.placeholders.observed import ObservedNode
from roundhouse.controller.placeholders.problems import check_problem, placeholder_problem
from roundhouse.scheduler.inputs import NodeCheck
from roundhouse.scheduler.state import round_timestamp
from roundhouse.workloads.placeholders.pods import FINGERPRINT_ANNOTATION, PoolPodInputs

CHECK_RETRY_SECONDS = 300
PLACEHOLDER_RETRY_SECONDS = 60
_ROUNDING_BYTES = 4 * MIB  # two readings of one device's size may differ by this much


def fingerprint(inputs: PoolPodInputs, observed: ObservedNode) -> str:
    """Return a hash of what a check depends on. If the hash changes, a passed node is checked again."""
    hardware = inputs.hardware
    return digest(
        repr((observed.uid, hardware.resource, hardware.runtime_class_name, _configured_memory(inputs)))
    )


def _failure_fingerprint(inputs: PoolPodInputs, observed: ObservedNode) -> str:
    """Return `fingerprint`, followed by a hash of the other settings that could fix a failure."""
    config = inputs.config
    settings = (
        inputs.pool.metadata.generation,
        inputs.hardware.tolerations,
        inputs.placeholder_runtime_class,
        config.image.dump(),
        config.placeholders.dump(),
        [secret.name for secret in config.image_pull_secrets],
    )
    return f"{fingerprint(inputs, observed)}-{digest(repr(settings))}"


def is_due(inputs: PoolPodInputs, observed: ObservedNode, now: float) -> bool:
    """Return whether the node must be checked: it never was, the settings have changed, or a retry is due."""
    check = observed.node.check
    if check is None:
        return True
    if check.problem:
        return _is_retry_due(inputs, observed, check, now)
    return not check.fingerprint.startswith(fingerprint(inputs, observed))


def current_check_pod(inputs: PoolPodInputs, observed: ObservedNode) -> Pod | None:
    """Return the node's check pod, unless it checks earlier settings or a device that is no longer held."""
    held = {(placeholder.uuid,) for placeholder in observed.ready}
    for pod in observed.check_pods:
        is_current = pod.annotations.get(FINGERPRINT_ANNOTATION) == fingerprint(inputs, observed)
        if is_current and pod.device_ids in held and not pod.is_terminating:
            return pod
    return None


def next_check(inputs: PoolPodInputs, observed: ObservedNode, now: float) -> NodeCheck | None:
    """Return the check result to store for the node, or None if its first check has not finished.

    That is the stored result, updated with what the node's check pod and placeholders show now. The stored
    result holds while the node is checked again, so that a new check stops no member.
    """
    check = observed.node.check
    if is_due(inputs, observed, now):
        return _finished_check(inputs, observed, now) or check
    if check is None or check.problem:
        return check
    check = replace(check, device_memory=_smallest_device(observed, check.device_memory))
    if check.placeholder_problem:
        if _is_retry_due(inputs, observed, check, now):
            return replace(check, placeholder_problem=None, fingerprint=fingerprint(inputs, observed))
    elif problem := observed.refusal or placeholder_problem(inputs, observed, now):
        failed_with = _failure_fingerprint(inputs, observed)
        return replace(
            check, placeholder_problem=problem, checked_at=round_timestamp(now), fingerprint=failed_with
        )
    return check


def _finished_check(inputs: PoolPodInputs, observed: ObservedNode, now: float) -> NodeCheck | None:
    """Return the result of the check that is under way on the node, or None if it has none yet."""
    pod = current_check_pod(inputs, observed)
    if pod:
        problem = check_problem(inputs, pod, now)
    else:
        problem = observed.refusal or (None if observed.ready else placeholder_problem(inputs, observed, now))
    if not problem and pod and pod.phase == "Succeeded":
        if memory := min(each.device_memory or _configured_memory(inputs) for each in observed.ready):
            return NodeCheck(
                memory, checked_at=round_timestamp(now), fingerprint=fingerprint(inputs, observed)
            )
        problem = "its devices do not report their memory. Set the pool's sharing.deviceMemory"
    if not problem:
        return None
    failed_with = _failure_fingerprint(inputs, observed)
    return NodeCheck(problem=problem, checked_at=round_timestamp(now), fingerprint=failed_with)


def retry_time(failed: NodeCheck) -> float:
    """Return when a failed check, or a failed placeholder, is tried again if nothing changes."""
    return failed.checked_at + (CHECK_RETRY_SECONDS if failed.problem else PLACEHOLDER_RETRY_SECONDS)


def _is_retry_due(inputs: PoolPodInputs, observed: ObservedNode, failed: NodeCheck, now: float) -> bool:
    """Return whether to retry after a failure: the settings have changed, or the retry time has come."""
    has_changed = failed.fingerprint != _failure_fingerprint(inputs, observed)
    return has_changed or now >= retry_time(failed)


def _smallest_device(observed: ObservedNode, smallest_so_far: int) -> int:
    """Return the memory of the smallest device that was seen on the node, which may have several kinds."""
    sizes = [placeholder.device_memory for placeholder in observed.ready]
    return min([smallest_so_far, *(size for size in sizes if 0 < size < smallest_so_far - _ROUNDING_BYTES)])


def _configured_memory(inputs: PoolPodInputs) -> int:
    """Return the pool's `sharing.deviceMemory` in bytes, or 0 if it is not set."""
    sharing = inputs.pool.spec.sharing
    return quantity_value(sharing.device_memory) if sharing and sharing.device_memory else 0
