"""Adapts the fix for a lack of device memory to a pod in a pool with sharing."""

import re
from dataclasses import replace

from roundhouse.api.quantities import format_quantity
from roundhouse.api.status import Reason
from roundhouse.diagnosis.findings import Finding
from roundhouse.engines.log_patterns import USE_LESS_MEMORY

# A context may be too long for the memory, or for the model itself. Only the first kind has these words.
_ABOUT_MEMORY = re.compile("memory|cache|allocate", re.IGNORECASE)
# Some engines' fixes end in this. In a pool with sharing, the pool decides the fraction.
_RAISE_FRACTION = ", or raise options.memoryFraction"


def explain_on_shared_device(problem: Finding, share: int | None) -> Finding:
    """Return the problem of a pod in a pool with sharing, with a fix that is possible there.

    `share` is the pod's `accelerator.memory` in bytes, or None if the pod has whole devices. A problem that
    is not about device memory is returned as it is.
    """
    if problem.reason == Reason.DEVICE_MEMORY_IN_USE:
        fix = (
            "Less memory was free than the pool had given the pod. "
            "Another model on the device exceeds its share, or a process outside the pool uses the device"
        )
        return replace(problem, message=f"{problem.evidence}. {fix}")
    raise_share = f"raise accelerator.memory above {format_quantity(share)}" if share else ""
    if problem.reason == Reason.DEVICE_OUT_OF_MEMORY and share:
        fix = f"The model needs more than its share: {raise_share}, or use quantized weights"
        return replace(problem, reason=Reason.SHARE_TOO_SMALL, message=f"{problem.evidence}. {fix}")
    if problem.reason == Reason.DEVICE_OUT_OF_MEMORY and "options.memoryFraction" in problem.message:
        return replace(problem, message=f"{problem.evidence}. {USE_LESS_MEMORY}")
    if problem.reason == Reason.CONTEXT_TOO_LONG and _lacks_device_memory(problem):
        message = problem.message.removesuffix(_RAISE_FRACTION)
        return replace(problem, message=f"{message}, or {raise_share}" if share else message)
    return problem


def mention_standby(problem: Finding) -> Finding:
    """Add `pool.standby: false` to the fix, if the problem is that the model ran out of memory as it loaded.

    This is for an engine that needs more memory to load when it is made ready for standby. A cold start of
    the same revision would fail in the same way each time.
    """
    if problem.is_transient or not _lacks_device_memory(problem):
        return problem
    fix = "Standby makes this engine need more memory to load, so pool.standby: false may be enough"
    return replace(problem, message=f"{problem.message}. {fix}")


def _lacks_device_memory(problem: Finding) -> bool:
    """Return whether the problem is that the engine ran out of device memory for weights or KV cache."""
    if problem.reason == Reason.CONTEXT_TOO_LONG:
        return bool(_ABOUT_MEMORY.search(problem.evidence))
    if problem.reason == Reason.SHARE_TOO_SMALL:
        # A start script that finds the share too small names this reason, and has loaded nothing.
        return Reason.SHARE_TOO_SMALL not in problem.evidence
    return problem.reason == Reason.DEVICE_OUT_OF_MEMORY
