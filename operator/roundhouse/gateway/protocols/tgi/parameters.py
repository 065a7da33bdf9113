"""Read a TGI request, and refuse what TGI would."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from roundhouse.api.limits import Limits
from roundhouse.gateway.discovery.table import Model
from roundhouse.gateway.errors import GatewayError, listed, quoted
from roundhouse.gateway.protocols.stop_sequences import MAX_STOP_BYTES
from roundhouse.gateway.protocols.tgi.limits import limit

# TGI asks only that so many of `max_new_tokens` fit the context.
CHECKED_TOKENS = 1024

_Count = Annotated[int, Meta(ge=1, lt=2**32)]
_Positive = Annotated[float, Meta(gt=0)]
_Share = Annotated[float, Meta(gt=0, lt=1)]
_T = TypeVar("_T")


class Grammar(Struct):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Raw


class Parameters(Struct):
    adapter_id: str | None = None
    best_of: _Count | None = None
    decoder_input_details: bool | None = None
    details: bool | None = None
    do_sample: bool | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    grammar: Grammar | None = None
    max_new_tokens: _Count | None = None
    repetition_penalty: _Positive | None = None
    return_full_text: bool | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    # Not built until its size is known.
    stop: Raw = Raw(b"null")
    temperature: _Positive | None = None
    top_k: _Count | None = None
    top_n_tokens: Annotated[int, Meta(ge=0)] | None = None
    top_p: _Share | None = None
    truncate: _Count | None = None
    typical_p: _Share | None = None
    watermark: bool | None = None

    @property
    def samples(self) -> bool:
        shaped = self.temperature not in (None, 1) or self.top_k or self.top_p or self.typical_p
        return bool(self.do_sample or shaped)

    @property
    def stops(self) -> tuple[str, ...]:
        if len(self.stop) > MAX_STOP_BYTES:
            raise invalid(f"`stop` may have at most {MAX_STOP_BYTES} bytes")
        try:
            return tuple(msgspec.json.decode(self.stop, type=list[str] | None) or ())
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise invalid("`stop` must be a list of strings") from None


class Request(Struct):
    # Shares the body's memory.
    inputs: Raw
    parameters: Parameters | None = None
    stream: bool | None = None


class _AdapterChoice(Struct):
    adapter_id: str | None = None


class _Addressed(Struct):
    parameters: _AdapterChoice | None = None


def invalid(problem: str) -> GatewayError:
    return GatewayError(422, "validation", f"Input validation error: {problem}")


def decoded(data: bytes | Raw, kind: type[_T], name: str = "") -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        problem, _, place = str(error).partition(" - at `$.")
        place = name or place.removesuffix("`").removeprefix("parameters.")
        raise invalid(f"`{place}`: {problem[:200]}" if place else problem[:200]) from None


def addressed(model: Model, data: bytes) -> Model:
    """The adapter that the request's `adapter_id` names, or else `model`."""
    if not model.adapters:
        return model
    choice = decoded(data, _Addressed).parameters
    return model.adapter_named(choice.adapter_id if choice else None) or model


def check_adapter(adapter_id: str | None, model: Model) -> None:
    if not adapter_id or adapter_id.removesuffix(f"@{model.namespace}") == model.adapter:
        return
    choices = listed([model.adapter] if model.adapter else model.adapters) or "none"
    raise invalid(f"`adapter_id` {quoted(adapter_id)} is not served here. Adapters: {choices}")


def validate(asked: Parameters, limits: Limits, *, stream: bool) -> None:
    best_of = asked.best_of or 1
    for name, given, most in (
        ("best_of", best_of, max(1, limit(limits, "max_best_of"))),
        ("top_n_tokens", asked.top_n_tokens or 0, limit(limits, "max_top_n_tokens")),
        ("truncate", asked.truncate or 0, limits.max_input_tokens or limits.max_total_tokens),
    ):
        if most is not None and given > most:
            raise invalid(f"`{name}` must be <= {most}. Given: {given}")
    if (given := len(asked.stops)) > (most := limit(limits, "max_stop_sequences")):
        raise invalid(f"`stop` supports up to {most} stop sequences. Given: {given}")
    total, new = limits.max_total_tokens, asked.max_new_tokens
    if total and new and min(new, CHECKED_TOKENS) >= total:
        raise invalid(f"`inputs` tokens + `max_new_tokens` must be <= {total}. Given: {new} `max_new_tokens`")
    for is_wrong, problem in (
        (best_of > 1 and not asked.samples, "`best_of` above 1 needs sampling"),
        (best_of > 1 and asked.seed is not None, "`best_of` above 1 cannot go with `seed`"),
        (best_of > 1 and stream, "`best_of` above 1 cannot be streamed"),
        (asked.decoder_input_details and stream, "`decoder_input_details` cannot be streamed"),
        (asked.grammar and limits.disable_grammar_support, "`grammar` is turned off for this model"),
        ((asked.seed or 0) >= 2**64, "`seed` must fit 64 bits"),
    ):
        if is_wrong:
            raise invalid(problem)
