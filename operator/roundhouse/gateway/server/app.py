"""The gateway's listeners, from start to graceful stop."""

import asyncio
import logging
import sys
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from roundhouse.gateway.auth.accounting import Accounting
from roundhouse.gateway.auth.keys import Policy
from roundhouse.gateway.auth.peers import Peers
from roundhouse.gateway.auth.ratelimit import Allowances
from roundhouse.gateway.balancing.demand import Demand
from roundhouse.gateway.balancing.dispatcher import Dispatcher
from roundhouse.gateway.balancing.health_check import open_session
from roundhouse.gateway.balancing.queue import Lines
from roundhouse.gateway.body.buffer import BodyBudget
from roundhouse.gateway.discovery.source import Directory
from roundhouse.gateway.handlers.admin import Management
from roundhouse.gateway.handlers.inference import PublicApi
from roundhouse.gateway.handlers.ops import InternalApi
from roundhouse.gateway.proxy.forward import Proxy
from roundhouse.gateway.proxy.http_client import Connections
from roundhouse.gateway.server.idle_connections import (
    KEEP_ALIVE_SECONDS,
    LONGEST_HEADER_BYTES,
    MOST_HEADERS,
    READ_BYTES,
    Clients,
)
from roundhouse.gateway.server.tls import Certificate, TlsOptions
from roundhouse.gateway.telemetry.access_log import access_log
from roundhouse.gateway.telemetry.metrics import Metrics
from roundhouse.ops_server import Address, add_site, listen, operations_app

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1


def _is_about_the_gateway(record: logging.LogRecord) -> bool:
    # aiohttp's report of a malformed request quotes the line at fault, which may hold a key.
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger(f"{__name__}.http")
_http_log.addFilter(_is_about_the_gateway)


@dataclass(frozen=True)
class Options:
    listen: Address
    ops_listen: Address
    max_body_bytes: int
    body_budget_bytes: int
    max_held_requests: int
    drain_seconds: float
    # A name for the operations ports of all gateways, this one's included.
    peers: Address | None = None
    # How long to go on accepting after being told to stop, while Service rules catch up.
    linger_seconds: float = 0
    policy: Policy = field(default_factory=Policy)
    # How long a client may take over its first request's headers, or neither send nor read.
    client_seconds: float = 60
    logs_access: bool = False
    tls: TlsOptions | None = None


@dataclass(frozen=True)
class Listening:
    public: Address
    operations: Address


@asynccontextmanager
async def serve(directory: Directory, options: Options) -> AsyncIterator[Listening]:
    """Serves while the block runs. Leaving it normally drains; an error or a cancellation does not."""
    async with AsyncExitStack() as stack:
        certificate = Certificate(options.tls) if options.tls else None
        budget = BodyBudget(options.max_body_bytes, options.body_budget_bytes, options.client_seconds)
        requests_log = stack.enter_context(access_log(sys.stdout.fileno())) if options.logs_access else None
        metrics = Metrics(directory, budget, requests_log)
        session, identity = await stack.enter_async_context(open_session()), uuid.uuid4().hex
        demand, lines = Demand(directory), Lines(options.max_held_requests, options.body_budget_bytes)
        dispatcher = Dispatcher(session, directory, lines, demand, metrics)
        directory.subscribe(dispatcher.review)
        directory.subscribe(demand.model_changed)
        proxy = Proxy(stack.enter_context(closing(Connections())), directory, dispatcher, metrics)
        peers, allowances = Peers(session, identity, options.peers), Allowances()
        accounting, clients = Accounting(allowances, metrics, requests_log), Clients(options.client_seconds)
        management = Management(directory, demand, peers)
        api = PublicApi(directory, options.policy, budget, proxy, management, accounting, clients)

        def not_ready_reason() -> str | None:
            return "stopping" if api.draining else None if directory.synced else "not synced yet"

        app = operations_app(metrics.render, not_ready_reason)
        app.add_routes(InternalApi(identity, directory, demand, dispatcher.balancer, allowances).routes())
        operations = web.AppRunner(
            app,
            handler_cancellation=True,
            shutdown_timeout=_LAST_WORDS_SECONDS,
            access_log=None,
            logger=_http_log,
        )
        server = web.Server(
            api.handle,
            handler_cancellation=True,
            access_log=None,
            logger=_http_log,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            read_bufsize=READ_BYTES,
            max_headers=MOST_HEADERS,
            max_line_size=LONGEST_HEADER_BYTES,
            max_field_size=LONGEST_HEADER_BYTES,
        )
        public = web.ServerRunner(server, shutdown_timeout=_LAST_WORDS_SECONDS)
        operations_address = await listen(stack, operations, options.ops_listen)
        stack.callback(demand.close)  # once the public port has no request left
        listening = Listening(await listen(stack, public, options.listen), operations_address)
        if options.tls and certificate:
            secure = await add_site(public, options.tls.listen, certificate.context)
            log.info("Serving TLS on https://%s", secure)
        chores = [clients.watch(server), accounting.share_with(peers, directory)]
        for chore in [*chores, certificate.follow()] if certificate else chores:
            stack.callback(asyncio.create_task(chore).cancel)
        stack.callback(proxy.break_off_answers)
        stack.callback(dispatcher.close)
        log.info("Serving on http://%s, operations on http://%s", listening.public, listening.operations)
        yield listening

        log.info("Stopping, with %d requests in flight", api.active)
        api.draining = True
        await asyncio.sleep(options.linger_seconds)
        for site in list(public.sites):
            await site.stop()
        try:
            async with asyncio.timeout(options.drain_seconds):
                await _until_empty(api, server)
        except TimeoutError:
            log.warning("The drain timeout has passed: ending %d requests", api.active)


async def _until_empty(api: PublicApi, server: web.Server) -> None:
    """Open connections are served meanwhile. A slow reader's last bytes would be lost with the process."""
    while True:
        await asyncio.sleep(0.05)
        transports = (connection.transport for connection in server.connections)
        if not api.active and not any(each and each.get_write_buffer_size() for each in transports):
            return
