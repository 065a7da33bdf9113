"""Asks the other gateway pods for their demand, and for what each API key has spent through them."""

import asyncio
import socket
from typing import TypeVar

import aiohttp
import msgspec

from roundhouse.api.demand import (
    SPENT_PATH,
    USAGE_PATH,
    DemandReport,
    DemandSnapshot,
    SpendingReport,
)
from roundhouse.ops_server import Address

_TIMEOUT_SECONDS = 1

_Response = TypeVar("_Response", DemandSnapshot, SpendingReport)


class Peers:
    """A client for the operations ports of the other gateways.

    `service` is a headless Service, whose DNS name resolves to every gateway, or None if there are no others.
    `gateway_id` is this gateway's own id, by which its own response is recognized and dropped.

    Each method's `token` is the shared secret that the operations ports require.
    """

    def __init__(self, session: aiohttp.ClientSession, gateway_id: str, service: Address | None) -> None:
        self._session = session
        self._gateway_id = gateway_id
        self._service = service

    async def reports(self, token: str) -> tuple[list[DemandReport], bool]:
        """Fetch the other gateways' demand: their running and queued requests for each endpoint.

        Returns a report from each gateway that responded in time, and whether all of the gateways did.
        """
        snapshots, is_complete = await self._get_from_all(USAGE_PATH, DemandSnapshot, token)
        return [snapshot.models for snapshot in snapshots], is_complete

    async def spending(self, token: str) -> list[SpendingReport]:
        """Return the requests and tokens that each API key has used at each other gateway.

        The numbers are running totals. A gateway that does not respond in time is left out.
        """
        responses, _ = await self._get_from_all(SPENT_PATH, SpendingReport, token)
        return responses

    async def _get_from_all(
        self, path: str, response_type: type[_Response], token: str
    ) -> tuple[list[_Response], bool]:
        """GET `path` from every gateway. Return the other gateways' responses, and whether all responded."""
        if not self._service:
            return [], True
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                records = await loop.getaddrinfo(*self._service, type=socket.SOCK_STREAM)
        except OSError:
            return [], False
        hosts = {str(socket_address[0]) for *_, socket_address in records}
        urls = [f"http://{Address(host, self._service.port)}{path}" for host in hosts]
        responses = await asyncio.gather(*(self._get(url, response_type, token) for url in urls))
        # A gateway with two addresses responds twice, and must count once.
        others = {each.gateway: each for each in responses if each and each.gateway != self._gateway_id}
        return list(others.values()), None not in responses

    async def _get(self, url: str, response_type: type[_Response], token: str) -> _Response | None:
        """Return one gateway's decoded response, or None if the request fails or times out."""
        try:
            async with self._session.get(
                url,
                headers={"Authorization": f"Bearer {token}"},
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
                allow_redirects=False,
                raise_for_status=True,
            ) as response:
                return msgspec.json.decode(await response.read(), type=response_type)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None
