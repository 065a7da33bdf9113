"""Estimates token counts for the requests whose engine reports none, as when the client leaves early."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from statistics import median

BYTES_PER_TOKEN = 4
MAX_MEDIA_TOKENS = 32_768
"""The most that pictures and sound raise a prompt's estimate to. By size, one picture would be millions."""
DEFAULT_TOKENS_PER_SECOND = 20
"""The speed that is assumed for a model which has not finished an answer yet."""

# A long body is sampled, because searching all of it would hold up other requests.
_PROBES = 128
_PROBE_BYTES = 256
# Some JSON encoders escape the slash.
_BASE64 = re.compile(rb"[A-Za-z0-9+/\\]+")

_DATA_LINE = re.compile(rb"^data: ?\{.*", re.MULTILINE)
# The fields in which any API streams generated text. A quote within a string is escaped, so cannot match.
_TEXT_FIELD = re.compile(
    rb'"(?:content|text|reasoning|reasoning_content|arguments|delta|thinking|partial_json|text_output)"'
    rb'\s*:\s*"((?:[^"\\]++|\\.)*+)'
)

_SPEED_SAMPLES = 15
# The time of a shorter answer is mostly overhead.
_MIN_SAMPLE_TOKENS = 16


def estimate_prompt_tokens(body: bytes) -> int:
    """Estimate a prompt's tokens from the size of the request's body.

    Base64, which carries pictures and sound, does not raise the estimate above `MAX_MEDIA_TOKENS`.
    """
    tokens = len(body) // BYTES_PER_TOKEN
    if tokens <= MAX_MEDIA_TOKENS:
        return tokens
    step = len(body) // _PROBES
    starts = range(step // 2, step * _PROBES, step)
    text_probes = sum(not _BASE64.fullmatch(body, start, start + _PROBE_BYTES) for start in starts)
    return max(MAX_MEDIA_TOKENS, tokens * text_probes // _PROBES)


def estimate_streamed_tokens(events: int, latest_chunks: Iterable[bytes]) -> int:
    """Estimate the tokens in a stream's last `events` events, from the text in its latest chunks.

    An event counts as one token, unless most events have the text of two or more.
    """
    lines = _DATA_LINE.findall(b"".join(latest_chunks))[-events:]
    text_lengths = [length for line in lines if (length := _text_length(line))]
    if not text_lengths:
        return events
    # The median, because an engine may send a whole tool call in one event.
    typical_tokens = median(text_lengths) / BYTES_PER_TOKEN
    extrapolated = round(events * typical_tokens) if typical_tokens >= 2 else events
    return max(extrapolated, sum(text_lengths) // BYTES_PER_TOKEN)


def _text_length(data_line: bytes) -> int:
    """Return the bytes of new text in an event. An engine may give the same text under two names."""
    if b'.done"' in data_line:  # These events of /v1/responses repeat the text so far.
        return 0
    return max(map(len, _TEXT_FIELD.findall(data_line)), default=0)


class GenerationSpeeds:
    """Measures how fast each endpoint generates an answer, from its latest finished requests."""

    def __init__(self) -> None:
        self._samples: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_SPEED_SAMPLES))

    def record(self, endpoint_name: str, completion_tokens: int, seconds: float) -> None:
        """Note that a request was at the engine for `seconds`, and got this many tokens."""
        if completion_tokens >= _MIN_SAMPLE_TOKENS and seconds > 0:
            self._samples[endpoint_name].append(completion_tokens / seconds)

    def tokens_per_second(self, endpoint_name: str) -> float:
        """Return the median speed, which a few requests for many answers at once do not distort."""
        return median(self._samples.get(endpoint_name) or [DEFAULT_TOKENS_PER_SECOND])

    def keep_only(self, endpoint_names: Collection[str]) -> None:
        """Forget the speeds of all other endpoints."""
        for name in [name for name in self._samples if name not in endpoint_names]:
            del self._samples[name]
