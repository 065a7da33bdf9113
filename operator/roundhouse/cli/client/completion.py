"""A finished chat completion with its timings, which `chat`, `bench` and `doctor` report on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TimedCompletion:
    """A finished chat reply and its timings, in seconds since just before the request was sent."""

    first_token: float
    """When the first text or reasoning arrived. For a completion without either, when it ended."""
    gaps: list[float]
    """The times between events that carried text. Most engines send one token in each event."""
    total: float
    prompt_tokens: int | None
    completion_tokens: int | None
    """The token counts come from the server's usage report, and are None without a report."""
    text: str
    """The model's reply, without its reasoning."""
    finish_reason: str | None = None
    cached_tokens: int | None = None
    """How many of the prompt's tokens came from a cache, if the server says."""
    served_by: str | None = None
    """The NAME@NAMESPACE of the endpoint that responded, if the server is a Roundhouse gateway."""

    @property
    def tokens_per_second(self) -> float | None:
        """The decode rate, which leaves out the first token and the wait for it. None if it is not known."""
        if not self.gaps or not self.completion_tokens or self.completion_tokens < 2:
            return None
        return (self.completion_tokens - 1) / (self.total - self.first_token)
