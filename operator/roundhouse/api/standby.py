"""The states that a pod goes through on its way to standby and back."""

from enum import StrEnum


class EngineState(StrEnum):
    """The values of a pod's `ENGINE_STATE_LABEL`, in the order in which they follow each other.

    The operator writes each state before it acts on it. Gateways and the endpoint's Service send requests
    only to a pod that is awake. A pod without the label is always awake.
    """

    AWAKE = "awake"
    DRAINING = "draining"
    """The gateways stop routing to the pod, and its requests finish."""
    SUSPENDING = "suspending"
    """The engine is being told to free its device memory."""
    SUSPENDED = "suspended"
    """The engine holds only a small remainder of its device memory."""
    RESUMING = "resuming"
    """The engine is being told to take its share again, and is then checked with a request."""
