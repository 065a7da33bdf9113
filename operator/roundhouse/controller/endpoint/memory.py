"""What the reconciler keeps in memory about each endpoint. A new leader starts without it."""

from dataclasses import dataclass, field

from roundhouse.controller.apply import ApplyMemory
from roundhouse.controller.endpoint.decide.failures import Failure, FailureTracker
from roundhouse.controller.endpoint.decide.history import History
from roundhouse.controller.endpoint.decide.plan import Plan
from roundhouse.controller.endpoint.wake_timer import WakeTimer


@dataclass(slots=True)
class EndpointMemory:
    """What one reconcile of an endpoint leaves for the next."""

    applied: ApplyMemory
    history: History
    rejected_revisions: dict[str, str] = field(default_factory=dict)
    """The id of the last revision whose pod template the API server found invalid, with the reason."""
    wake_timer: WakeTimer = field(default_factory=WakeTimer)
    failures: FailureTracker = field(default_factory=FailureTracker)
    event_failure: Failure | None = None
    """Why the endpoint's last Events were not posted. Unlike other writes, they are not made again."""
    unreported_plan: Plan | None = None
    """A plan that gave up a start or a revision, until the status has its record. The failed pod is gone by
    then, so the cause could not be found again."""
    is_namespace_terminating: bool = False
