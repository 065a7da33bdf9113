"""Turn a streamed completion into TGI's events, or into its whole answer."""

import re

import msgspec
import orjson

from roundhouse.engines.traits import COMPLETIONS, Traits
from roundhouse.gateway.errors import GatewayError, UnknownRouteError
from roundhouse.gateway.protocols.dialects import TGI
from roundhouse.gateway.protocols.normalize import EvenedStream, Evening
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.tgi.chunks import Chunk, Token
from roundhouse.gateway.protocols.tgi.parameters import invalid
from roundhouse.gateway.protocols.tgi.requests import Wanted
from roundhouse.gateway.protocols.tgi.sequences import STOP_SEQUENCE, Sequence
from roundhouse.gateway.protocols.usage import Meter
from roundhouse.gateway.routes import ROUTES

# An answer is kept until it ends, so an engine that never stops must not fill the memory.
MAX_ANSWER_BYTES = 256 * 2**20
_DATA = re.compile(rb"^data: ?(\{.*\})", re.MULTILINE)
_CHUNK = msgspec.json.Decoder(Chunk)


def as_tgi_error(error: GatewayError) -> GatewayError:
    """What TGI says where an engine says this."""
    if isinstance(error, UnknownRouteError) or error.code == "route_not_supported":
        return error
    if error.status in (400, 422):
        return invalid(error.message)
    if error.status == 500:
        return GatewayError(424, "generation", f"Request failed during generation: {error.message}")
    return error


class Generation(EventStream):
    """Is fed the engine's stream. It gives events if they are wanted; if not, `whole` has the answer."""

    def __init__(
        self, wanted: Wanted, traits: Traits, *, json_lines: bool, meter: Meter | None = None
    ) -> None:
        super().__init__(TGI)
        evening = Evening(None, {}, json_lines, adds_done=json_lines or not traits.sends_done)
        self._source = EvenedStream(ROUTES[COMPLETIONS], evening, json_lines=json_lines, meter=meter)
        self._wanted = wanted
        # vLLM gives each further sequence the next seed.
        self._sequences = [
            Sequence(wanted, None if wanted.seed is None else wanted.seed + index)
            for index in range(wanted.best_of)
        ]
        self._prompt_tokens: int | None = None
        self._sent = 0
        self._size = 0

    def feed(self, chunk: bytes) -> bytes:
        return b"" if self.complete else self._translated(self._source.feed(chunk))

    def finish(self, *, cut: bool) -> bytes:
        if self.complete:
            return b""
        events = b"" if self.failure else self._translated(self._source.finish(cut=cut))
        return events + (TGI.error_event(self.failure, b"") if self.failure else b"")

    def whole(self) -> tuple[bytes, dict[str, str]]:
        """The body and headers, once `complete`."""
        best, *others = sorted(self._sequences, key=lambda each: -each.mean_logprob)
        answer: dict[str, object] = {"generated_text": best.text}
        if self._wanted.details:
            rest = [{"generated_text": each.text, **self._details(each)} for each in others]
            answer["details"] = self._details(best) | ({"best_of_sequences": rest} if rest else {})
        headers = {"x-generated-tokens": str(best.generated_tokens)}
        if self._prompt_tokens is not None:
            headers["x-prompt-tokens"] = str(self._prompt_tokens)
        return orjson.dumps([answer] if self._wanted.in_list else answer), headers

    def _translated(self, events: bytes) -> bytes:
        self._size += len(events)
        try:
            for data in _DATA.findall(events):
                if not self.has_enough:
                    self._take(_CHUNK.decode(data))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._break(f"The engine sent an event that is not a completion: {error}.")
        else:
            self._conclude()
        return self._events() if self._wanted.stream else b""

    def _take(self, chunk: Chunk) -> None:
        prompt_tokens, generated = chunk.counts
        self._prompt_tokens = prompt_tokens or self._prompt_tokens
        for choice in chunk.choices:
            if 0 <= choice.index < len(self._sequences):
                self._sequences[choice.index].extend(choice, generated)
        if generated and not chunk.choices and len(self._sequences) == 1:
            self._sequences[0].counted = generated
        reasons = {each.finish_reason for each in self._sequences}
        self.has_enough = None not in reasons and STOP_SEQUENCE in reasons

    def _conclude(self) -> None:
        source = self._source
        if self.has_enough or (source.complete and all(each.finish_reason for each in self._sequences)):
            self.complete = True
        elif source.failure and source.failure.code != "stream_broken":
            self.failure = as_tgi_error(source.failure)
        elif source.failure or source.complete:
            self._break(source.failure.message if source.failure else "The engine gave no finish reason.")
        elif self._size > MAX_ANSWER_BYTES:
            self._break(f"The engine sent more than {MAX_ANSWER_BYTES} bytes.")

    def _break(self, message: str) -> None:
        status, code = (502, "stream_broken") if self._wanted.stream else (500, "incomplete_generation")
        self.failure = GatewayError(status, code, message)

    def _events(self) -> bytes:
        (sequence,) = self._sequences
        steps = sequence.steps
        if self.complete and self._sent == len(steps):
            # The end came without a token, and TGI's last event has one.
            sequence.counted = sequence.generated_tokens
            steps.append((Token(special=True), []))
        # The last token shares its event with the details, so one that may be the last has to wait.
        may_be_last = steps and (
            sequence.finish_reason
            or not steps[-1][0].text
            or sequence.generated_tokens >= self._wanted.max_tokens
        )
        ready = len(steps) - bool(may_be_last and not (self.complete or self.failure))
        events = [self._event(sequence, place) for place in range(self._sent, ready)]
        self._sent = max(self._sent, ready)
        return b"".join(events)

    def _event(self, sequence: Sequence, place: int) -> bytes:
        token, top = sequence.steps[place]
        event: dict[str, object] = {
            "index": place + 1,
            "token": token,
            "generated_text": None,
            "details": None,
        }
        if top:
            event["top_tokens"] = top
        if self.complete and place == len(sequence.steps) - 1:
            event["generated_text"] = sequence.text
            if self._wanted.details:
                event["details"] = _outcome(sequence) | {"input_length": self._prompt_tokens or 0}
        return b"data: " + orjson.dumps(event) + b"\n\n"

    def _details(self, sequence: Sequence) -> dict[str, object]:
        details = _outcome(sequence) | {
            "prefill": [
                {"id": each.id, "text": each.text, "logprob": each.logprob} for each in sequence.prefill
            ],
            "tokens": [token for token, _ in sequence.steps],
        }
        if self._wanted.top_n:
            details["top_tokens"] = [top for _, top in sequence.steps]
        return details


def _outcome(sequence: Sequence) -> dict[str, object]:
    return {
        "finish_reason": sequence.finish_reason,
        "generated_tokens": sequence.generated_tokens,
        "seed": sequence.seed,
    }
