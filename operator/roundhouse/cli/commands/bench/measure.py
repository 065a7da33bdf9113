"""Warms one model up, then keeps a fixed number of requests in flight."""

import asyncio
import time
from dataclasses import dataclass, field
from random import Random

from roundhouse.api.errors import RoundhouseError
from roundhouse.cli.client.gateway import Gateway
from roundhouse.cli.client.streaming import Timed, timed_chat
from roundhouse.cli.commands.bench.workload import Workload


@dataclass(frozen=True)
class Measured:
    model: str
    warm_up: float | None
    """The first request's time to its first token, with any wake. None if it failed, which ends the run."""
    seconds: float = 0.0
    answers: list[Timed] = field(default_factory=list)
    errors: list[RoundhouseError] = field(default_factory=list)


async def measure(connection: Gateway, path: str, model: str, workload: Workload) -> Measured:
    random = Random()  # unseeded: the server may remember the last benchmark's prompts

    async def ask() -> Timed | RoundhouseError:
        try:
            with connection.explaining():
                return await timed_chat(connection.http, workload.body(model, random), path=path)
        except RoundhouseError as error:
            return error

    async def batch(requests: int) -> list[Timed | RoundhouseError]:
        turns = iter(range(requests))

        async def client() -> list[Timed | RoundhouseError]:
            return [await ask() for _ in turns]

        clients = await asyncio.gather(*(client() for _ in range(workload.concurrency)))
        return [outcome for outcomes in clients for outcome in outcomes]

    first = await ask()
    if isinstance(first, RoundhouseError):
        return Measured(model, None, errors=[first])
    if workload.concurrency > 1:  # opens the connections, and lets the engine meet this batch size
        await batch(workload.concurrency)
    started = time.perf_counter()
    outcomes = await batch(workload.runs)
    return Measured(
        model,
        first.first_token,
        time.perf_counter() - started,
        [each for each in outcomes if isinstance(each, Timed)],
        [each for each in outcomes if isinstance(each, RoundhouseError)],
    )
