"""Times an endpoint's wakes, each from the request that caused it until a pod takes requests."""

from dataclasses import dataclass

from roundhouse.api.status import Wake
from roundhouse.api.timestamps import format_timestamp
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.scale import Scale
from roundhouse.controller.metrics import OperatorMetrics


@dataclass(slots=True)
class WakeTimer:
    """Follows one endpoint from reconcile to reconcile.

    It records cold starts in the metrics. The pool does that for resumes from standby.
    """

    last_wake: Wake | None = None
    _requested_at: float | None = None
    """When the request arrived that caused the wake under way. None if there is no such wake."""
    _had_standby_pod: bool = False
    """At the last update, a pod was on standby, or on its way there or back."""

    def update(self, observed: Observed, scale: Scale, metrics: OperatorMetrics, now: float) -> None:
        """Begin, end or abandon the timing of a wake, given the `scale` that is about to be applied.

        If a pod is lost on standby while requests wait, the start of its replacement is a cold start.
        """
        labels = (observed.endpoint.metadata.namespace, observed.endpoint.metadata.name, "cold")
        waiting_since = observed.demand.waiting_since
        had_standby_pod = self._had_standby_pod
        self._had_standby_pod = bool(observed.heads_out_of_service or observed.standby_head)

        if not scale.size.replicas or not scale.desired_replicas:
            self._requested_at = None
        elif self._had_standby_pod:
            self._requested_at = self._requested_at or waiting_since
        elif observed.applied_replicas and observed.has_ready_head:
            if self._requested_at:
                seconds = now - self._requested_at
                self.last_wake = Wake(
                    kind="Standby" if had_standby_pod else "Cold",
                    seconds=round(seconds, 3),
                    time=format_timestamp(now),
                )
                if not had_standby_pod:
                    metrics.wake_seconds.labels(*labels).observe(seconds)
            self._requested_at = None
        elif (had_standby_pod or not observed.applied_replicas) and waiting_since:
            metrics.wakes.labels(*labels).inc()
            self._requested_at = waiting_since
