"""Holds a stream of demand from each gateway pod."""

import asyncio
import base64
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress

import httpx
import msgspec

from roundhouse.api import demand as wire
from roundhouse.api.names import Object, component_selector
from roundhouse.api.pods import has_ended
from roundhouse.autoscaling.demand import Demand, DemandBook
from roundhouse.controller import clock
from roundhouse.kube import kinds
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Cache

log = logging.getLogger(__name__)

_SELECTOR = component_selector("gateway")
_TIMEOUT = httpx.Timeout(wire.HEARTBEAT_SECONDS * 5, connect=2)
_RETRY_SECONDS = 0.25
_FIRST_REPORTS_SECONDS = 3
_COMPLAIN_AFTER_TRIES = 60


class Gateways:
    def __init__(self, client: Client, home: str, on_change: Callable[[str, Demand], None]) -> None:
        """`on_change` takes a model's full name and its demand before the change."""
        self.book = DemandBook(clock.timestamp())
        self._client = client
        self._home = home
        self._on_change = on_change
        self._changed = asyncio.Event()
        self._following = asyncio.Event()
        self._token: str | None = None
        self._pods = Cache(
            client, kinds.POD, namespaces=[home], selector=_SELECTOR, on_change=lambda *_: self._changed.set()
        )

    async def run(self) -> None:
        followed: dict[tuple[str, str], asyncio.Task[None]] = {}
        unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with (
            httpx.AsyncClient(timeout=_TIMEOUT, limits=unlimited, trust_env=False) as http,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._pods.run())
            await self._pods.synced.wait()
            while True:
                self._changed.clear()
                running = {_identity(pod) for pod in self._pods if _has_address(pod)}
                for gateway in followed.keys() - running:
                    followed.pop(gateway).cancel()
                    self._tell(self.book.ended(str(gateway), clock.timestamp()))
                for gateway in running - followed.keys():
                    self.book.expect(str(gateway), clock.timestamp())
                    followed[gateway] = tasks.create_task(self._follow(http, str(gateway), gateway[1]))
                self._following.set()
                await self._changed.wait()

    async def until_heard(self) -> None:
        """So that a successor does not decide on the waiters of one gateway alone."""
        await self._following.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_REPORTS_SECONDS):
                while self.book.unheard:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

    async def _follow(self, http: httpx.AsyncClient, gateway: str, address: str) -> None:
        url = httpx.URL(scheme="http", host=address, port=wire.OPERATIONS_PORT, path=wire.DEMAND_PATH)
        failures = 0
        while True:
            try:
                self._token = self._token or await self._shared_token()
                async with http.stream(
                    "GET", url, headers={"Authorization": f"Bearer {self._token}"}
                ) as answer:
                    if answer.status_code == httpx.codes.UNAUTHORIZED:
                        self._token = None  # the Secret may have been replaced
                    answer.raise_for_status()
                    failures, is_first = 0, True
                    async for line in answer.aiter_lines():
                        report = msgspec.json.decode(line, type=wire.Report)
                        self._tell(self.book.heard(gateway, report, is_first, clock.timestamp()))
                        is_first = False
            except (httpx.HTTPError, msgspec.DecodeError, ApiError) as error:
                failures += 1
                if failures % _COMPLAIN_AFTER_TRIES == 0:
                    # Not httpx's own words, which may quote the header.
                    cause = error if isinstance(error, ApiError) else type(error).__name__
                    log.warning("no demand from %s (%s): its requests wake no model", url, cause)
            self._tell(self.book.missed(gateway, clock.timestamp()))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _shared_token(self) -> str:
        secret = await self._client.find(kinds.SECRET.path(self._home, wire.SECRET))
        if secret is None:
            metadata = {"name": wire.SECRET, "labels": {wire.SECRET_LABEL: "true"}}
            new = {"metadata": metadata, "stringData": {wire.SECRET_KEY: secrets.token_urlsafe(32)}}
            secret = await self._client.call("POST", kinds.SECRET.path(self._home), new)
        return (
            base64.b64decode(secret.get("data", {}).get(wire.SECRET_KEY, ""))
            .decode("ascii", "ignore")
            .strip()
        )

    def _tell(self, changes: dict[str, Demand]) -> None:
        for model, before in changes.items():
            self._on_change(model, before)


def _has_address(pod: Object) -> bool:
    return bool(pod.get("status", {}).get("podIP")) and not has_ended(pod)


def _identity(pod: Object) -> tuple[str, str]:
    return pod["metadata"]["uid"], pod["status"]["podIP"]
