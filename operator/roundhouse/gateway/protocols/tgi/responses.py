"""Translates a streamed completion into TGI's events, or into TGI's whole response."""

import re

import msgspec

from roundhouse.engines.traits import COMPLETIONS, Traits
from roundhouse.gateway.errors import GatewayError, UnknownRouteError
from roundhouse.gateway.protocols.dialects import TGI
from roundhouse.gateway.protocols.lenient_json import DECODE_ERRORS
from roundhouse.gateway.protocols.normalize import NormalizedStream, Normalizer
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.tgi.chunks import CompletionChunk, Step, Token
from roundhouse.gateway.protocols.tgi.parameters import validation_error
from roundhouse.gateway.protocols.tgi.requests import ResponseOptions
from roundhouse.gateway.protocols.tgi.sequences import STOP_SEQUENCE, GeneratedSequence
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.routes import ROUTES

# All tokens are kept until the response ends, so an engine that never stops must not fill the memory.
MAX_RESPONSE_BYTES = 256 * 2**20
_DATA_LINE = re.compile(rb"^data: ?(\{.*\})", re.MULTILINE)
_CHUNK = msgspec.json.Decoder(CompletionChunk)


def as_tgi_error(error: GatewayError) -> GatewayError:
    """Return the error that TGI would give in place of an engine's error."""
    if isinstance(error, UnknownRouteError) or error.code == "route_not_supported":
        return error
    if error.status in (400, 422):
        return validation_error(error.message)
    if error.status == 500:
        return GatewayError(424, "generation", f"Request failed during generation: {error.message}")
    return error


