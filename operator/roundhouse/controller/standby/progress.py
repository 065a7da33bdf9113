"""How far a pod is on its way to standby and back, and how long each step may take. Nothing here does I/O."""

from dataclasses import dataclass

from roundhouse.api.names import GROUP
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import GIB
from roundhouse.api.standby import EngineState
from roundhouse.workloads.launch.grace_period import EXIT_SECONDS, GRACE_PERIOD_FIELD

SUSPENDED_RUN_ANNOTATION = f"{GROUP}/suspended-run"
"""On a pod that has been suspended: how often its engine had restarted when its last suspend began."""

_DRAINED_STATES = (EngineState.SUSPENDING, EngineState.SUSPENDED, EngineState.RESUMING)
_SHORT_GRACE_SECONDS = 1  # with 0, the pod's object would go before its process has left the device
_MIN_DRAIN_SECONDS = 10


@dataclass(frozen=True)
class Progress:
    """What the operator knows of a pod beyond its labels. A new operator starts without this knowledge."""

    state: EngineState | None = None
    """The state of the step that is under way, which the pod's label may not show yet."""
    is_drained: bool = False
    """Whether every gateway has acknowledged the pod's current drain."""
    failure: str | None = None
    """Why a step has failed, so that the pod must be deleted."""
    is_drain_overdue: bool = False
    """Whether the failure is that the pod's requests have outlasted its drain timeout."""


def has_been_suspended(pod: Pod) -> bool:
    """Return whether a suspend of the pod's engine has begun since the engine last started."""
    return pod.annotations.get(SUSPENDED_RUN_ANNOTATION) == str(pod.engine_restarts)


def crash_on_standby(pod: Pod) -> str | None:
    """Return a message if the pod's engine has ended while the pod was not awake, and otherwise None.

    Such an engine must not start again, because its devices may have gone to another member.
    """
    if pod.is_awake:
        return None
    engine = pod.engine_status
    has_restarted = pod.engine_state in _DRAINED_STATES and not has_been_suspended(pod)
    if engine and engine.is_running and not has_restarted:
        return None
    ended = pod.engine_termination
    how = f" with exit code {ended.exit_code}" if ended else ""
    if ended and ended.reason == "OOMKilled":
        how = " for lack of host memory"
    return f"its engine ended{how} while it was {pod.engine_state}"


def short_grace_seconds(pod: Pod, progress: Progress) -> int | None:
    """Return a short grace period if the pod has no request to wait for, or None to keep the pod's own."""
    return _SHORT_GRACE_SECONDS if pod.engine_state in _DRAINED_STATES or progress.is_drain_overdue else None


def drain_seconds(pod: Pod) -> int:
    """Return how long the pod's requests may take to finish: as long as if the pod were being deleted."""
    grace_seconds: int = pod.spec.get(GRACE_PERIOD_FIELD, 0)
    return max(grace_seconds - EXIT_SECONDS, _MIN_DRAIN_SECONDS)


def suspend_seconds(pod: Pod) -> int:
    """Return how long a suspend may take. It may have to copy the pod's whole share to the host."""
    return 15 + 2 * _share_in_gib(pod)


def resume_seconds(pod: Pod) -> int:
    """Return how long a resume may take. It may have to read the pod's whole share from a disk."""
    return 30 + 5 * _share_in_gib(pod)


def _share_in_gib(pod: Pod) -> int:
    """Return the memory that the pod was given on all of its devices together, in whole GiB."""
    return (pod.share or 0) * len(pod.device_ids) // GIB
