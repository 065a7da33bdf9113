"""A client's request as one replica is to receive it."""

from dataclasses import dataclass

import orjson
from aiohttp import web

from roundhouse.engines.traits import CHAT, Traits
from roundhouse.gateway.body.buffer import Body
from roundhouse.gateway.body.json_body import JsonBody, Pieces
from roundhouse.gateway.body.multipart import FormBody
from roundhouse.gateway.discovery.table import Backend
from roundhouse.gateway.protocols.usage_option import asking_for_usage
from roundhouse.gateway.routes import Route, Target

# For an engine that would otherwise stop after a few tokens.
DEFAULT_MAX_TOKENS = 4096
# Engines belong to tenants, so they get no header that could carry a credential.
_PASSED_HEADERS = ("Accept", "User-Agent", "traceparent", "tracestate")


@dataclass(frozen=True, slots=True)
class Outgoing:
    method: str
    url: str
    headers: dict[str, str]
    pieces: Pieces
    may_get_empty_answer: bool = False
    # It asks for token counts that the client did not.
    adds_usage: bool = False


def outgoing(
    target: Target,
    request: web.BaseRequest,
    body: Body,
    adapter: str,
    backend: Backend,
    traits: Traits,
) -> Outgoing:
    route = target.route
    headers = passed_headers(route, request)
    # An adapter's own, or else what keeps the pod's adapters out of the answer.
    fields = backend.selectors[adapter] if adapter else backend.selectors.get("", {})
    usage = {}
    if isinstance(body, JsonBody):
        if route.path in traits.usage_on_request and (usage := asking_for_usage(body)):
            fields = {**fields, **usage}
        if traits.short_default_answer and route.path == CHAT and not _has_token_limit(body):
            fields = {**fields, "max_tokens": b"%d" % DEFAULT_MAX_TOKENS}
        if fields:
            pieces = body.with_fields({"model": orjson.dumps(backend.served_model), **fields})
        else:
            pieces = body.with_model(backend.served_model)
    elif isinstance(body, FormBody):
        headers["Content-Type"] = body.content_type
        pieces = body.with_model(
            str(orjson.loads(fields["model"])) if "model" in fields else backend.served_model
        )
    else:
        pieces = [body.data] if route.method == "POST" else []
    url = backend.url + traits.own_paths.get(route.path, target.path)
    return Outgoing(route.method, url, headers, pieces, route.dialect.has_empty_answers, bool(usage))


def passed_headers(route: Route, request: web.BaseRequest) -> dict[str, str]:
    given, passed = request.headers, {}
    for name in _PASSED_HEADERS + route.dialect.request_headers:
        if (
            name in given
            and (value := ", ".join(given.getall(name)))
            and value.isascii()
            and value.isprintable()
        ):
            passed[name] = value
    return passed


def _has_token_limit(body: JsonBody) -> bool:
    return bool(body.values("max_tokens", "max_completion_tokens") - {b"null"})
