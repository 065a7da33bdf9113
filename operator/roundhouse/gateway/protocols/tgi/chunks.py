"""Read tokens from a streamed completion, in vLLM's form or llama.cpp's."""

from dataclasses import dataclass

from msgspec import Struct, field

UNKNOWN_ID = 0


@dataclass(slots=True)
class Token:
    id: int = UNKNOWN_ID
    text: str = ""
    logprob: float | None = None
    special: bool = False


Step = tuple[Token, list[Token]]
"""A generated token, and the likeliest ones in its place."""


class _Scored(Struct):
    id: int = UNKNOWN_ID
    token: str = ""
    logprob: float | None = None
    top_logprobs: list["_Scored"] | None = None

    def as_token(self) -> Token:
        return Token(self.id, self.token, self.logprob)


class _Logprobs(Struct):
    content: list[_Scored] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class Choice(Struct):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Timings(Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class Chunk(Struct):
    choices: list[Choice] = field(default_factory=list)
    usage: _Usage | None = None
    timings: _Timings | None = None

    @property
    def counts(self) -> tuple[int | None, int | None]:
        """The prompt's tokens, and those generated so far."""
        if self.usage:
            return self.usage.prompt_tokens, self.usage.completion_tokens
        if self.timings:
            return self.timings.cache_n + self.timings.prompt_n, self.timings.predicted_n
        return None, None


def steps_of(choice: Choice, *, echoed: bool) -> tuple[list[Token], list[Step]]:
    """The prompt's tokens, if they were `echoed`, and the new ones, whose texts add up to the choice's."""
    prompt_ids = (choice.prompt_token_ids or []) if echoed else []
    scored = _scored_steps(choice.logprobs, prompt_ids + (choice.token_ids or []))
    steps, rest = scored[len(prompt_ids) :], choice.text or ""
    if rest and not steps:
        steps = [(Token(), [])]
    # A token's own spelling may be half a character, or a special token that the text leaves out.
    for token, _ in steps[:-1]:
        token.text = token.text if rest.startswith(token.text) else ""
        rest = rest.removeprefix(token.text)
    if steps:
        steps[-1][0].text = rest
    return [token for token, _ in scored[: len(prompt_ids)]], steps


def _scored_steps(logprobs: _Logprobs | None, ids: list[int]) -> list[Step]:
    if logprobs is None:
        return [(Token(each), []) for each in ids]
    if logprobs.content:
        return [
            (each.as_token(), [other.as_token() for other in each.top_logprobs or ()])
            for each in logprobs.content
        ]
    texts, scores, tops = logprobs.tokens or [], logprobs.token_logprobs or [], logprobs.top_logprobs or []
    steps = []
    for place, text in enumerate(texts):
        token = Token(ids[place] if place < len(ids) else UNKNOWN_ID, text)
        token.logprob = scores[place] if place < len(scores) else None
        others = (tops[place] if place < len(tops) else None) or {}
        ranked = sorted(others.items(), key=lambda item: -item[1])
        top = [Token(token.id if each == text else UNKNOWN_ID, each, score) for each, score in ranked]
        steps.append((token, top))
    return steps
