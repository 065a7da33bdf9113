"""A TGI request as a streamed completion, with what its answer is to look like.

The engine always streams, and is not told of `stop`: most engines would drop the stop text, and not say
which sequence it was. The gateway watches the text instead, and hangs up.
"""

from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from roundhouse.api.limits import Limits
from roundhouse.engines.traits import Completions
from roundhouse.gateway.body.json_body import JsonBody, Pieces
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.protocols.tgi.parameters import (
    CHECKED_TOKENS,
    Grammar,
    Parameters,
    Request,
    check_adapter,
    decoded,
    invalid,
    validate,
)
from roundhouse.gateway.routes import TGI_EITHER, TGI_STREAM, Route

# TGI's seeds have 64 bits. Every engine takes those below this, and none reads one as "random".
SEEDS = 2**31 - 1
# The values at which a parameter asks for nothing, so that every engine can honour them.
_IDLE = {"best_of": 1, "repetition_penalty": 1}
_OPTIONAL = (
    "best_of",
    "decoder_input_details",
    "frequency_penalty",
    "repetition_penalty",
    "top_k",
    "top_n_tokens",
    "top_p",
    "truncate",
    "typical_p",
    "watermark",
)


@dataclass(frozen=True, slots=True)
class Wanted:
    max_tokens: int
    stream: bool = False
    # Whether a whole answer is the only item of a list.
    in_list: bool = False
    details: bool = False
    prefill: bool = False
    # What goes before the generated text.
    prefix: str = ""
    stops: tuple[str, ...] = ()
    seed: int | None = None
    top_n: int = 0
    best_of: int = 1


class _NamedSchema(Struct):
    schema: Raw


def as_completion(
    route: Route, body: JsonBody, model: Model, backend: Backend, engine: Completions, spare_seed: int
) -> tuple[Pieces, Wanted]:
    request = decoded(body.data, Request)
    asked, inputs = request.parameters or Parameters(), memoryview(request.inputs)
    if _first_byte(request.inputs) != b'"' or len(inputs) == len('""'):
        raise invalid("`inputs` must be a string, and cannot be empty")
    stream = route is TGI_STREAM or (route is TGI_EITHER and bool(request.stream))
    fields = dict(engine.always) | _optional_fields(asked, engine, backend.engine)
    validate(asked, backend.limits, stream=stream)
    check_adapter(asked.adapter_id, model)

    full_text = route is TGI_EITHER if asked.return_full_text is None else asked.return_full_text
    wanted = Wanted(
        max_tokens=_max_tokens(asked.max_new_tokens, backend.limits, engine),
        stream=stream,
        in_list=route is TGI_EITHER,
        details=bool(asked.details or asked.decoder_input_details),
        prefill=bool(asked.decoder_input_details),
        prefix=decoded(request.inputs, str, "inputs") if full_text else "",
        stops=tuple(filter(None, asked.stops)),
        seed=(spare_seed if asked.seed is None else asked.seed) if asked.samples else None,
        top_n=asked.top_n_tokens or 0,
        best_of=asked.best_of or 1,
    )
    if stream or wanted.details or wanted.best_of > 1:
        fields = {**engine.for_tokens, **fields}
    if wanted.seed is not None:
        fields |= {**engine.for_sampling, "seed": wanted.seed % SEEDS}
    if asked.grammar:
        fields |= _grammar_fields(asked.grammar, engine, backend.engine)
    fields |= {
        "model": backend.served_model,
        "stream": True,
        "max_tokens": wanted.max_tokens,
        "temperature": (asked.temperature or 1.0) if asked.samples else 0,
    }
    fields |= {name: Raw(value) for name, value in backend.selectors.get(model.adapter, {}).items()}
    return [msgspec.json.encode(fields)[:-1] + b',"prompt":', inputs, b"}"], wanted


def with_adapter_id(body: JsonBody, model: Model) -> Pieces:
    """For TGI itself: the body as it came, but for an adapter that the address named."""
    if not model.adapter:
        return [body.data]
    given = body.values("parameters") - {b"null"}
    fields = decoded(given.pop(), dict[str, Raw], "parameters") if given else {}
    if bytes(adapter_id := fields.get("adapter_id", Raw(b"null"))) != b"null":
        check_adapter(decoded(adapter_id, str, "adapter_id"), model)
    return body.with_fields({"parameters": msgspec.json.encode({**fields, "adapter_id": model.adapter})})


def _optional_fields(asked: Parameters, engine: Completions, engine_name: str) -> dict[str, object]:
    given = {
        name: value for name in _OPTIONAL if (value := getattr(asked, name)) and value != _IDLE.get(name)
    }
    if lacking := [f"`{name}`" for name in given if name not in engine.parameters]:
        raise invalid(f"the engine {engine_name} cannot honour {', '.join(lacking)}")
    return {engine.parameters[name]: value for name, value in given.items()}


def _max_tokens(asked: int | None, limits: Limits, engine: Completions) -> int:
    total = limits.max_total_tokens
    if not total:
        return asked or CHECKED_TOKENS
    if asked or engine.stops_at_full_context:
        return min(asked or total, total)
    # The prompt's length is unknown here, so leave it room.
    return max(1, min(CHECKED_TOKENS, total - (limits.max_input_tokens or total // 2)))


def _grammar_fields(grammar: Grammar, engine: Completions, engine_name: str) -> dict[str, object]:
    kind = "regex" if grammar.type == "regex" else "json"
    if kind not in engine.grammars:
        raise invalid(f"the engine {engine_name} cannot honour a `grammar` of type {grammar.type}")
    value: object = decoded(grammar.value, str, "grammar") if kind == "regex" else _schema(grammar)
    outer, *inner = engine.grammars[kind]
    for name in reversed(inner):
        value = {name: value}
    return {outer: value}


def _schema(grammar: Grammar) -> Raw:
    schema = grammar.value
    if grammar.type == "json_schema":
        schema = decoded(schema, _NamedSchema, "grammar").schema
    if _first_byte(schema) == b'"':  # TGI also takes a schema as text
        schema = decoded(decoded(schema, str, "grammar").encode(), Raw, "grammar")
    if _first_byte(schema) != b"{":
        raise invalid("`grammar` must hold a JSON schema, which is an object")
    return schema


def _first_byte(value: Raw) -> bytes:
    """Tells a JSON value's type without reading it."""
    return bytes(memoryview(value)[:1])
