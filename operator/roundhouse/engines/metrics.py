"""How an engine describes its Prometheus metrics.

`make generate` writes the chart's PodMonitor, dashboard and alert queries from these descriptions, and
`roundhouse doctor` reads the same metrics to split up a request's time.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class DashboardPanel:
    """A Grafana panel for something that only one engine reports."""

    title: str
    unit: str
    """Grafana's name for the unit, such as `s` or `percentunit`."""
    legend: str
    query: str
    """PromQL. The dashboard's variable `$model` holds the selected models."""


@dataclass(frozen=True)
class EngineMetrics:
    """Where an engine serves its metrics, and what it calls them. A metric that it lacks is None."""

    path: str = "/metrics"
    port: int | None = None
    """The metrics' own port, or None if the metrics share the port of the inference routes."""
    own_port_only_without_files: bool = False
    """If true, `port` applies only to pods without generated files. Other pods run a frontend, which serves
    the metrics on the inference port."""
    running_requests: str | None = None
    """A gauge of the requests that the engine is working on."""
    waiting_requests: str | None = None
    """A gauge of the requests in the engine's queue."""
    queue_seconds: str | None = None
    """A histogram of the time in the engine's queue, named without `_sum`, `_count` or `_bucket`."""
    prefill_seconds: str | None = None
    """A counter of the time spent on prompts. With `prefill_tokens`, it stands in for `queue_seconds`."""
    prefill_tokens: str | None = None
    """A counter of the prompt tokens that were processed in `prefill_seconds`."""
    panels: tuple[DashboardPanel, ...] = ()
