"""One generated text as it grows: its tokens, and why it ended."""

from dataclasses import dataclass, field

from roundhouse.gateway.protocols.tgi.chunks import Choice, Step, Token, steps_of
from roundhouse.gateway.protocols.tgi.requests import Wanted

STOP_SEQUENCE = "stop_sequence"


@dataclass(slots=True)
class Sequence:
    wanted: Wanted
    seed: int | None
    prefill: list[Token] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    finish_reason: str | None = None
    # The engine's own count, as a step may stand for several tokens.
    counted: int = 0
    # The end of the text, in which a stop sequence may have begun.
    _tail: str = ""

    @property
    def generated_tokens(self) -> int:
        return self.counted or len(self.steps)

    @property
    def text(self) -> str:
        return self.wanted.prefix + "".join(token.text for token, _ in self.steps)

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob or 0 for token, _ in self.steps) / max(1, len(self.steps))

    def extend(self, choice: Choice, counted: int | None) -> None:
        if self.finish_reason:
            return
        prefill, steps = steps_of(choice, echoed=self.wanted.prefill)
        self.prefill = self.prefill or prefill
        unused = len(steps)
        for token, top in steps:
            self.steps.append((token, top[: self.wanted.top_n]))
            unused -= 1
            if self._cut_at_stop(token):
                self.finish_reason = STOP_SEQUENCE
                break
        self.counted = max(0, (counted or 0) - unused)
        if choice.finish_reason and not self.finish_reason:
            self.finish_reason = "length" if choice.finish_reason == "length" else "eos_token"
            if self.finish_reason == "eos_token" and self.steps and not self.steps[-1][0].text:
                self.steps[-1][0].special = True

    def _cut_at_stop(self, token: Token) -> bool:
        stops, text = self.wanted.stops, self._tail + token.text
        if ends := [start + len(stop) for stop in stops if (start := text.find(stop)) >= 0]:
            token.text = text[len(self._tail) : min(ends)]
        elif stops:
            self._tail = text[-max(map(len, stops)) :]
        return bool(ends)
