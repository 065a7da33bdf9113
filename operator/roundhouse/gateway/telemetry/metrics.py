"""The gateway's Prometheus metrics.

The label `model` is an endpoint's full name. Every label value comes from the endpoint table, the API keys
or the list of routes, and never from a client's text.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from roundhouse.gateway.body.buffer import BodyBudget
from roundhouse.gateway.context import CLIENT_LEFT, RequestContext
from roundhouse.gateway.discovery.source import DiscoverySource
from roundhouse.gateway.in_flight import InFlight
from roundhouse.gateway.protocols.dialects import OPENAI_RESPONSES
from roundhouse.gateway.telemetry.access_log import AccessLog

_PREFIX = "roundhouse_gateway"
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_SECONDS_BUCKETS = (
    0.0025,
    0.005,
    0.01,
    0.015,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.5,
    1,
    2.5,
    10,
)


class _EndpointHistograms(NamedTuple):
    """One endpoint's histograms. They are kept, because a lookup by label is too slow for each request."""

    first_byte: Histogram
    duration: Histogram
    first_token: Histogram
    between_tokens: Histogram


class GatewayMetrics:
    """Holds all of the gateway's metrics. Every `endpoint_name` is a full name, `name@namespace`."""

    def __init__(
        self, source: DiscoverySource, in_flight: InFlight, budget: BodyBudget, access_log: AccessLog | None
    ) -> None:
        self._source = source
        self._in_flight = in_flight
        # By full name, for each endpoint that a request has been forwarded to.
        self._histograms: dict[str, _EndpointHistograms] = {}
        self._request_counts = _RequestCounts()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self._request_counts)
        registry.register(_CurrentState(source, in_flight, self._histograms.keys(), budget, access_log))

        self._duration = Histogram(
            f"{_PREFIX}_request_duration_seconds",
            "From a forwarded request's headers to the end of its answer.",
            ["model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self._first_byte = Histogram(
            f"{_PREFIX}_time_to_first_byte_seconds",
            "From a forwarded request's headers to the first byte of the engine's answer.",
            ["model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self._first_token = Histogram(
            f"{_PREFIX}_time_to_first_token_seconds",
            "From a streamed request's headers to the engine's first event, with any wait for a replica.",
            ["model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self._between_tokens = Histogram(
            f"{_PREFIX}_time_between_tokens_seconds",
            "The mean time from one token to the next, for each streamed answer.",
            ["model"],
            buckets=_TOKEN_SECONDS_BUCKETS,
            registry=registry,
        )
        self._errors = Counter(
            f"{_PREFIX}_errors",
            "Requests that failed with a status of 500 or above, or whose answer broke off.",
            ["model"],
            registry=registry,
        )
        self.backend_failures = Counter(
            f"{_PREFIX}_backend_failures",
            "Attempts that a replica failed: unreachable, no_answer, broken_answer, busy or token_refused.",
            ["model", "reason"],
            registry=registry,
        )
        self.requests_held = Gauge(
            f"{_PREFIX}_requests_held", "Requests waiting for a replica.", ["model"], registry=registry
        )
        self.holds = Counter(
            f"{_PREFIX}_holds",
            "Waits for a replica: released, client_left, timeout, failed, queue_full or gateway_stopped.",
            ["model", "outcome"],
            registry=registry,
        )
        self.hold_duration = Histogram(
            f"{_PREFIX}_hold_duration_seconds",
            "How long each wait for a replica lasted.",
            ["model"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self.ejections = Counter(
            f"{_PREFIX}_ejections",
            "Times that a failing replica was passed over.",
            ["model"],
            registry=registry,
        )
        self.refused_connections = Counter(
            f"{_PREFIX}_refused_connections", "Connections past the gateway's limit.", registry=registry
        )
        self.fallbacks = Counter(
            f"{_PREFIX}_fallbacks",
            "Requests that a model left to its fallback.",
            ["model"],
            registry=registry,
        )

    def register_endpoint(self, endpoint_name: str) -> None:
        """Create an endpoint's series if they do not exist. Call this before recording a request for it."""
        if endpoint_name in self._histograms:
            return
        self._histograms[endpoint_name] = _EndpointHistograms(
            first_byte=self._first_byte.labels(endpoint_name),
            duration=self._duration.labels(endpoint_name),
            first_token=self._first_token.labels(endpoint_name),
            between_tokens=self._between_tokens.labels(endpoint_name),
        )
        # These start at zero, because PromQL's rate() misses the value that a series first appears with.
        for metric in (self._errors, self.requests_held, self.hold_duration):
            metric.labels(endpoint_name)

    def record_first_byte(self, endpoint_name: str, seconds: float) -> None:
        """Record the time from a request's arrival to the first byte of the engine's response body."""
        self._histograms[endpoint_name].first_byte.observe(seconds)

    def record_request(
        self,
        context: RequestContext,
        status: int,
        seconds: float,
        *,
        prompt_tokens: int,
        completion_tokens: int,
    ) -> None:
        """Count a finished request. Tokens and times are recorded only if the request was forwarded."""
        endpoint_name, key_name = context.endpoint_name, context.key_name
        counts = self._request_counts
        counts.by_route[endpoint_name, context.route.path if context.route else "", status] += 1
        counts.by_key[endpoint_name, key_name, status] += 1
        if not endpoint_name:
            return
        counts.tokens[endpoint_name, key_name, "prompt"] += prompt_tokens
        counts.tokens[endpoint_name, key_name, "completion"] += completion_tokens
        histograms = self._histograms[endpoint_name]
        histograms.duration.observe(seconds)
        if status >= 500:
            self._errors.labels(endpoint_name).inc()
        elif (first_token_seconds := _time_to_first_token(context, status)) is not None:
            histograms.first_token.observe(first_token_seconds)
            if completion_tokens > 1:
                histograms.between_tokens.observe((seconds - first_token_seconds) / (completion_tokens - 1))

    def render(self) -> bytes:
        """Return all metrics in Prometheus's text format, then drop those of deleted endpoints and keys."""
        text = generate_latest(self._registry)
        self._forget_deleted()  # This comes after the scrape, so that the last counts are seen once.
        return text

    def _forget_deleted(self) -> None:
        """Remove the series of deleted API keys, and of deleted endpoints that have no request left."""
        in_use = self._source.table.endpoints.keys() | self._in_flight.open_requests_by_endpoint().keys()
        deleted_endpoints = self._histograms.keys() - in_use
        for endpoint_name in deleted_endpoints:
            del self._histograms[endpoint_name]
            for metric in (
                self._duration,
                self._first_byte,
                self._first_token,
                self._between_tokens,
                self._errors,
                self.backend_failures,
                self.requests_held,
                self.holds,
                self.hold_duration,
                self.ejections,
                self.fallbacks,
            ):
                metric.remove_by_labels({"model": endpoint_name})
        key_names = {"", *(key.name for key in self._source.keys.values())}
        self._request_counts.forget(deleted_endpoints, key_names)


def _time_to_first_token(context: RequestContext, status: int) -> float | None:
    """Return the seconds until a streamed generation's first token, or None for any other request.

    The first byte of the engine's response stands for the first token. The result is also None if the stream
    failed, or if its first event need not be a token.
    """
    route = context.route
    # A stream whose client gave up counts too, because those are the slowest.
    if not (context.meter.events and route and status in (200, CLIENT_LEFT.status)):
        return None
    # On /v1/responses, an engine may send a first event before it has read the prompt.
    if route.task != "generate" or route.dialect is OPENAI_RESPONSES:
        return None
    return context.first_byte_seconds


_CountsByLabels = defaultdict[tuple[str, str, int | str], int]


class _RequestCounts(Collector):
    """Counts finished requests and their tokens in plain dicts, as the library's counters take a lock."""

    def __init__(self) -> None:
        # By endpoint, route and status.
        self.by_route: _CountsByLabels = defaultdict(int)
        # By endpoint, key and status.
        self.by_key: _CountsByLabels = defaultdict(int)
        # By endpoint, key and kind of token.
        self.tokens: _CountsByLabels = defaultdict(int)

    def forget(self, deleted_endpoints: Collection[str], existing_keys: Collection[str]) -> None:
        """Remove the counts of the deleted endpoints, and of every API key but the existing ones."""
        for labels in list(self.by_route):
            if labels[0] in deleted_endpoints:
                del self.by_route[labels]
        for counts in (self.by_key, self.tokens):
            for labels in list(counts):
                endpoint_name, key_name, _ = labels
                if endpoint_name in deleted_endpoints or key_name not in existing_keys:
                    del counts[labels]

    def collect(self) -> Iterator[Metric]:
        """Yield the counters of requests and tokens. prometheus_client calls this at each scrape."""
        yield _counter(
            "requests", "Finished requests. 499 means that the client left.", ("route", "code"), self.by_route
        )
        yield _counter(
            "key_requests", "Finished requests, by the name of their key.", ("key", "code"), self.by_key
        )
        yield _counter("tokens", "Tokens of prompts and of completions.", ("key", "kind"), self.tokens)


@dataclass(eq=False)
class _CurrentState(Collector):
    """The metrics that are read from other parts of the gateway at each scrape."""

    source: DiscoverySource
    in_flight: InFlight
    # A live view of the full names of the endpoints that have series.
    registered_endpoints: Collection[str]
    budget: BodyBudget
    access_log: AccessLog | None

    def collect(self) -> Iterator[Metric]:
        """Yield the current requests, backends, buffered body bytes and dropped log lines, for one scrape."""
        open_requests = self.in_flight.open_requests_by_endpoint()
        in_flight = {name: open_requests[name] for name in self.registered_endpoints}
        yield _gauge_by_endpoint("requests_in_flight", "Requests being forwarded or held.", in_flight)
        backends = {name: len(endpoint.backends) for name, endpoint in self.source.table.endpoints.items()}
        yield _gauge_by_endpoint("backends", "Replicas routed to.", backends)
        yield GaugeMetricFamily(f"{_PREFIX}_body_bytes", "Request bytes held.", self.budget.used_bytes)
        yield GaugeMetricFamily(
            f"{_PREFIX}_body_budget_bytes", "Most request bytes held at once.", self.budget.total_bytes
        )
        dropped = self.access_log.dropped_lines if self.access_log else 0
        yield CounterMetricFamily(f"{_PREFIX}_access_log_dropped", "Lines that nobody read in time.", dropped)


def _counter(name: str, description: str, other_labels: tuple[str, str], counts: _CountsByLabels) -> Metric:
    """Return a counter with a series for each entry of `counts`.

    Each key of `counts` holds three label values: that of `model`, and then those of `other_labels`.
    """
    counter = CounterMetricFamily(f"{_PREFIX}_{name}", description, labels=["model", *other_labels])
    for label_values, count in counts.items():
        counter.add_metric(list(map(str, label_values)), count)
    return counter


def _gauge_by_endpoint(name: str, description: str, values: dict[str, int]) -> Metric:
    """Return a gauge with a series for each endpoint in `values`, whose full name is the label `model`."""
    gauge = GaugeMetricFamily(f"{_PREFIX}_{name}", description, labels=["model"])
    for endpoint_name, value in values.items():
        gauge.add_metric([endpoint_name], value)
    return gauge
