"""Reads the tokens in the events of a streamed completion, in vLLM's format or llama.cpp's."""

from dataclasses import dataclass

from msgspec import Struct, field

UNKNOWN_TOKEN_ID = 0


@dataclass(slots=True)
class Token:
    """A token as TGI's responses show it."""

    id: int = UNKNOWN_TOKEN_ID
    text: str = ""
    logprob: float | None = None
    special: bool = False


@dataclass(slots=True)
class Step:
    """A generated token, and the likeliest tokens at its position."""

    token: Token
    top_tokens: list[Token]


class _TokenLogprob(Struct):
    id: int = UNKNOWN_TOKEN_ID
    token: str = ""
    logprob: float | None = None
    top_logprobs: list["_TokenLogprob"] | None = None

    def as_token(self) -> Token:
        return Token(self.id, self.token, self.logprob)


class _Logprobs(Struct):
    # llama.cpp gives one object for each token.
    content: list[_TokenLogprob] | None = None
    # vLLM gives parallel lists.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class CompletionChoice(Struct):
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
    """llama.cpp's token counts: cached prompt, processed prompt, and generated."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class CompletionChunk(Struct):
    """The data of one event of a streamed /v1/completions response."""

    choices: list[CompletionChoice] = field(default_factory=list)
    usage: _Usage | None = None
    timings: _Timings | None = None

    @property
    def token_counts(self) -> tuple[int | None, int | None]:
        """The number of prompt tokens and of tokens generated so far; None where the event does not say."""
        if self.usage:
            return self.usage.prompt_tokens, self.usage.completion_tokens
        if self.timings:
            return self.timings.cache_n + self.timings.prompt_n, self.timings.predicted_n
        return None, None


def read_tokens(choice: CompletionChoice, *, echoes_prompt: bool) -> tuple[list[Token], list[Step]]:
    """Return the prompt's tokens and the generated tokens (as steps) in one choice of a streamed event.

    `echoes_prompt` says that the engine was asked to repeat the prompt's tokens. Otherwise the first list is
    empty. The texts of the generated tokens add up to exactly the choice's text.
    """
    prompt_ids = (choice.prompt_token_ids or []) if echoes_prompt else []
    all_steps = _steps_from_logprobs(choice.logprobs, prompt_ids + (choice.token_ids or []))
    prompt_tokens = [step.token for step in all_steps[: len(prompt_ids)]]
    steps = all_steps[len(prompt_ids) :]
    if choice.text and not steps:  # the engine sent text without tokens
        steps = [Step(Token(), [])]
    if steps:
        _distribute_text(choice.text or "", steps)
    return prompt_tokens, steps


def _distribute_text(text: str, steps: list[Step]) -> None:
    """Change the texts of the steps' tokens so that they add up to `text`.

    A token's own spelling may be half a character, or a special token that the text leaves out. Such a token
    gets no text, and the last token gets whatever is left.
    """
    for step in steps[:-1]:
        if not text.startswith(step.token.text):
            step.token.text = ""
        text = text.removeprefix(step.token.text)
    steps[-1].token.text = text


def _steps_from_logprobs(logprobs: _Logprobs | None, token_ids: list[int]) -> list[Step]:
    """Return a step for each token that `logprobs` describes or, without logprobs, for each token id."""
    if logprobs is None:
        return [Step(Token(token_id), []) for token_id in token_ids]
    if logprobs.content:
        return [
            Step(entry.as_token(), [other.as_token() for other in entry.top_logprobs or ()])
            for entry in logprobs.content
        ]
    return _steps_from_parallel_lists(logprobs, token_ids)


def _steps_from_parallel_lists(logprobs: _Logprobs, token_ids: list[int]) -> list[Step]:
    """Return a step for each token in vLLM's logprobs, which has separate lists with one entry per token.

    `logprobs.tokens` decides the number of steps. The other lists, and `token_ids`, may be shorter or absent.
    """
    token_logprobs = logprobs.token_logprobs or []
    top_logprobs = logprobs.top_logprobs or []
    steps = []
    for position, text in enumerate(logprobs.tokens or []):
        token = Token(token_ids[position] if position < len(token_ids) else UNKNOWN_TOKEN_ID, text)
        token.logprob = token_logprobs[position] if position < len(token_logprobs) else None
        candidates = (top_logprobs[position] if position < len(top_logprobs) else None) or {}
        # The candidates come without ids, so only the id of the chosen token is known.
        top_tokens = [
            Token(token.id if candidate == text else UNKNOWN_TOKEN_ID, candidate, logprob)
            for candidate, logprob in sorted(candidates.items(), key=lambda item: -item[1])
        ]
        steps.append(Step(token, top_tokens))
    return steps
