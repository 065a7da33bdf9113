"""How a request passes through one replica: as it is, or translated from TGI's API and back."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from roundhouse.engines.traits import COMPLETIONS, Traits
from roundhouse.gateway.balancing.capabilities import explained, traits_of
from roundhouse.gateway.body.buffer import Body
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.context import Exchange
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.dialects import TGI
from roundhouse.gateway.protocols.normalize import evening_for
from roundhouse.gateway.protocols.tgi.requests import SEEDS, Wanted, as_completion, with_adapter_id
from roundhouse.gateway.protocols.tgi.responses import Generation, as_tgi_error
from roundhouse.gateway.proxy.relay import Relayed, follow, has_events, raise_for_status, relay, relay_events
from roundhouse.gateway.proxy.upstream import Answer
from roundhouse.gateway.proxy.upstream_request import Outgoing, outgoing, passed_headers
from roundhouse.gateway.routes import Route, Target


@dataclass(frozen=True, slots=True)
class Passage:
    request: Outgoing
    # It holds no part of the request's body.
    relay: Callable[[Answer], Awaitable[Relayed]]


def is_translated(route: Route, backend: Backend) -> bool:
    return route.dialect is TGI and not traits_of(backend.engine).speaks_tgi


def passage(exchange: Exchange, target: Target, body: Body, model: Model, backend: Backend) -> Passage:
    route, traits = target.route, traits_of(backend.engine)
    if route.dialect is not TGI:
        request = outgoing(target, exchange.request, body, model.adapter, backend, traits)
        evening = evening_for(route, body, model, backend, traits)
        return Passage(request, partial(relay, exchange, route, evening, request.adds_usage))

    headers = passed_headers(route, exchange.request)
    if traits.speaks_tgi:
        pieces = with_adapter_id(body, model) if isinstance(body, JsonBody) else []
        request = Outgoing(route.method, backend.url + route.path, headers, pieces, route.method == "GET")
        return Passage(request, partial(relay, exchange, route, None, False))

    headers.pop("Accept", None)
    if not isinstance(body, JsonBody):
        request = Outgoing("GET", backend.url + traits.health_path, headers, [], may_get_empty_answer=True)
        return Passage(request, partial(_relay_health, exchange))
    pieces, wanted = as_completion(route, body, model, backend, traits.completions, random.randrange(SEEDS))
    url = backend.url + traits.own_paths.get(COMPLETIONS, COMPLETIONS)
    return Passage(
        Outgoing("POST", url, headers, pieces), partial(_relay_generation, exchange, wanted, traits)
    )


def worded(refusal: GatewayError, model: Model, route: Route, backend: Backend) -> GatewayError:
    """A replica's error, as the client is to read it."""
    refusal = explained(refusal, model, route)
    return as_tgi_error(refusal) if is_translated(route, backend) and route.method == "POST" else refusal


async def _relay_health(exchange: Exchange, answer: Answer) -> Relayed:
    if answer.status != 200:
        raise GatewayError(503, "healthcheck", f"The engine's health check answered {answer.status}.")
    exchange.status = 200
    return web.Response(), True


async def _relay_generation(exchange: Exchange, wanted: Wanted, traits: Traits, answer: Answer) -> Relayed:
    await raise_for_status(answer)
    generation = Generation(wanted, traits, json_lines=not has_events(answer), meter=exchange.meter)
    if wanted.stream:
        return await relay_events(exchange, answer, generation)
    await follow(answer, generation)
    headers: dict[str, str] = {}
    if failure := generation.failure:
        exchange.status, body = failure.status, TGI.error_body(failure)
    else:
        exchange.status, (body, headers) = 200, generation.whole()
        headers["x-total-time"] = str(round(exchange.seconds * 1000))
    response = web.Response(
        status=exchange.status, body=body, headers=headers, content_type="application/json"
    )
    return response, generation.complete
