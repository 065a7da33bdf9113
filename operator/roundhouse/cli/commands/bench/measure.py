"""Measures one model: warms it up, then keeps a fixed number of requests in flight."""

import asyncio
import time
from random import Random

from roundhouse.api.errors import RoundhouseError
from roundhouse.cli.client.completion import TimedCompletion
from roundhouse.cli.client.gateway import GatewayClient
from roundhouse.cli.client.streaming import stream_chat
from roundhouse.cli.commands.bench.report import Measurement
from roundhouse.cli.commands.bench.workload import Workload

_Outcome = TimedCompletion | RoundhouseError


async def measure(client: GatewayClient, path: str, model: str, workload: Workload) -> Measurement:
    """Warm the model up, and then time the workload's requests to the chat route `path`.

    If the first warm-up request fails, nothing more is sent, and the result holds only that error.
    """
    random = Random()  # unseeded, because the server may have cached the last benchmark's prompts

    async def send_one() -> _Outcome:
        """Send one request, and return its completion or its error."""
        try:
            with client.explaining_connection_errors():
                return await stream_chat(client.http, workload.request_body(model, random), path=path)
        except RoundhouseError as error:
            return error

    async def send_many(count: int) -> list[_Outcome]:
        """Send `count` requests, `workload.concurrency` at a time, and return their outcomes."""
        remaining = iter(range(count))  # shared, so that whichever sender is free takes the next request

        async def sender() -> list[_Outcome]:
            """Send requests one after another, until none of the shared count remains."""
            return [await send_one() for _ in remaining]

        by_sender = await asyncio.gather(*(sender() for _ in range(workload.concurrency)))
        return [outcome for outcomes in by_sender for outcome in outcomes]

    first = await send_one()
    if isinstance(first, RoundhouseError):
        return Measurement(model, warm_up_seconds=None, errors=[first])
    if workload.concurrency > 1:  # opens the connections, and warms the engine up for this batch size
        await send_many(workload.concurrency)
    started = time.perf_counter()
    outcomes = await send_many(workload.runs)
    return Measurement(
        model,
        warm_up_seconds=first.first_token,
        seconds=time.perf_counter() - started,
        completions=[outcome for outcome in outcomes if isinstance(outcome, TimedCompletion)],
        errors=[outcome for outcome in outcomes if isinstance(outcome, RoundhouseError)],
    )
