"""Asks every gateway to acknowledge that a pod is out of service, before its engine is suspended."""

import asyncio
from contextlib import suppress
from enum import Enum, auto

import httpx

from roundhouse.api import demand as protocol
from roundhouse.api.durations import format_duration
from roundhouse.controller.observe.demand_client import DemandClient, GatewayPod
from roundhouse.engines.standby import StandbyError
from roundhouse.kube.client import ApiError

SILENCE_SECONDS = 5
"""How long a gateway may fail to show that it has seen the suspension."""
_QUERY_SECONDS = 2  # a gateway responds within 1 s
_RETRY_SECONDS = 0.05


class NoAcknowledgementError(StandbyError):
    """A gateway has not acknowledged a suspension, so the pod may still have requests."""


class _Answer(Enum):
    ACKNOWLEDGED = auto()
    IN_FLIGHT = auto()
    """The gateway sends the pod no more requests, but some are still running."""
    NONE = auto()


class Acknowledgements:
    """Collects the acknowledgements of the gateway pods that `gateways` knows, terminating ones included."""

    def __init__(self, http: httpx.AsyncClient, gateways: DemandClient) -> None:
        self._http = http
        self._gateways = gateways

    async def wait_for_all(self, pod_uid: str, suspension_id: str) -> None:
        """Return once no gateway routes to the pod or has a request there, however long the requests take.

        A gateway that starts meanwhile is asked too. Raises NoAcknowledgementError if one stays silent.
        """
        asked: set[GatewayPod] = set()
        while pending := self._gateways.gateways_that_may_route() - asked:
            asked |= pending
            try:
                async with asyncio.TaskGroup() as tasks:
                    for gateway in pending:
                        tasks.create_task(self._wait_for(gateway, pod_uid, suspension_id))
            except ExceptionGroup as errors:  # before Python 3.11.4, `except*` would wrap the error again
                raise errors.exceptions[0] from None

    async def _wait_for(self, gateway: GatewayPod, pod_uid: str, suspension_id: str) -> None:
        """Ask one gateway again and again, until it acknowledges the suspension or its process has ended."""
        loop = asyncio.get_running_loop()
        last_heard_at = loop.time()
        while gateway in self._gateways.gateways_that_may_route():
            answer = await self._ask(gateway, pod_uid, suspension_id)
            if answer is _Answer.ACKNOWLEDGED:
                return
            if answer is _Answer.IN_FLIGHT:
                last_heard_at = loop.time()
            elif loop.time() - last_heard_at >= SILENCE_SECONDS:
                raise NoAcknowledgementError(
                    f"gateway {gateway.name} did not confirm within {format_duration(SILENCE_SECONDS)}"
                    " that it has stopped sending requests to the pod"
                )
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask(self, gateway: GatewayPod, pod_uid: str, suspension_id: str) -> _Answer:
        """Send one query, which the gateway answers as soon as it is done with the pod, or after a second."""
        url = httpx.URL(
            scheme="http",
            host=gateway.ip,
            port=protocol.OPERATIONS_PORT,
            path=f"{protocol.SUSPENDED_PATH}/{pod_uid}",
            params={protocol.SUSPENSION_ID_PARAMETER: suspension_id},
        )
        with suppress(httpx.HTTPError, ApiError, TimeoutError):
            async with asyncio.timeout(_QUERY_SECONDS):
                headers = {"Authorization": f"Bearer {await self._gateways.token()}"}
                response = await self._http.get(url, headers=headers)
            if response.status_code == httpx.codes.OK:
                return _Answer.ACKNOWLEDGED
            if response.status_code == httpx.codes.UNAUTHORIZED:
                self._gateways.forget_token()
            if (response.status_code, response.text.strip()) == (409, protocol.IN_FLIGHT_BODY):
                return _Answer.IN_FLIGHT
        return _Answer.NONE
