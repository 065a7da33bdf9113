"""Roundhouse's own routes: what is loaded where, and loading and unloading on request."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from roundhouse.api.demand import Report
from roundhouse.api.durations import worded
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.auth.peers import Peers
from roundhouse.gateway.balancing.demand import Demand
from roundhouse.gateway.balancing.retry import RETRY_AFTER_SECONDS, unavailable
from roundhouse.gateway.discovery.source import Directory, latest
from roundhouse.gateway.discovery.table import Model
from roundhouse.gateway.errors import GatewayError, try_later
from roundhouse.gateway.handlers.models import overview_entry
from roundhouse.gateway.routes import LOAD, OVERVIEW, Target

UNLOAD_SECONDS = 30
# For the operator to see a load and retry a failed start.
RETRY_SECONDS = 5
# The command before this one may have gone to a gateway whose watch is a little ahead.
CATCH_UP_SECONDS = 0.25
STATUS_SECONDS = 1
_LOOK_SECONDS = 0.05


class Management:
    def __init__(self, directory: Directory, demand: Demand, peers: Peers) -> None:
        self._directory = directory
        self._demand = demand
        self._peers = peers

    async def answer(self, target: Target, caller: Caller) -> dict[str, Any]:
        if target.route is OVERVIEW:
            caller.require_key()
            reports, complete = await self._reports()
            models = sorted(
                self._directory.table.models.values(), key=lambda each: (each.namespace, each.name)
            )
            data = [self._entry(model, reports, caller) for model in models if caller.may_use(model)]
            key = caller.key.name if caller.key else None
            return {"object": "list", "complete": complete, "key": key, "data": data}

        model = caller.as_admin().resolve(target.item or "", self._directory.table).through("")
        if not model.wake_seconds:
            message = "This gateway serves a routes file: it does not start or stop engines."
            raise GatewayError(400, "route_not_supported", message)
        await (self._load(model) if target.route is LOAD else self._unload(model))
        await self._await_phase(model, ready=target.route is LOAD)
        reports, _ = await self._reports()
        return self._entry(latest(self._directory, model), reports, caller)

    def _entry(self, model: Model, reports: list[Report], caller: Caller) -> dict[str, Any]:
        message = caller.censored(model.summary.message, self._directory.table)
        return overview_entry(model, reports) | {"message": message, "manageable": _may_manage(caller, model)}

    async def _reports(self) -> tuple[list[Report], bool]:
        reports, complete = await self._peers.reports(self._directory.token)
        return [self._demand.snapshot(), *reports], complete

    async def _load(self, model: Model) -> None:
        """Waits for the kubelet's verdict, or a pool could take the device from a start that nobody wants."""
        known_failure, retry_awaited = model.failed_start, model.stuck
        with self._demand.loading(model.full_name):
            async with aclosing(self._follow(model)) as states:
                async for now, waited in states:
                    if now.ready_replicas and not now.stopped:
                        return
                    retry_awaited = retry_awaited and now.stuck and not now.stopped and waited < RETRY_SECONDS
                    if now.failed_start not in ("", known_failure) or (now.stuck and not retry_awaited):
                        raise unavailable(now, "could not be loaded")
                    if waited >= now.wake_seconds:
                        timeout = worded(now.wake_seconds)
                        raise unavailable(now, f"was not ready within its scaling.wakeTimeout of {timeout}")

    async def _unload(self, model: Model) -> None:
        """Only the pods of this moment count: a request or a load may bring new ones at once."""
        async with aclosing(self._follow(model)) as states:
            now, _ = await anext(states)
            known = now.live_pods
            if _is_unloaded(now, known):
                return
            with self._demand.unloading(model.full_name):
                async for now, waited in states:
                    if _is_unloaded(now, known):
                        return
                    if waited >= UNLOAD_SECONDS:
                        message = (
                            f"The operator has not put {now.full_name} to sleep in {UNLOAD_SECONDS} s. "
                            "Check that it is running, and that no requests wait for the model."
                        )
                        raise try_later(503, "unload_timeout", message, seconds=RETRY_AFTER_SECONDS)

    async def _await_phase(self, model: Model, *, ready: bool) -> None:
        """The status follows the pods by a moment, and the answer should not contradict itself."""
        deadline = time.monotonic() + STATUS_SECONDS
        while time.monotonic() < deadline:
            now = latest(self._directory, model)
            if (now.state == "Ready") == ready or bool(now.ready_replicas) != ready:
                return
            await asyncio.sleep(_LOOK_SECONDS)

    async def _follow(self, model: Model) -> AsyncGenerator[tuple[Model, float], None]:
        """The model as it now is, and the seconds that have passed, without end."""
        began = time.monotonic()
        await asyncio.sleep(CATCH_UP_SECONDS)
        while True:
            yield latest(self._directory, model), time.monotonic() - began
            await asyncio.sleep(_LOOK_SECONDS)


def _may_manage(caller: Caller, model: Model) -> bool:
    is_admin = not caller.key or caller.key.admin
    return bool(model.wake_seconds) and is_admin and caller.as_admin().may_use(model)


def _is_unloaded(model: Model, known: set[str]) -> bool:
    if known:
        return known.isdisjoint(model.live_pods)
    return model.stopped or model.state in ("Sleeping", "Stopped", "Failed")
