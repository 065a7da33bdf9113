"""Splits the time of one request into network, waking, queueing, prefill and decode."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from roundhouse.cli.commands.doctor.judge.load import Load
from roundhouse.cli.commands.doctor.parse.prometheus import longest_observation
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
    load: Load = field(default_factory=Load)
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
    engine_queue = min(_engine_wait(trace, in_engine, notes), in_engine)
    gateway_queue = 0 if trace.was_asleep else held
    seconds = {
        Stage.NETWORK: network,
        Stage.WAKING: held - gateway_queue,
        Stage.QUEUEING: gateway_queue + engine_queue,
        Stage.PREFILL: in_engine - engine_queue,
        Stage.DECODE: trace.total - trace.first_token,
    }
    return Breakdown(seconds, gateway_queue, notes)


def _gateway_wait(trace: RequestTrace, notes: list[str]) -> float:
    """Return the seconds that the request waited in the gateway's queue.

    If the figure is an estimate, a remark is appended to `notes`.
    """
    if trace.gateway_counters is not None:
        return _longest_wait(trace.gateway_counters, _GATEWAY_HOLD_SECONDS, "the gateway", notes) or 0
    if trace.listed_wait:
        notes.append("the wait in the gateway is an estimate from its listing")
    return trace.listed_wait


def _engine_wait(trace: RequestTrace, in_engine: float, notes: list[str]) -> float:
    """Return the seconds that the request waited in the engine, in its queue or behind others' prefills.

    `in_engine` is the time from the request's arrival at the engine to its first token. If the result is an
    estimate, a remark is appended to `notes`. Every engine's metric names are tried, since only the running
    engine's names are among the counters.
    """
    for histogram in filter(None, (metrics.queue_seconds for metrics in _ENGINE_METRICS)):
        if (wait := _longest_wait(trace.engine_counters, histogram, "the engine", notes)) is not None:
            return wait
    if not trace.load.per_replica:
        return 0
    prefill = _prefill_by_counters(trace, in_engine)
    if prefill is None:
        notes.append("no counter timed the wait in the engine, so prefill is taken as an equal share of it")
        prefill = in_engine / (trace.load.per_replica + 1)
    return in_engine - prefill


def _prefill_by_counters(trace: RequestTrace, in_engine: float) -> float | None:
    """Return this prompt's share of the time spent on prompts, or None if the engine does not count that."""
    counters = trace.engine_counters
    for metrics in _ENGINE_METRICS:
        all_tokens = counters.get(metrics.prefill_tokens or "")
        if metrics.prefill_seconds and all_tokens and trace.prompt_tokens:
            # Prompts that are read together each count the whole time, so the sum can exceed the time itself.
            all_prefills = min(counters.get(metrics.prefill_seconds, 0), in_engine)
            return all_prefills * min(trace.prompt_tokens / all_tokens, 1)
    return None


def _longest_wait(
    counters: Mapping[str, float], histogram: str, where: str, notes: list[str]
) -> float | None:
    """Return the longest of the waits that a histogram recorded during the request, or None if it has none.

    The test request joined the back of the queue. A mean would hide its wait among those of the requests
    ahead of it, which may not have waited at all. If there were several waits, a remark is appended to
    `notes`, in which `where` names the place of the wait, such as "the gateway".
    """
    count = counters.get(f"{histogram}_count", 0)
    if count > 1:
        notes.append(f"the wait in {where} is an upper bound, from the waits of {count:.0f} requests")
    return longest_observation(counters, histogram)
