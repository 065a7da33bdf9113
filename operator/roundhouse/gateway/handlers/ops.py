"""What the operator, stopping pods and other gateways ask on the operations port (see `api.demand`)."""

import asyncio
import hmac
import time
from contextlib import suppress

import msgspec
from aiohttp import web

from roundhouse.api.demand import (
    DEMAND_PATH,
    DRAINED_PATH,
    HEARTBEAT_SECONDS,
    SPENT_PATH,
    USAGE_PATH,
    Report,
    Snapshot,
    Spent,
)
from roundhouse.gateway.auth.ratelimit import Allowances
from roundhouse.gateway.balancing.demand import Demand, Reports
from roundhouse.gateway.balancing.load_balancer import Balancer
from roundhouse.gateway.discovery.source import Directory

DRAIN_WAIT_SECONDS = 1
# Looking often costs a draining pod's hook nothing, and keeps this off every request's path.
_LOOK_SECONDS = 0.01
_STALLED_READER_SECONDS = 10


class InternalApi:
    def __init__(
        self, identity: str, directory: Directory, demand: Demand, balancer: Balancer, allowances: Allowances
    ) -> None:
        self._allowances = allowances
        self._identity = identity
        self._directory = directory
        self._demand = demand
        self._balancer = balancer

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(DEMAND_PATH, self._stream_demand, allow_head=False),
            web.get(USAGE_PATH, self._usage),
            web.get(SPENT_PATH, self._spent),
            web.get(DRAINED_PATH + "/{uid}", self._drained),
        ]

    async def _stream_demand(self, request: web.Request) -> web.StreamResponse:
        if not self._has_token(request):
            return _unauthorized()
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        with suppress(ConnectionError, TimeoutError), self._demand.following() as reports:
            await response.prepare(request)
            while (report := await _next(reports)) is not None and self._has_token(request):
                async with asyncio.timeout(_STALLED_READER_SECONDS):
                    await response.write(msgspec.json.encode(report) + b"\n")
        return response

    async def _usage(self, request: web.Request) -> web.Response:
        if not self._has_token(request):
            return _unauthorized()
        snapshot = Snapshot(self._identity, self._demand.snapshot())
        return web.Response(body=msgspec.json.encode(snapshot), content_type="application/json")

    async def _spent(self, request: web.Request) -> web.Response:
        if not self._has_token(request):
            return _unauthorized()
        spent = Spent(self._identity, self._allowances.spending())
        return web.Response(body=msgspec.json.encode(spent), content_type="application/json")

    async def _drained(self, request: web.Request) -> web.Response:
        uid, deadline = request.match_info["uid"], time.monotonic() + DRAIN_WAIT_SECONDS
        # The kubelet also runs the hook for pods that nobody has deleted: under node pressure, at shutdown.
        self._directory.withdraw(uid, request.remote or "")
        while (
            routed := self._directory.synced and self._directory.routes_to(uid)
        ) or self._balancer.in_flight[uid]:
            if time.monotonic() >= deadline:
                cause = "still routed to" if routed else f"{self._balancer.in_flight[uid]} in flight"
                return web.Response(status=409, text=f"{cause}\n")
            await asyncio.sleep(_LOOK_SECONDS)
        return web.Response(text="drained\n")

    def _has_token(self, request: web.Request) -> bool:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        token = self._directory.token
        matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        return bool(token) and scheme.lower() == "bearer" and matches


async def _next(reports: Reports) -> Report | None:
    try:
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            return await reports.get()
    except TimeoutError:
        return {}


def _unauthorized() -> web.Response:
    return web.Response(
        status=401, text="the shared secret is required\n", headers={"WWW-Authenticate": "Bearer"}
    )
