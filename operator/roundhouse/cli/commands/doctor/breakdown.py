"""Where the time of one request went."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from roundhouse.cli.commands.doctor.findings import counted

_HOLDS = "roundhouse_gateway_hold_duration_seconds"
_ENGINE_QUEUES = ("vllm:request_queue_time_seconds", "tgi_request_queue_duration")
_PROMPT_SECONDS, _PROMPT_TOKENS = "llamacpp:prompt_seconds_total", "llamacpp:prompt_tokens_total"


class Part(StrEnum):
    NETWORK = "network"
    WAKING = "waking"
    QUEUEING = "queueing"
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True)
class Trace:
    """All that was measured. Times are in seconds."""

    round_trip: float
    first_token: float
    total: float
    prompt_tokens: int | None = None
    """Less those from a cache."""
    completion_tokens: int | None = None
    was_asleep: bool = False
    """No replica was ready."""
    others: int = 0
    """The most other requests seen at the engines."""
    seen_waiting: float = 0
    """When the gateway's listing last showed a held request, before the first token."""
    gateway: Mapping[str, float] | None = None
    """How far the gateways' counters for the model rose meanwhile."""
    engine: Mapping[str, float] = field(default_factory=dict)
    """The same for the engines."""


@dataclass(frozen=True)
class Breakdown:
    seconds: dict[Part, float]
    """They add up to the request's time."""
    in_gateway: float
    """The share of queueing that was not in the engine."""
    is_blurred: bool
    """Prefill may hide a wait in the engine's queue."""
    notes: list[str]

    @property
    def largest(self) -> Part:
        return max(self.seconds, key=self.seconds.__getitem__)


def break_down(trace: Trace) -> Breakdown:
    """Each part is taken from what is left of the time to the first token, the best measured first."""
    notes: list[str] = []
    network = min(trace.round_trip, trace.first_token)
    held = min(_held(trace, notes), trace.first_token - network)
    in_engine = trace.first_token - network - held
    queue = _engine_queue(trace, in_engine, notes)
    is_blurred = queue is None and trace.others > 0
    if is_blurred:
        others = counted(trace.others, "other request")
        notes.append(f"prefill includes any wait in the engine behind {others}")
    queued = min(queue or 0, in_engine)
    in_gateway = 0 if trace.was_asleep else held
    seconds = {
        Part.NETWORK: network,
        Part.WAKING: held - in_gateway,
        Part.QUEUEING: in_gateway + queued,
        Part.PREFILL: in_engine - queued,
        Part.DECODE: trace.total - trace.first_token,
    }
    return Breakdown(seconds, in_gateway, is_blurred, notes)


def _held(trace: Trace, notes: list[str]) -> float:
    if trace.gateway is None:
        if trace.seen_waiting:
            notes.append("the wait in the gateway is an estimate from its listing")
        return trace.seen_waiting
    return _mean(trace.gateway, _HOLDS, "the gateway", notes) or 0


def _engine_queue(trace: Trace, in_engine: float, notes: list[str]) -> float | None:
    for name in _ENGINE_QUEUES:
        if (mean := _mean(trace.engine, name, "the engine", notes)) is not None:
            return mean
    # llama.cpp times its prefills, and not its queue.
    if trace.others and trace.prompt_tokens and (tokens := trace.engine.get(_PROMPT_TOKENS)):
        return max(in_engine - trace.engine.get(_PROMPT_SECONDS, 0) * trace.prompt_tokens / tokens, 0)
    return None


def _mean(grown: Mapping[str, float], histogram: str, place: str, notes: list[str]) -> float | None:
    if not (count := grown.get(f"{histogram}_count")):
        return None
    if count > 1:
        notes.append(f"the wait in {place} is the mean of {count:.0f} requests")
    return grown.get(f"{histogram}_sum", 0) / count
