"""Streams demand from every gateway pod: how many requests each endpoint has in flight and waiting."""

import asyncio
import base64
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import httpx
import msgspec

from roundhouse.api import demand as protocol
from roundhouse.api.names import component_selector
from roundhouse.api.objects import Pod
from roundhouse.autoscaling.demand import Demand, DemandTracker
from roundhouse.controller import clock
from roundhouse.kube import kinds
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Informer

log = logging.getLogger(__name__)

_GATEWAY_SELECTOR = component_selector("gateway")
_TIMEOUT = httpx.Timeout(protocol.HEARTBEAT_SECONDS * 5, connect=2)
_RETRY_SECONDS = 0.25
_FIRST_REPORTS_TIMEOUT_SECONDS = 3
_FAILURES_PER_WARNING = 60


class GatewayPod(NamedTuple):
    name: str
    uid: str
    ip: str


def _has_no_clients(gateway: Pod) -> bool:
    """Return whether a gateway has not finished starting, or is only the remains of a pod on a dead node.

    A gateway that starts later begins with the pods' current states.
    """
    statuses = gateway.container_statuses
    is_starting = bool(statuses) and not any(each.is_running and each.is_started for each in statuses)
    return is_starting or gateway.is_overdue(clock.now())


class DemandClient:
    """Keeps a stream open to each gateway pod, and sums their reports in `tracker`.

    `on_change` is called with an endpoint's full name and with its demand before the change. `exists` tells
    whether there is an endpoint with a full name.
    """

    def __init__(
        self,
        client: Client,
        system_namespace: str,
        on_change: Callable[[str, Demand], None],
        exists: Callable[[str], bool],
    ) -> None:
        self.tracker = DemandTracker(clock.timestamp(), exists)
        self._client = client
        self._system_namespace = system_namespace
        self._on_change = on_change
        self._pods_changed = asyncio.Event()
        self._streams_started = asyncio.Event()
        self._token: str | None = None
        self._pods = Informer(
            client,
            kinds.POD,
            namespaces=[system_namespace],
            selector=_GATEWAY_SELECTOR,
            on_change=lambda before, after: self._pods_changed.set(),
        )

    async def run(self) -> None:
        """Start and stop streams as gateway pods come and go, until cancelled."""
        streams: dict[GatewayPod, asyncio.Task[None]] = {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with (
            httpx.AsyncClient(timeout=_TIMEOUT, limits=limits, trust_env=False) as http,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._pods.run())
            await self._pods.synced.wait()
            while True:
                self._pods_changed.clear()
                running = self._gateways_with_address()
                for gateway in streams.keys() - running:
                    streams.pop(gateway).cancel()
                    self._notify(self.tracker.remove_gateway(str(gateway), clock.timestamp()))
                for gateway in running - streams.keys():
                    self.tracker.add_gateway(str(gateway), clock.timestamp())
                    streams[gateway] = tasks.create_task(self._follow(http, gateway))
                self._streams_started.set()
                await self._pods_changed.wait()

    async def wait_for_first_reports(self) -> None:
        """Wait until every gateway has reported, but for a few seconds at most.

        A new leader would otherwise decide on the waiting requests of only the first gateway to report.
        """
        await self._streams_started.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_REPORTS_TIMEOUT_SECONDS):
                while self.tracker.silent_gateways:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

    def forget_token(self) -> None:
        """Have the token read again, after a gateway refused it. Its Secret may have been replaced."""
        self._token = None

    async def token(self) -> str:
        """Return the token that the operator shares with the gateways."""
        self._token = self._token or await self._read_or_create_token()
        return self._token

    def gateways_that_may_route(self) -> set[GatewayPod]:
        """Return the gateway pods that have an address, less those that can have no client."""
        idle = {pod.uid for pod in map(Pod.parse, self._pods) if _has_no_clients(pod)}
        return {gateway for gateway in self._gateways_with_address() if gateway.uid not in idle}

    def _gateways_with_address(self) -> set[GatewayPod]:
        """Return the gateway pods that have an address, including terminating pods, which still serve."""
        pods = map(Pod.parse, self._pods)
        return {GatewayPod(pod.name, pod.uid, pod.ip) for pod in pods if pod.ip and not pod.has_ended}

    async def _follow(self, http: httpx.AsyncClient, gateway: GatewayPod) -> None:
        """Read one gateway's reports until cancelled, and reconnect whenever the stream ends or fails."""
        url = httpx.URL(
            scheme="http", host=gateway.ip, port=protocol.OPERATIONS_PORT, path=protocol.DEMAND_PATH
        )
        failures = 0
        while True:
            try:
                headers = {"Authorization": f"Bearer {await self.token()}"}
                async with http.stream("GET", url, headers=headers) as response:
                    if response.status_code == httpx.codes.UNAUTHORIZED:
                        self.forget_token()
                    response.raise_for_status()
                    failures = 0
                    await self._read_reports(response, gateway)
            except (httpx.HTTPError, msgspec.DecodeError, ApiError) as error:
                failures += 1
                if failures % _FAILURES_PER_WARNING == 0:
                    # The message of an httpx error may quote the token, so only its type is logged.
                    cause = error if isinstance(error, ApiError) else type(error).__name__
                    log.warning("no demand from %s (%s): its requests wake no model", url, cause)
            self._notify(self.tracker.record_silence(str(gateway), clock.timestamp()))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _read_reports(self, response: httpx.Response, gateway: GatewayPod) -> None:
        """Record each report of one stream. The first is complete, and later ones hold only changes."""
        is_first = True
        async for line in response.aiter_lines():
            report = msgspec.json.decode(line, type=protocol.DemandReport)
            self._notify(self.tracker.record_report(str(gateway), report, is_first, clock.timestamp()))
            is_first = False

    async def _read_or_create_token(self) -> str:
        """Return the token that the operator shares with the gateways, creating its Secret if needed."""
        secret = await self._client.find(kinds.SECRET.path(self._system_namespace, protocol.SECRET))
        if secret is None:
            new_secret = {
                "metadata": {"name": protocol.SECRET, "labels": {protocol.SECRET_LABEL: "true"}},
                "stringData": {protocol.SECRET_KEY: secrets.token_urlsafe(32)},
            }
            secret = await self._client.call("POST", kinds.SECRET.path(self._system_namespace), new_secret)
        encoded = secret.get("data", {}).get(protocol.SECRET_KEY, "")
        return base64.b64decode(encoded).decode("ascii", "ignore").strip()

    def _notify(self, previous_demand: dict[str, Demand]) -> None:
        """Call `on_change` for each entry of `previous_demand`.

        The tracker returns that dict: for each endpoint whose demand changed, its full name and earlier
        demand.
        """
        for full_name, before in previous_demand.items():
            self._on_change(full_name, before)
