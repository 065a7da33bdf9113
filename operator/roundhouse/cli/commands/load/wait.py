"""Asks the gateway to load or unload a model, and shows each step meanwhile."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.client.gateway import Gateway, connected
from roundhouse.cli.client.models import ROUTE, Listing, ModelState, Resolved, parsed
from roundhouse.cli.client.target import Target, full_name
from roundhouse.cli.options import Format
from roundhouse.cli.output import printable
from roundhouse.cli.terminal import say_step

Action = Literal["load", "unload"]

POLL_SECONDS = 0.5


def change(action: Action, name: str, target: Target, output: Format) -> None:
    full_name(name, target.namespace, None)  # a bad name is refused before anything connects
    answer, seconds = asyncio.run(_change(action, name, target))
    model = parsed(ModelState, answer)
    print(
        json.dumps(answer, indent=2) if output is Format.JSON else printable(outcome(action, model, seconds))
    )


def outcome(action: Action, model: ModelState, seconds: float) -> str:
    if action == "load":
        where = f" on {', '.join(model.nodes)}" if model.nodes else ""
        return f"{model.full_name} is ready{where} after {seconds:.1f} s"
    draining = "; its pods stop once their requests have finished" if model.pods else ""
    return f"{model.full_name} is unloaded{draining}"


async def endpoint_of(gateway: Gateway, model: str) -> str:
    """The name may be an alias or an adapter's, and progress is listed under the endpoint's own."""
    return parsed(Resolved, await gateway.call("GET", f"/v1/models/{quote(model, safe='@')}")).endpoint


async def state_of(gateway: Gateway, endpoint: str) -> ModelState | None:
    listed = parsed(Listing, await gateway.call("GET", ROUTE)).data
    return next((model for model in listed if model.full_name == endpoint), None)


async def _change(action: Action, name: str, target: Target) -> tuple[Object, float]:
    async with connected(target) as gateway:
        endpoint = await endpoint_of(gateway, full_name(name, target.namespace, gateway.namespace))
        started = time.monotonic()
        progress = asyncio.create_task(_show_progress(gateway, endpoint, started))
        try:
            answer = await gateway.call("POST", f"{ROUTE}/{quote(endpoint, safe='@')}/{action}", patient=True)
        finally:
            progress.cancel()
            await asyncio.wait([progress])
        return answer, time.monotonic() - started


async def _show_progress(gateway: Gateway, endpoint: str, started: float) -> None:
    shown = None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        with suppress(RoundhouseError):  # the request itself reports what matters
            if (model := await state_of(gateway, endpoint)) and model.step != shown:
                shown = model.step
                say_step(time.monotonic() - started, shown)
