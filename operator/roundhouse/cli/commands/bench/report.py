"""Sums up a benchmark's measurements as the report that `-o json` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from statistics import fmean, median, quantiles

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import FullName, Object
from roundhouse.api.redaction import HIDDEN, redact, shorten
from roundhouse.api.timestamps import format_timestamp
from roundhouse.cli.client.completion import TimedCompletion
from roundhouse.cli.commands.bench.server import BenchServer
from roundhouse.cli.commands.bench.workload import Workload

REPORTED_PERCENTILES = (50, 90, 99)
_BURST_GAP_SECONDS = 0.0001  # events that are closer together came in the same read from the socket
_PORT_FORWARD_NOTE = "the times include a port-forward through the API server; --url measures without it"


@dataclass(frozen=True)
class Measurement:
    """The results of one model's requests."""

    model: str
    warm_up_seconds: float | None
    """The first request's time to first token, including any wake from sleep. None if the request failed."""
    seconds: float = 0.0
    """How long all requests after the warm-up took."""
    completions: list[TimedCompletion] = field(default_factory=list)
    errors: list[RoundhouseError] = field(default_factory=list)

    @property
    def first_token_times(self) -> list[float]:
        """For each successful request, the seconds from sending it until its first token arrived."""
        return [completion.first_token for completion in self.completions]

    @property
    def gaps(self) -> list[float]:
        """The times between tokens, over all requests."""
        return [gap for completion in self.completions for gap in completion.gaps]

    @property
    def prompt_tokens(self) -> int | None:
        """The total of all requests' prompt tokens. None if no request succeeded or a count is missing."""
        return _sum_if_all_known([completion.prompt_tokens for completion in self.completions])

    @property
    def completion_tokens(self) -> int | None:
        """The total of all replies' tokens. None if no request succeeded or a count is missing."""
        return _sum_if_all_known([completion.completion_tokens for completion in self.completions])


def build_report(
    server: BenchServer, workload: Workload, measurements: list[Measurement], started: datetime
) -> Object:
    """Build the whole report: the benchmark's settings, and an entry for each model."""
    return {
        "address": server.address,
        "time": format_timestamp(started),
        "runs": workload.runs,
        "concurrency": workload.concurrency,
        "promptWords": workload.prompt_words,
        "maxTokens": workload.max_tokens,
        "notes": [] if server.address else [_PORT_FORWARD_NOTE],
        "models": [summarize_model(measurement, server.target.key) for measurement in measurements],
    }


def summarize_model(measurement: Measurement, key: str | None) -> Object:
    """Build one model's entry in the report. The API key `key` is hidden if a server's error quotes it."""
    completions = measurement.completions
    tokens = measurement.completion_tokens
    rates = [completion.tokens_per_second for completion in completions if completion.tokens_per_second]
    errors = Counter(_redacted_message(error, key) for error in measurement.errors)
    return {
        "model": measurement.model,
        "succeeded": len(completions),
        "failed": len(measurement.errors),
        "warmUpSeconds": measurement.warm_up_seconds,
        "seconds": measurement.seconds,
        "firstTokenSeconds": _distribution(measurement.first_token_times),
        "betweenTokensSeconds": _distribution(measurement.gaps),
        "tokensPerSecond": _distribution(rates),
        "totalTokensPerSecond": None if tokens is None else tokens / measurement.seconds,
        "promptTokens": measurement.prompt_tokens,
        "completionTokens": tokens,
        "errors": [{"message": message, "count": count} for message, count in errors.most_common()],
        "notes": list(_caveats(measurement)),
        "requests": [_request_entry(completion) for completion in completions],
    }


def percentiles(values: Sequence[float]) -> list[float]:
    """Return the 0th to the 100th percentile, interpolated between the values and never beyond them."""
    low, high = min(values), max(values)
    between = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [low] * 99
    return [low, *(min(max(value, low), high) for value in between), high]


def _distribution(values: Sequence[float]) -> Object | None:
    """Return the minimum, percentiles, maximum, mean and count of the values. None if there are none."""
    if not values:
        return None
    by_rank = percentiles(values)
    return {
        "min": by_rank[0],
        **{f"p{rank}": by_rank[rank] for rank in REPORTED_PERCENTILES},
        "max": by_rank[100],
        "mean": fmean(values),
        "count": len(values),
    }


def _sum_if_all_known(counts: list[int | None]) -> int | None:
    """Add up token counts. Returns None if the list is empty, or if any count is None."""
    return None if not counts or None in counts else sum(filter(None, counts))


def _redacted_message(error: RoundhouseError, key: str | None) -> str:
    """Return the error's message, shortened, with the API key `key` and other secrets hidden."""
    message = str(error).replace(key, HIDDEN) if key else str(error)
    return shorten(redact(message), 2000)


def _request_entry(completion: TimedCompletion) -> Object:
    """Build one request's entry in the report's `requests` list."""
    return {
        "firstTokenSeconds": completion.first_token,
        "totalSeconds": completion.total,
        "promptTokens": completion.prompt_tokens,
        "completionTokens": completion.completion_tokens,
        "finishReason": completion.finish_reason,
    }


def _caveats(measurement: Measurement) -> Iterator[str]:
    """Yield a note for each reason why the model's figures may mislead."""
    completions = measurement.completions
    tokens = measurement.completion_tokens
    # A completion has one more event with text than it has gaps, and may end in a token without text.
    # So with one token in each event, `tokens` is at most `events`. The factor 1.25 allows a margin.
    events = sum(len(completion.gaps) + 2 for completion in completions)
    if completions and tokens is None:
        yield "the server did not report token counts, so tokens a second are left out"
    elif tokens and tokens > 1.25 * events:
        yield "the server sends several tokens an event, and times between tokens are between events"

    gaps = measurement.gaps
    if gaps and median(gaps) < _BURST_GAP_SECONDS:
        yield "most tokens arrived in bursts: something buffers the stream, or this client is too busy"

    prompt_tokens = measurement.prompt_tokens
    cached = sum(completion.cached_tokens or 0 for completion in completions)
    if prompt_tokens and cached > prompt_tokens / 2:
        yield f"{cached / prompt_tokens:.0%} of the prompts' tokens came from a cache; raise --prompt-words"

    endpoints = {completion.served_by for completion in completions if completion.served_by}
    requested_name = FullName.parse(measurement.model).name
    if any(FullName.parse(endpoint).name != requested_name for endpoint in endpoints):
        yield f"answered by {', '.join(sorted(endpoints))}"
