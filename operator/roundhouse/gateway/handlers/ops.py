"""Serves the operator, stopping pods and other gateways on the operations port. See `api.demand`."""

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
    DemandReport,
    DemandSnapshot,
    SpendingReport,
)
from roundhouse.gateway.auth.ratelimit import RateLimiter
from roundhouse.gateway.balancing.demand import DemandReporter, ReportQueue
from roundhouse.gateway.discovery.source import DiscoverySource
from roundhouse.gateway.in_flight import InFlight

DRAIN_WAIT_SECONDS = 1
# Polling this often does not delay a pod's preStop hook, and it saves a notification on every request's path.
_DRAIN_POLL_SECONDS = 0.01
_WRITE_TIMEOUT_SECONDS = 10


class OpsApi:
    """The handlers of the operations port, which is internal to the cluster.

    They report this gateway's demand (its running and queued requests for each endpoint) and each API key's
    spending, and tell a stopping pod when its requests have finished.
    """

    def __init__(
        self,
        *,
        gateway_id: str,
        source: DiscoverySource,
        demand: DemandReporter,
        in_flight: InFlight,
        rate_limiter: RateLimiter,
    ) -> None:
        self._gateway_id = gateway_id
        self._source = source
        self._demand = demand
        self._in_flight = in_flight
        self._rate_limiter = rate_limiter

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(DEMAND_PATH, self._stream_demand, allow_head=False),
            web.get(USAGE_PATH, self._get_usage),
            web.get(SPENT_PATH, self._get_spending),
            web.get(DRAINED_PATH + "/{uid}", self._wait_until_drained),
        ]

    async def _stream_demand(self, request: web.Request) -> web.StreamResponse:
        """Stream the demand reports to the operator, as one line of JSON each.

        The stream ends when the operator disconnects or stops reading, when its token is no longer valid, or
        when the gateway stops.
        """
        if not self._is_authorized(request):
            return _unauthorized()
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        with suppress(ConnectionError, TimeoutError), self._demand.subscribe() as reports:
            await response.prepare(request)
            while (report := await _next_report(reports)) is not None and self._is_authorized(request):
                async with asyncio.timeout(_WRITE_TIMEOUT_SECONDS):
                    await response.write(msgspec.json.encode(report) + b"\n")
        return response

    async def _get_usage(self, request: web.Request) -> web.Response:
        """Respond with this gateway's current demand, which another gateway needs for its overview."""
        if not self._is_authorized(request):
            return _unauthorized()
        snapshot = DemandSnapshot(self._gateway_id, self._demand.snapshot())
        return web.Response(body=msgspec.json.encode(snapshot), content_type="application/json")

    async def _get_spending(self, request: web.Request) -> web.Response:
        """Respond with what each API key has spent here, which another gateway needs for its rate limits."""
        if not self._is_authorized(request):
            return _unauthorized()
        spent = SpendingReport(self._gateway_id, self._rate_limiter.spending())
        return web.Response(body=msgspec.json.encode(spent), content_type="application/json")

    async def _wait_until_drained(self, request: web.Request) -> web.Response:
        """Respond with 200 once the pod is not routed to and has no request, or with 409 after a short wait.

        A pod's preStop hook repeats this query before it lets the engine stop.
        """
        uid = request.match_info["uid"]
        deadline = time.monotonic() + DRAIN_WAIT_SECONDS
        # The kubelet also runs the hook for pods that nobody has deleted: under node pressure, or when the
        # node shuts down. Only this query tells the gateway about those.
        self._source.mark_draining(uid, request.remote or "")
        while reason := self._why_not_drained(uid):
            if time.monotonic() >= deadline:
                return web.Response(status=409, text=f"{reason}\n")
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        return web.Response(text="drained\n")

    def _why_not_drained(self, pod_uid: str) -> str | None:
        """Return why the pod may not stop yet, or None if it is not routed to and has no request."""
        if self._source.is_synced and self._source.routes_to(pod_uid):
            return "still routed to"
        slots = self._in_flight.slots_on_backend(pod_uid)
        return f"{slots} in flight" if slots else None

    def _is_authorized(self, request: web.Request) -> bool:
        """Return whether the request has the shared secret as its bearer token.

        While the gateway has no secret, every request is refused.
        """
        scheme, _, presented = request.headers.get("Authorization", "").partition(" ")
        token = self._source.ops_token
        matches = hmac.compare_digest(presented.strip().encode(errors="replace"), token.encode())
        return bool(token) and scheme.lower() == "bearer" and matches


async def _next_report(reports: ReportQueue) -> DemandReport | None:
    """Wait for the next demand report, and return it. None means that the gateway is stopping.

    If no report comes within `HEARTBEAT_SECONDS`, this returns an empty report to send as a heartbeat.
    """
    try:
        async with asyncio.timeout(HEARTBEAT_SECONDS):
            return await reports.get()
    except TimeoutError:
        return {}


def _unauthorized() -> web.Response:
    return web.Response(
        status=401, text="the shared secret is required\n", headers={"WWW-Authenticate": "Bearer"}
    )
