"""Ask the other gateways what they carry."""

import asyncio
import socket
from typing import TypeVar

import aiohttp
import msgspec

from roundhouse.api.demand import SPENT_PATH, USAGE_PATH, Report, Snapshot, Spending, Spent
from roundhouse.ops_server import Address

PATIENCE_SECONDS = 1

_Answer = TypeVar("_Answer", Snapshot, Spent)


class Peers:
    def __init__(self, session: aiohttp.ClientSession, identity: str, service: Address | None) -> None:
        self._session = session
        self._identity = identity
        self._service = service

    async def reports(self, token: str) -> tuple[list[Report], bool]:
        """One from each other gateway that answered in time, and whether all did."""
        snapshots, is_complete = await self._ask_all(USAGE_PATH, Snapshot, token)
        return [each.models for each in snapshots], is_complete

    async def spending(self, token: str) -> dict[str, Spending]:
        answers, _ = await self._ask_all(SPENT_PATH, Spent, token)
        return {each.gateway: each.keys for each in answers}

    async def _ask_all(self, path: str, kind: type[_Answer], token: str) -> tuple[list[_Answer], bool]:
        if not self._service:
            return [], True
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(*self._service, type=socket.SOCK_STREAM)
        except OSError:
            return [], False
        urls = {f"http://{Address(str(each[4][0]), self._service.port)}{path}" for each in found}
        answers = await asyncio.gather(*(self._ask(url, kind, token) for url in urls))
        others = {each.gateway: each for each in answers if each and each.gateway != self._identity}
        return list(others.values()), None not in answers

    async def _ask(self, url: str, kind: type[_Answer], token: str) -> _Answer | None:
        try:
            async with self._session.get(
                url,
                headers={"Authorization": f"Bearer {token}"},
                timeout=aiohttp.ClientTimeout(total=PATIENCE_SECONDS),
                allow_redirects=False,
                raise_for_status=True,
            ) as response:
                return msgspec.json.decode(await response.read(), type=kind)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None
