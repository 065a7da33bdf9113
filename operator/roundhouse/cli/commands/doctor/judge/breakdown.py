"""Splits the time of one request into network, waking, queueing, prefill and decode."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from roundhouse.cli.commands.doctor.findings import pluralize
from roundhouse.engines.registry import ENGINES

_GATEWAY_HOLD_SECONDS = "roundhouse_gateway_hold_duration_seconds"
_ENGINE_METRICS = [engine.metrics for engine in ENGINES.values() if engine.metrics]


class Stage(StrEnum):
    NETWORK = "network"
    WAKING = "waking"
    QUEUEING = "queueing"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class RequestTrace:
    """Everything that was measured around one request. Times are in seconds."""

    round_trip: float
    """The time of a request that the gateway answers without an engine."""
    first_token: float
    total: float
    prompt_tokens: int | None = None
    """The prompt's tokens that did not come from a cache."""
    completion_tokens: int | None = None
    was_asleep: bool = False
    """Whether no replica was ready when the request was sent."""
    other_requests: int = 0
    """The highest number of other requests that were seen at the engines."""
    listed_wait: float = 0
    """How long the gateway's listing showed a held request, before the first token."""
    gateway_counters: Mapping[str, float] | None = None
    """How far the gateways' counters for the endpoint rose during the request. None if not readable."""
    engine_counters: Mapping[str, float] = field(default_factory=dict)
    """How far the engines' counters rose during the request."""


@dataclass(frozen=True)
class Breakdown:
    seconds: dict[Stage, float]
    """The time of each stage. They add up to the request's time."""
    gateway_queue_seconds: float
    """The part of the queueing that was in the gateway, and not in the engine."""
    prefill_may_hide_queue: bool
    """Whether the engine was busy but does not time its queue, so that any wait counts as prefill."""
    notes: list[str]
    """Remarks on the figures that are only estimates."""

    @property
    def longest_stage(self) -> Stage:
        return max(self.seconds, key=lambda stage: self.seconds[stage])


def break_down(trace: RequestTrace) -> Breakdown:
    """Split the request's time into stages.

    The stages before the first token are subtracted from its time one by one, the best measured first.
    Prefill is what remains, so no stage is negative, whatever the counters say.
    """
    notes: list[str] = []
    network = min(trace.round_trip, trace.first_token)
    held = min(_gateway_wait(trace, notes), trace.first_token - network)
    in_engine = trace.first_token - network - held
    engine_wait = _engine_wait(trace, in_engine, notes)
    prefill_may_hide_queue = engine_wait is None and trace.other_requests > 0
    if prefill_may_hide_queue:
        others = pluralize(trace.other_requests, "other request")
        notes.append(f"prefill includes any wait in the engine behind {others}")
    engine_queue = min(engine_wait or 0, in_engine)
    gateway_queue = 0 if trace.was_asleep else held
    seconds = {
        Stage.NETWORK: network,
        Stage.WAKING: held - gateway_queue,
        Stage.QUEUEING: gateway_queue + engine_queue,
        Stage.PREFILL: in_engine - engine_queue,
        Stage.DECODE: trace.total - trace.first_token,
    }
    return Breakdown(seconds, gateway_queue, prefill_may_hide_queue, notes)


def _gateway_wait(trace: RequestTrace, notes: list[str]) -> float:
    """Return how long the gateway held the request. If that is an estimate, append a remark to `notes`."""
    if trace.gateway_counters is not None:
        return _mean_wait(trace.gateway_counters, _GATEWAY_HOLD_SECONDS, "the gateway", notes) or 0
    if trace.listed_wait:
        notes.append("the wait in the gateway is an estimate from its listing")
    return trace.listed_wait


def _engine_wait(trace: RequestTrace, in_engine: float, notes: list[str]) -> float | None:
    """Return how much of the `in_engine` seconds the request queued there, or None if the counters lack it.

    The counters themselves show which engine this is, as each engine has its own names for them.
    """
    counters = trace.engine_counters
    for histogram in filter(None, (metrics.queue_seconds for metrics in _ENGINE_METRICS)):
        if (wait := _mean_wait(counters, histogram, "the engine", notes)) is not None:
            return wait
    if not (trace.other_requests and trace.prompt_tokens):
        return None
    # Some engines time their prefills, and not their queue. The wait is what this prompt's share leaves.
    for metrics in _ENGINE_METRICS:
        if metrics.prefill_seconds and metrics.prefill_tokens and counters.get(metrics.prefill_tokens):
            all_prefills = counters.get(metrics.prefill_seconds, 0)
            return max(in_engine - all_prefills * trace.prompt_tokens / counters[metrics.prefill_tokens], 0)
    return None


def _mean_wait(counters: Mapping[str, float], histogram: str, where: str, notes: list[str]) -> float | None:
    """Return the mean of a histogram's new observations, or None if it has none.

    If other requests are in the mean too, a remark about the wait in `where` is appended to `notes`.
    """
    count = counters.get(f"{histogram}_count")
    if not count:
        return None
    if count > 1:
        notes.append(f"the wait in {where} is the mean of {count:.0f} requests")
    return counters.get(f"{histogram}_sum", 0) / count
