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
    """How long the gateway, when polled, reported a request in its queue, before the first token."""
    gateway_counters: Mapping[str, float] | None = None
    """How far the gateways' counters for the endpoint rose during the request. None if not readable."""
    engine_counters: Mapping[str, float] = field(default_factory=dict)
    """How far the engines' counters rose during the request."""


@dataclass(frozen=True)
class Breakdown:
    """One request's time, split into stages."""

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

    Decode is the time after the first token. From the time before that token, the network's share, the wait
    in the gateway and the wait in the engine are subtracted in turn, and prefill is what remains. Each share
    is capped at the time that is left, so no stage is negative, whatever the counters say.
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
    """Return the seconds that the request waited in the gateway's queue.

    If the figure is an estimate, a remark is appended to `notes`.
    """
    if trace.gateway_counters is not None:
        return _mean_wait(trace.gateway_counters, _GATEWAY_HOLD_SECONDS, "the gateway", notes) or 0
    if trace.listed_wait:
        notes.append("the wait in the gateway is an estimate from its listing")
    return trace.listed_wait


def _engine_wait(trace: RequestTrace, in_engine: float, notes: list[str]) -> float | None:
    """Return the seconds that the request waited in the engine's queue, or None if no counter tells.

    `in_engine` is the time from the request's arrival at the engine to its first token. If the result is a
    mean over several requests, a remark is appended to `notes`. Every engine's metric names are tried, since
    only the running engine's names are among the counters.
    """
    counters = trace.engine_counters
    for histogram in filter(None, (metrics.queue_seconds for metrics in _ENGINE_METRICS)):
        if (wait := _mean_wait(counters, histogram, "the engine", notes)) is not None:
            return wait
    if not (trace.other_requests and trace.prompt_tokens):
        return None
    # Some engines time their prefills, and not their queue. This prompt's prefill is estimated from its share
    # of all prefilled tokens, and the rest of `in_engine` is the wait.
    for metrics in _ENGINE_METRICS:
        if metrics.prefill_seconds and metrics.prefill_tokens and counters.get(metrics.prefill_tokens):
            all_prefills = counters.get(metrics.prefill_seconds, 0)
            return max(in_engine - all_prefills * trace.prompt_tokens / counters[metrics.prefill_tokens], 0)
    return None


def _mean_wait(counters: Mapping[str, float], histogram: str, where: str, notes: list[str]) -> float | None:
    """Return the mean of the waits that a histogram recorded during the request, or None if there were none.

    `counters` says how far each metric rose. If the mean covers several requests, a remark is appended to
    `notes`, in which `where` names the place of the wait, such as "the gateway".
    """
    count = counters.get(f"{histogram}_count")
    if not count:
        return None
    if count > 1:
        notes.append(f"the wait in {where} is the mean of {count:.0f} requests")
    return counters.get(f"{histogram}_sum", 0) / count
