"""Prometheus metrics. Labels come from the table, the keys and the allow-list, never from a client's text."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from roundhouse.gateway.body.buffer import BodyBudget
from roundhouse.gateway.context import CLIENT_LEFT, Exchange
from roundhouse.gateway.discovery.source import Directory
from roundhouse.gateway.protocols.dialects import OPENAI_RESPONSES
from roundhouse.gateway.telemetry.access_log import AccessLog

_PREFIX = "roundhouse_gateway"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 10)


class _Timers(NamedTuple):
    """One model's histograms, looked up once."""

    first_byte: Histogram
    duration: Histogram
    first_token: Histogram
    between_tokens: Histogram


class Metrics:
    def __init__(self, directory: Directory, budget: BodyBudget, log: AccessLog | None) -> None:
        self._directory = directory
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._tallies = _Tallies(directory, budget, log)
        registry.register(self._tallies)
        self._timers: dict[str, _Timers] = {}

        self._duration = Histogram(
            f"{_PREFIX}_request_duration_seconds",
            "From a forwarded request's headers to the end of its answer.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._first_byte = Histogram(
            f"{_PREFIX}_time_to_first_byte_seconds",
            "From a forwarded request's headers to the first byte of the engine's answer.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._first_token = Histogram(
            f"{_PREFIX}_time_to_first_token_seconds",
            "From a streamed request's headers to the engine's first event, with any wait for a replica.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._between_tokens = Histogram(
            f"{_PREFIX}_time_between_tokens_seconds",
            "The mean time from one token to the next, for each streamed answer.",
            ["model"],
            buckets=_TOKEN_SECONDS,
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
            "Attempts that a replica failed: unreachable, no_answer, broken_answer or busy.",
            ["model", "reason"],
            registry=registry,
        )
        self.held = Gauge(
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
            buckets=_SECONDS,
            registry=registry,
        )
        self.ejections = Counter(
            f"{_PREFIX}_ejections",
            "Times that a failing replica was passed over.",
            ["model"],
            registry=registry,
        )
        self._fallbacks = Counter(
            f"{_PREFIX}_fallbacks",
            "Requests that a model left to its fallback.",
            ["model"],
            registry=registry,
        )

    def forwarding(self, model: str) -> None:
        self._tallies.in_flight[model] += 1
        if model not in self._timers:
            timers = self._first_byte, self._duration, self._first_token, self._between_tokens
            self._timers[model] = _Timers(*(each.labels(model) for each in timers))
            # From zero, as rate() misses whatever a series is born with.
            for metric in (self._errors, self.held, self.hold_duration):
                metric.labels(model)

    def fell_back(self, model: str) -> None:
        self._tallies.in_flight[model] -= 1
        self._fallbacks.labels(model).inc()

    def answering(self, model: str, seconds: float) -> None:
        self._timers[model].first_byte.observe(seconds)

    def finished(
        self, exchange: Exchange, seconds: float, prompt_tokens: int, completion_tokens: int
    ) -> None:
        """The exchange has no model unless `forwarding` was called with it."""
        model, key, tallies = exchange.model, exchange.key, self._tallies
        tallies.requests[model, exchange.route.path if exchange.route else "", exchange.status] += 1
        tallies.key_requests[model, key, exchange.status] += 1
        if model:
            tallies.in_flight[model] -= 1
            tallies.tokens[model, key, "prompt"] += prompt_tokens
            tallies.tokens[model, key, "completion"] += completion_tokens
            timers = self._timers[model]
            timers.duration.observe(seconds)
            if exchange.status >= 500:
                self._errors.labels(model).inc()
            elif (first := _first_token(exchange)) is not None:
                timers.first_token.observe(first)
                if completion_tokens > 1:
                    timers.between_tokens.observe((seconds - first) / (completion_tokens - 1))

    def render(self) -> bytes:
        text = generate_latest(self._registry)
        self._forget_deleted()
        return text

    def _forget_deleted(self) -> None:
        """After a scrape, so that their last counts are seen."""
        known, tallies = self._directory.table.models, self._tallies
        gone = {model for model, active in tallies.in_flight.items() if not active and model not in known}
        for model in gone:
            del tallies.in_flight[model], self._timers[model]
            for metric in (
                self._duration,
                self._first_byte,
                self._first_token,
                self._between_tokens,
                self._errors,
                self.backend_failures,
                self.held,
                self.holds,
                self.hold_duration,
                self.ejections,
                self._fallbacks,
            ):
                metric.remove_by_labels({"model": model})
        keys = {"", *(key.name for key in self._directory.keys.values())}
        for counts in (tallies.requests, tallies.key_requests, tallies.tokens):
            has_key = counts is not tallies.requests
            for labels in [each for each in counts if each[0] in gone or (has_key and each[1] not in keys)]:
                del counts[labels]


def _first_token(exchange: Exchange) -> float | None:
    """Only a stream shows it, and /v1/responses may announce an answer before the prompt is read."""
    route = exchange.route
    # Those whose clients gave up count too: they are the slowest.
    if not (exchange.meter.events and route and exchange.status in (200, CLIENT_LEFT)):
        return None
    return exchange.first_byte if route.task == "generate" and route.dialect is not OPENAI_RESPONSES else None


_Counts = defaultdict[tuple[str, str, int | str], int]


class _Tallies(Collector):
    """What is read when scraped. Every request adds to these, and plain numbers need no lock."""

    def __init__(self, directory: Directory, budget: BodyBudget, log: AccessLog | None) -> None:
        self._directory = directory
        self._budget = budget
        self._log = log
        self.in_flight: defaultdict[str, int] = defaultdict(int)
        self.requests: _Counts = defaultdict(int)
        self.key_requests: _Counts = defaultdict(int)
        self.tokens: _Counts = defaultdict(int)

    def collect(self) -> Iterator[Metric]:
        for name, words, labels, counts in (
            (
                "requests",
                "Finished requests. 499 means that the client left.",
                ("route", "code"),
                self.requests,
            ),
            (
                "key_requests",
                "Finished requests, by the name of their key.",
                ("key", "code"),
                self.key_requests,
            ),
            ("tokens", "Tokens of prompts and of completions.", ("key", "kind"), self.tokens),
        ):
            counter = CounterMetricFamily(f"{_PREFIX}_{name}", words, labels=["model", *labels])
            for values, count in counts.items():
                counter.add_metric(list(map(str, values)), count)
            yield counter
        backends = {name: len(model.backends) for name, model in self._directory.table.models.items()}
        for name, words, by_model in (
            ("requests_in_flight", "Requests being forwarded or held.", self.in_flight),
            ("backends", "Replicas routed to.", backends),
        ):
            gauge = GaugeMetricFamily(f"{_PREFIX}_{name}", words, labels=["model"])
            for model, count in by_model.items():
                gauge.add_metric([model], count)
            yield gauge
        yield GaugeMetricFamily(f"{_PREFIX}_body_bytes", "Request bytes held.", self._budget.used_bytes)
        yield GaugeMetricFamily(
            f"{_PREFIX}_body_budget_bytes", "Most request bytes held at once.", self._budget.total_bytes
        )
        dropped = self._log.dropped if self._log else 0
        yield CounterMetricFamily(f"{_PREFIX}_access_log_dropped", "Lines that nobody read in time.", dropped)
