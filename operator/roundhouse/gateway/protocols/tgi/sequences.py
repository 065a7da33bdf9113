"""Accumulates one generated text token by token, and decides where and why it ends."""

from dataclasses import dataclass, field

from roundhouse.gateway.protocols.tgi.chunks import CompletionChoice, Step, Token, read_tokens
from roundhouse.gateway.protocols.tgi.requests import ResponseOptions

# TGI's finish reasons.
STOP_SEQUENCE = "stop_sequence"
_LENGTH = "length"
_EOS_TOKEN = "eos_token"


@dataclass(slots=True)
class GeneratedSequence:
    """One choice of a completion, in TGI's terms. A request has `best_of` of them."""

    options: ResponseOptions
    seed: int | None
    # The prompt's tokens, if the request asked for them.
    prefill: list[Token] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    finish_reason: str | None = None
    # The engine's own count of generated tokens, or 0 if unknown. One step may hold several tokens.
    reported_tokens: int = 0
    # The end of the text so far, in which a stop sequence may have begun.
    _tail: str = ""

    @property
    def generated_tokens(self) -> int:
        """The number of tokens generated so far: the engine's own count, or else the number of steps."""
        return self.reported_tokens or len(self.steps)

    @property
    def text(self) -> str:
        """TGI's `generated_text`, which begins with the prompt if the request asked for that."""
        return self.options.prefix + "".join(step.token.text for step in self.steps)

    @property
    def mean_logprob(self) -> float:
        """The mean log-probability of the generated tokens, by which the best of `best_of` is chosen."""
        return sum(step.token.logprob or 0 for step in self.steps) / max(1, len(self.steps))

    def extend(self, choice: CompletionChoice, reported_tokens: int | None) -> None:
        """Append the tokens of one event, up to the end of the first stop sequence.

        `reported_tokens` is the engine's count of all tokens generated so far, if the event has it.
        """
        if self.finish_reason:
            return
        prefill, steps = read_tokens(choice, echoes_prompt=self.options.prefill)
        self.prefill = self.prefill or prefill
        dropped_steps = len(steps)
        for step in steps:
            del step.top_tokens[self.options.top_n_tokens :]
            self.steps.append(step)
            dropped_steps -= 1
            if self._cut_after_stop(step.token):
                self.finish_reason = STOP_SEQUENCE
                break
        self.reported_tokens = max(0, (reported_tokens or 0) - dropped_steps)
        if choice.finish_reason and not self.finish_reason:
            self._finish(choice.finish_reason)

    def _finish(self, engine_reason: str) -> None:
        """Set `finish_reason` to TGI's word for the engine's reason.

        Unless the length limit ended the text, a last token without text is marked as special, because it is
        the end-of-sequence token.
        """
        if engine_reason == "length":
            self.finish_reason = _LENGTH
            return
        self.finish_reason = _EOS_TOKEN
        if self.steps and not self.steps[-1].token.text:
            self.steps[-1].token.special = True

    def _cut_after_stop(self, token: Token) -> bool:
        """Return whether `token` completes a stop sequence, and if so drop the token's text after that.

        Unlike OpenAI, TGI keeps the stop sequence in the text.
        """
        stops = self.options.stops
        if not stops:
            return False
        text = self._tail + token.text
        stop_ends = [start + len(stop) for stop in stops if (start := text.find(stop)) >= 0]
        if stop_ends:
            token.text = text[len(self._tail) : min(stop_ends)]
            return True
        self._tail = text[-max(map(len, stops)) :]
        return False
