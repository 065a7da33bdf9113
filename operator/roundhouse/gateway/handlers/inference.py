"""The public port: who is calling, which route, which model."""

from collections.abc import Iterable
from contextlib import suppress

import orjson
from aiohttp import web

from roundhouse.gateway.auth.accounting import Accounting
from roundhouse.gateway.auth.keys import Caller, Policy
from roundhouse.gateway.balancing.traffic_split import drawn, fallbacks
from roundhouse.gateway.body.buffer import Body, BodyBudget, Upload
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.console.site import Console
from roundhouse.gateway.context import REQUEST_ID, Exchange, request_id_of
from roundhouse.gateway.discovery.source import Directory
from roundhouse.gateway.discovery.table import Model
from roundhouse.gateway.errors import DIAGNOSED, GatewayError, quoted, try_later
from roundhouse.gateway.handlers.admin import Management
from roundhouse.gateway.handlers.models import describe_models
from roundhouse.gateway.protocols.dialects import TGI
from roundhouse.gateway.protocols.tgi.parameters import addressed
from roundhouse.gateway.proxy.forward import Proxy
from roundhouse.gateway.routes import (
    CONSOLE,
    MANAGEMENT_ROUTES,
    MODELS,
    OVERVIEW,
    ROUTES,
    TGI_HEALTH,
    TGI_ROUTES,
    TRITON_ROUTES,
    Route,
    Target,
    base_url_itself,
    parse_path,
)
from roundhouse.gateway.server.cors import cors_headers
from roundhouse.gateway.server.idle_connections import Clients


def _listed(routes: Iterable[Route]) -> str:
    return ", ".join(f"{route.method} {route.path}" for route in routes)


_CHOICES = (
    f"The routes are {_listed([*ROUTES.values(), *MANAGEMENT_ROUTES])}. "
    f"Under /models/{{name}} there are also {_listed([*TGI_ROUTES.values(), *TRITON_ROUTES.values()])}."
)


class PublicApi:
    def __init__(
        self,
        directory: Directory,
        policy: Policy,
        budget: BodyBudget,
        proxy: Proxy,
        management: Management,
        accounting: Accounting,
        clients: Clients,
    ) -> None:
        self._directory = directory
        self._policy = policy
        self._budget = budget
        self._proxy = proxy
        self._management = management
        self._accounting = accounting
        self._clients = clients
        self._console = Console(policy)
        self.active = 0
        self.draining = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._clients.have_asked.add(request.protocol)
        target, request_id = parse_path(request.rel_url.raw_path, request.method), request_id_of(request)
        headers = {REQUEST_ID: request_id}
        if origins := self._policy.origins:
            headers |= cors_headers(origins, request.method, request.headers)
            if "Access-Control-Allow-Methods" in headers:  # a browser's question, which carries no key
                return web.Response(status=204, headers=headers)
        exchange = Exchange(request, target.route if target else None, request_id, headers, self.draining)
        self.active += 1
        try:
            response = await self._answer(exchange, target)
        except GatewayError as error:
            response = await _tell(exchange, error)
        except ConnectionError:
            response = web.Response(status=exchange.status)  # there is nobody to send it to
        except Exception:
            exchange.status = 500  # aiohttp logs it, and knows whether a response can still be sent
            raise
        finally:
            self.active -= 1
            self._accounting.close(exchange)
        if not response.prepared:
            response.headers.update(headers)
            if self.draining:
                response.force_close()  # the client's next request then finds another gateway
        return response

    async def _answer(self, exchange: Exchange, target: Target | None) -> web.StreamResponse:
        request = exchange.request
        if target is None and (file := self._console.answer(request)) is not None:
            exchange.route, exchange.status = CONSOLE, file.status
            return file
        if not self._directory.synced:
            raise try_later(503, "gateway_starting", "The gateway is still starting.", seconds=1)
        caller = self._policy.identify(request.headers, self._directory.keys)
        if key := caller.key:
            exchange.key, exchange.user = (
                key.name,
                key.user_header and request.headers.get(key.user_header, ""),
            )
        target = target or self._name_with_slashes(request, caller)
        exchange.route = target.route
        if request.method != (method := target.route.method):
            message = f"{target.route.path} takes {method} only."
            raise GatewayError(405, "method_not_allowed", message, headers={"Allow": method})

        try:
            if target.route is MODELS:
                answer = describe_models(target, caller, self._directory.table)
            elif target.route.path.startswith(OVERVIEW.path):
                answer = await self._management.answer(target, caller)
            else:
                return await self._forward(exchange, target, caller)
        except GatewayError as error:
            # Not the others, which quote the client: a name that vanished would be known to exist.
            if error.code in DIAGNOSED:
                error.message = caller.censored(error.message, self._directory.table)
            if target.route is TGI_HEALTH and error.status >= 500:
                raise GatewayError(503, "healthcheck", error.message, headers=error.headers) from None
            raise
        exchange.status = 200
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _forward(self, exchange: Exchange, target: Target, caller: Caller) -> web.StreamResponse:
        upload, route = Upload(self._budget, exchange.key), target.route
        if caller.key and route.makes_work:
            self._accounting.admit(exchange, caller.key, route)
        try:
            await upload.read(exchange.request, route.encoding)
            if caller.key:
                self._accounting.weigh(exchange, caller.key, route, upload.size)
            model = self._model(exchange.request, target, caller, upload.body)
            others = fallbacks(model, route, caller.scopes, self._directory.table) if model.fallback else []
            return await self._proxy.forward(exchange, target, model, others, upload)
        finally:
            upload.release()

    def _name_with_slashes(self, request: web.BaseRequest, caller: Caller) -> Target:
        target = base_url_itself(request.rel_url.raw_path, request.method)
        if target and target.base and self._directory.table.find(target.base, caller.scopes):
            return target
        raise GatewayError(404, "route_not_found", f"There is no route {quoted(request.path)}. {_CHOICES}")

    def _model(self, request: web.BaseRequest, target: Target, caller: Caller, body: Body) -> Model:
        table, route = self._directory.table, target.route
        if route.dialect is TGI:
            name = target.base or caller.name_in_host(request.headers.get("Host", ""), table)
            model = caller.resolve(name, table)
            model = addressed(model, body.data) if isinstance(body, JsonBody) else model
        elif name := target.base or body.model or "":
            model = caller.resolve(name, table)
            model = (model.adapter_named(body.model) or model) if target.base else model
        else:
            message = "The body must give `model`, a name from /v1/models."
            raise GatewayError(400, "model_required", message, param="model")
        return (
            drawn(name, model, route, caller.scopes, table)
            if table.has_shares and not model.adapter
            else model
        )


async def _tell(exchange: Exchange, error: GatewayError) -> web.StreamResponse:
    exchange.status, exchange.error = error.status, error.code
    if exchange.events is not None:
        with suppress(ConnectionError):
            await exchange.events.write_eof(exchange.dialect.error_event(error, b""))
        return exchange.events
    response = web.Response(
        status=error.status,
        body=exchange.dialect.error_body(error),
        content_type="application/json",
        headers=error.headers,
    )
    if not exchange.request.content.is_eof():
        response.force_close()  # the client may never send the rest of its body
    return response