class TgiResponseStream(EventStream):
    """Translates an engine's /v1/completions stream for a client of TGI's API.

    If the client asked for a stream, `feed` and `finish` return TGI's events. Otherwise the tokens are only
    collected, and are returned as a whole response at the end.
    """

    def __init__(
        self, options: ResponseOptions, traits: Traits, *, json_lines: bool, meter: TokenMeter | None = None
    ) -> None:
        """Prepare to translate one response from an engine whose HTTP API `traits` describes.

        `json_lines` says that the engine streams lines of JSON instead of server-sent events. `meter`
        collects the response's token counts.
        """
        super().__init__(TGI)
        normalizer = Normalizer(
            model_name=None,
            finish_reasons={},
            json_lines=json_lines,
            adds_done=json_lines or not traits.sends_done,
        )
        self._upstream = NormalizedStream(ROUTES[COMPLETIONS], normalizer, json_lines=json_lines, meter=meter)
        self._options = options
        # vLLM gives each further sequence the next seed.
        self._sequences = [
            GeneratedSequence(options, seed=None if options.seed is None else options.seed + index)
            for index in range(options.best_of)
        ]
        self._prompt_tokens: int | None = None
        self._sent_steps = 0
        self._received_bytes = 0

    def feed(self, chunk: bytes) -> bytes:
        """Take the engine's next bytes, and return the TGI events that can be sent on."""
        return b"" if self.complete else self._translate(self._upstream.feed(chunk))

    def finish(self, *, cut: bool) -> bytes:
        """Return the remaining TGI events, and an error event if the generation did not complete.

        `cut` says that the engine's HTTP body broke off.
        """
        if self.complete:
            return b""
        events = b"" if self.failure else self._translate(self._upstream.finish(cut=cut))
        return events + (TGI.error_event(self.failure, b"") if self.failure else b"")

    def whole_response(self) -> tuple[bytes, dict[str, str]]:
        """Return the body and headers of a response that is not streamed. `complete` must be set."""
        best, *others = sorted(self._sequences, key=lambda sequence: -sequence.mean_logprob)
        response: dict[str, object] = {"generated_text": best.text}
        if self._options.details:
            details = self._details(best)
            if others:
                details["best_of_sequences"] = [
                    {"generated_text": other.text, **self._details(other)} for other in others
                ]
            response["details"] = details
        headers = {"x-generated-tokens": str(best.generated_tokens)}
        if self._prompt_tokens is not None:
            headers["x-prompt-tokens"] = str(self._prompt_tokens)
        return msgspec.json.encode([response] if self._options.in_list else response), headers

    def _translate(self, events: bytes) -> bytes:
        """Collect the tokens in the engine's events, and return the TGI events that are ready, if any."""
        self._received_bytes += len(events)
        try:
            for data in _DATA_LINE.findall(events):
                if not self.stopped_early:
                    self._add_chunk(_CHUNK.decode(data))
        except DECODE_ERRORS as error:
            self._fail_as_incomplete(f"The engine sent an event that is not a completion: {error}.")
        else:
            self._check_for_end()
        return self._take_ready_events() if self._options.stream else b""

    def _add_chunk(self, chunk: CompletionChunk) -> None:
        """Add one event's tokens and counts to the generated sequences.

        This sets `stopped_early` once every sequence has finished and at least one did so at a stop sequence.
        """
        prompt_tokens, generated_tokens = chunk.token_counts
        self._prompt_tokens = prompt_tokens or self._prompt_tokens
        for choice in chunk.choices:
            if 0 <= choice.index < len(self._sequences):
                self._sequences[choice.index].extend(choice, generated_tokens)
        # An event without choices gives the total of all sequences, which helps only with a single sequence.
        if generated_tokens and not chunk.choices and len(self._sequences) == 1:
            self._sequences[0].reported_tokens = generated_tokens
        # The engine does not know the stop sequences, so it goes on with a sequence that has reached one.
        reasons = {sequence.finish_reason for sequence in self._sequences}
        self.stopped_early = None not in reasons and STOP_SEQUENCE in reasons

    def _check_for_end(self) -> None:
        """Set `complete` or `failure` if the generation has ended."""
        upstream = self._upstream
        if self.stopped_early or (upstream.complete and all(each.finish_reason for each in self._sequences)):
            self.complete = True
        elif upstream.failure and upstream.failure.code == "stream_broken":
            self._fail_as_incomplete(upstream.failure.message)
        elif upstream.failure:
            self.failure = as_tgi_error(upstream.failure)
        elif upstream.complete:
            self._fail_as_incomplete("The engine gave no finish reason.")
        elif self._received_bytes > MAX_RESPONSE_BYTES:
            self._fail_as_incomplete(f"The engine sent more than {MAX_RESPONSE_BYTES} bytes.")

    def _fail_as_incomplete(self, message: str) -> None:
        """Set `failure` to the error for a generation that broke off."""
        if self._options.stream:
            self.failure = GatewayError(502, "stream_broken", message)
        else:
            self.failure = GatewayError(500, "incomplete_generation", message)

    def _take_ready_events(self) -> bytes:
        """Return an event for each token that can be sent and has not been sent yet."""
        (sequence,) = self._sequences  # `best_of` above 1 cannot be streamed
        if self.complete and self._sent_steps == len(sequence.steps):
            # TGI's last event needs a token, and none is left. Add an empty token, without counting it.
            sequence.reported_tokens = sequence.generated_tokens
            sequence.steps.append(Step(Token(special=True), []))
        ready_steps = len(sequence.steps)
        # The last token shares its event with the details, so a token that may be the last is held back.
        if not (self.complete or self.failure) and self._may_have_last_token(sequence):
            ready_steps -= 1
        events = [self._event(sequence, position) for position in range(self._sent_steps, ready_steps)]
        self._sent_steps = max(self._sent_steps, ready_steps)
        return b"".join(events)

    def _may_have_last_token(self, sequence: GeneratedSequence) -> bool:
        """Return whether the sequence's newest token may turn out to be its last."""
        if not sequence.steps:
            return False
        return (
            sequence.finish_reason is not None
            or not sequence.steps[-1].token.text  # it may be the end-of-sequence token
            or sequence.generated_tokens >= self._options.max_tokens
        )

    def _event(self, sequence: GeneratedSequence, position: int) -> bytes:
        """Return TGI's event for the token at `position`. The last event also has the text and details."""
        step = sequence.steps[position]
        event: dict[str, object] = {
            "index": position + 1,
            "token": step.token,
            "generated_text": None,
            "details": None,
        }
        if step.top_tokens:
            event["top_tokens"] = step.top_tokens
        if self.complete and position == len(sequence.steps) - 1:
            event["generated_text"] = sequence.text
            if self._options.details:
                event["details"] = _common_details(sequence) | {"input_length": self._prompt_tokens or 0}
        return b"data: " + msgspec.json.encode(event) + b"\n\n"

    def _details(self, sequence: GeneratedSequence) -> dict[str, object]:
        """Return a sequence's `details` for a response that is not streamed."""
        details = _common_details(sequence) | {
            "prefill": [
                {"id": token.id, "text": token.text, "logprob": token.logprob} for token in sequence.prefill
            ],
            "tokens": [step.token for step in sequence.steps],
        }
        if self._options.top_n_tokens:
            details["top_tokens"] = [step.top_tokens for step in sequence.steps]
        return details


def _common_details(sequence: GeneratedSequence) -> dict[str, object]:
    """Return the fields of `details` that streamed and whole responses both have."""
    return {
        "finish_reason": sequence.finish_reason,
        "generated_tokens": sequence.generated_tokens,
        "seed": sequence.seed,
    }
