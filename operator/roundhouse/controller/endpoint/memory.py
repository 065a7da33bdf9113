"""What the reconciler keeps in memory about each endpoint. A new leader starts without it."""

from dataclasses import dataclass, field

from roundhouse.controller.apply import ApplyMemory
from roundhouse.controller.endpoint.decide.history import History


@dataclass(slots=True)
class EndpointMemory:
    """What one reconcile of an endpoint leaves for the next."""

    applied: ApplyMemory
    history: History
    rejected_revisions: dict[str, str] = field(default_factory=dict)
    """The id of the last revision whose pod template the API server found invalid, with the reason."""
    wake_requested_at: float | None = None
    """When the request arrived that caused the wake under way, for the metric of wake durations."""
    had_standby_pod: bool = False
    """At the last reconcile, a pod was on standby, or on its way there or back."""
