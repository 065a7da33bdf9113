"""What a model's answers add up to, as `-o json` prints it. Pure."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median, quantiles

from roundhouse.api.names import Object
from roundhouse.api.redaction import HIDDEN, redact, shortened
from roundhouse.cli.client.streaming import Timed
from roundhouse.cli.commands.bench.measure import Measured

PERCENTILES = (50, 90, 99)
_SAME_READ_SECONDS = 0.0001


def percentiles(values: Sequence[float]) -> list[float]:
    """From the 0th to the 100th, interpolated between the values and never beyond them."""
    low, high = min(values), max(values)
    between = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [low] * 99
    return [low, *(min(max(each, low), high) for each in between), high]


def spread_of(values: Sequence[float]) -> Object | None:
    if not values:
        return None
    marks = percentiles(values)
    named = {"min": marks[0], **{f"p{rank}": marks[rank] for rank in PERCENTILES}, "max": marks[100]}
    return named | {"mean": fmean(values), "count": len(values)}


def figures_of(measured: Measured, key: str | None) -> Object:
    """`key` is hidden where a server's error quotes it."""
    answers = measured.answers
    completion = _sum([each.completion_tokens for each in answers])
    messages = (str(error).replace(key, HIDDEN) if key else str(error) for error in measured.errors)
    errors = Counter(shortened(redact(message), 2000) for message in messages)
    return {
        "model": measured.model,
        "succeeded": len(answers),
        "failed": len(measured.errors),
        "warmUpSeconds": measured.warm_up,
        "seconds": measured.seconds,
        "firstTokenSeconds": spread_of([each.first_token for each in answers]),
        "betweenTokensSeconds": spread_of([gap for each in answers for gap in each.gaps]),
        "tokensPerSecond": spread_of([rate for each in answers if (rate := each.tokens_per_second)]),
        "totalTokensPerSecond": None if completion is None else completion / measured.seconds,
        "promptTokens": _sum([each.prompt_tokens for each in answers]),
        "completionTokens": completion,
        "errors": [{"message": message, "count": count} for message, count in errors.most_common()],
        "notes": _notes(measured.model, answers),
        "requests": [_request(each) for each in answers],
    }


def _sum(counts: list[int | None]) -> int | None:
    return None if not counts or None in counts else sum(filter(None, counts))


def _request(answer: Timed) -> Object:
    return {
        "firstTokenSeconds": answer.first_token,
        "totalSeconds": answer.total,
        "promptTokens": answer.prompt_tokens,
        "completionTokens": answer.completion_tokens,
        "finishReason": answer.finish_reason,
    }


def _notes(model: str, answers: list[Timed]) -> list[str]:
    """Whatever makes the figures mean less than they seem to."""
    notes = []
    tokens = _sum([each.completion_tokens for each in answers])
    # Each answer may end in a token that has no text.
    events = sum(len(each.gaps) + 2 for each in answers)
    if answers and tokens is None:
        notes.append("the server did not report token counts, so tokens a second are left out")
    elif tokens and tokens > 1.25 * events:
        notes.append("the server sends several tokens an event, and times between tokens are between events")
    if (gaps := [gap for each in answers for gap in each.gaps]) and median(gaps) < _SAME_READ_SECONDS:
        notes.append(
            "most tokens arrived in bursts: something buffers the stream, or this client is too busy"
        )
    cached = sum(each.cached_tokens or 0 for each in answers)
    if (prompt := _sum([each.prompt_tokens for each in answers])) and cached > prompt / 2:
        notes.append(f"{cached / prompt:.0%} of the prompts' tokens came from a cache; raise --prompt-words")
    endpoints = {name for each in answers if (name := each.headers.get("X-Roundhouse-Endpoint"))}
    if any(name.partition("@")[0] != model.partition("@")[0] for name in endpoints):
        notes.append(f"answered by {', '.join(sorted(endpoints))}")
    return notes
