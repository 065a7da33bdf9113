"""Take a request to a replica of its model, waiting for one or trying others where that is safe."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from roundhouse.gateway.balancing.affinity import conversation_of
from roundhouse.gateway.balancing.capabilities import able_backends, traits_of
from roundhouse.gateway.balancing.dispatcher import Dispatcher
from roundhouse.gateway.balancing.retry import Attempts
from roundhouse.gateway.body.buffer import Body, Upload
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.context import REQUEST_ID, Exchange
from roundhouse.gateway.discovery.source import Directory, latest
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import DIAGNOSED, GatewayError
from roundhouse.gateway.protocols.tgi.limits import info
from roundhouse.gateway.protocols.usage import guessed_tokens
from roundhouse.gateway.proxy import upstream
from roundhouse.gateway.proxy.http_client import Connection, Connections
from roundhouse.gateway.proxy.relay import Relayed
from roundhouse.gateway.proxy.translate import is_translated, passage, worded
from roundhouse.gateway.proxy.upstream import Answer, Failure
from roundhouse.gateway.routes import HEALTH_ROUTES, TGI_INFO, Route, Target
from roundhouse.gateway.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

ENDPOINT_HEADER = "X-Roundhouse-Endpoint"


class Proxy:
    def __init__(
        self, connections: Connections, directory: Directory, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self._connections = connections
        self._directory = directory
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._answers: set[Connection] = set()

    async def forward(
        self, exchange: Exchange, target: Target, model: Model, fallbacks: list[Model], upload: Upload
    ) -> web.StreamResponse:
        """Cancelling this, as the server does when a client leaves, closes the engine's connection."""
        refusals: list[GatewayError] = []
        chain, passed_over = [model, *fallbacks], None
        while chain or passed_over:
            if not chain and passed_over:  # its fallbacks had no room after all
                chain, passed_over, refusals = [passed_over], None, []
            each = chain.pop(0)
            if exchange.model:
                self._metrics.fell_back(exchange.model)
                each = latest(self._directory, each)
            exchange.model = exchange.headers[ENDPOINT_HEADER] = each.full_name
            self._metrics.forwarding(exchange.model)
            try:
                response = await self._serve(exchange, target, each, None if passed_over else chain, upload)
            except GatewayError as error:
                if error.code not in DIAGNOSED or exchange.first_byte is not None:
                    raise
                refusals.append(error)
                continue
            if response is not None:
                return response
            passed_over = passed_over or each
        raise refusals.pop(0)

    def break_off_answers(self) -> None:
        """Ends each answer under way as if its engine had gone, so that streams get their error event."""
        for connection in list(self._answers):
            connection.close()

    async def _serve(
        self, exchange: Exchange, target: Target, model: Model, fallbacks: list[Model] | None, upload: Upload
    ) -> web.StreamResponse | None:
        """None where it would wait although a fallback has room. With no list of those, it never waits."""
        route, dispatcher = target.route, self._dispatcher
        attempts = Attempts(_conversation(model, route, upload.body))
        while True:
            outcome: web.StreamResponse | Failure | None = None
            if route.makes_work:
                backend = dispatcher.take(model, attempts.candidates(model, route), attempts.conversation)
                if not backend and (fallbacks is None or self._is_better_off(model, fallbacks)):
                    return None
                backend = backend or await dispatcher.hold(exchange, model, route, attempts, upload)
                try:
                    outcome = await self._attempt(exchange, target, model, upload, backend, attempts)
                finally:
                    dispatcher.give_back(
                        exchange.model, backend, reached_engine=outcome is not Failure.UNREACHABLE
                    )
            elif route in HEALTH_ROUTES and model.available and not able_backends(model, route):
                exchange.status = 200  # or a client that asks first would never send what wakes it
                return web.Response()
            else:  # health and metadata take no place, so a busy model is still healthy
                backend = dispatcher.balancer.choose(attempts.candidates(model, route))
                outcome = await self._attempt(exchange, target, model, upload, backend, attempts)
            if not isinstance(outcome, Failure):
                return outcome
            attempts.record(backend, outcome, time.monotonic())
            self._report(exchange, backend, outcome)
            model = latest(self._directory, model)

    def _is_better_off(self, model: Model, fallbacks: list[Model]) -> bool:
        """A model that sleeps is waited for, or nothing would wake it."""
        if model.available and not model.backends:
            return False
        with_room = self._dispatcher.balancer.with_room
        return any(with_room(latest(self._directory, each).backends) for each in fallbacks)

    async def _attempt(
        self,
        exchange: Exchange,
        target: Target,
        model: Model,
        upload: Upload,
        backend: Backend,
        attempts: Attempts,
    ) -> web.StreamResponse | Failure:
        """What it makes of the body ends with it, so a request that is then held has only the one copy."""
        route = target.route
        if route is TGI_INFO and is_translated(route, backend):
            exchange.status = 200
            return web.json_response(info(model, backend, traits_of(backend.engine).completions))
        way = passage(exchange, target, upload.body, model, backend)
        exchange.replica, way.request.headers[REQUEST_ID] = backend.url, exchange.request_id
        # From now, so that a client who leaves before the answer pays for its prompt.
        exchange.meter.guess = guessed_tokens(upload.size) if route.counts_tokens else 0
        outcome, relay = await upstream.send(self._connections, way.request), way.relay
        del way  # it would hold the body for as long as the answer takes
        if isinstance(outcome, Failure) or outcome.status != 200:
            exchange.meter.guess = 0
        if isinstance(outcome, Failure):
            return outcome
        if attempts.held_since is not None and outcome.status == 429:
            # Every gateway lets its backlog go at once, which can pass a limit in the engine itself.
            outcome.connection.close()
            return Failure.BUSY
        upload.release()  # it will not be sent again
        try:
            return await self._relay(exchange, backend, outcome, relay)
        except GatewayError as refusal:
            raise worded(refusal, model, route, backend) from None

    async def _relay(
        self,
        exchange: Exchange,
        backend: Backend,
        answer: Answer,
        relay: Callable[[Answer], Awaitable[Relayed]],
    ) -> web.StreamResponse:
        exchange.first_byte = exchange.seconds
        self._metrics.answering(exchange.model, exchange.first_byte)
        is_work = exchange.route and exchange.route.makes_work
        if is_work and answer.status in (500, 502, 503, 504):
            self._count_against(exchange, backend, has_answered=True)
        self._answers.add(answer.connection)
        try:
            response, whole = await relay(answer)
        finally:
            self._answers.discard(answer.connection)
            self._connections.give_back(answer.connection)
            if is_work and exchange.status == 200:
                self._dispatcher.balancer.ejections.served(backend)
        if not whole:
            self._report(exchange, backend, Failure.BROKEN_ANSWER)
        return response

    def _report(self, exchange: Exchange, backend: Backend, failure: Failure) -> None:
        self._metrics.backend_failures.labels(exchange.model, failure).inc()
        if failure is not Failure.BUSY:
            log.warning("%s at %s: %s", exchange.model, backend.url, failure)
            self._count_against(exchange, backend, has_answered=failure is Failure.BROKEN_ANSWER)

    def _count_against(self, exchange: Exchange, backend: Backend, *, has_answered: bool) -> None:
        if seconds := self._dispatcher.balancer.ejections.failed(backend, has_answered=has_answered):
            # Its return makes room, and nothing else would tell those who queue.
            asyncio.get_running_loop().call_later(seconds + 0.1, self._dispatcher.review, exchange.model)
            self._metrics.ejections.labels(exchange.model).inc()
            log.warning("%s at %s keeps failing, and is passed over for now", exchange.model, backend.url)


def _conversation(model: Model, route: Route, body: Body) -> int | None:
    has_choice = len(model.backends) != 1  # with none, several may come while it is held
    return (
        conversation_of(body)
        if has_choice and route.task == "generate" and isinstance(body, JsonBody)
        else None
    )
