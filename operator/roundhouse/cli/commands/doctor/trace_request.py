"""Sends one chat request, and measures around it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import quote

import httpx

from roundhouse.api.errors import RoundhouseError
from roundhouse.cli.client.gateway import Gateway
from roundhouse.cli.client.models import ROUTE, Listing, ModelState, parsed
from roundhouse.cli.client.streaming import Timed, timed_chat
from roundhouse.cli.commands.doctor.advice import Setup, judge_request
from roundhouse.cli.commands.doctor.breakdown import Trace
from roundhouse.cli.commands.doctor.counters import Scrapes, growth
from roundhouse.cli.commands.doctor.findings import Finding, broken, unknown, warning

CHECK = "request"
POLL_SECONDS = 0.25
_PINGS = 3
_PROMPT = (
    "A roundhouse is where a railway keeps its engines. Each has a stall of its own, and a turntable in the "
    "middle turns it onto the line. Crews light the fires before dawn, oil the rods, take on coal and water, "
    "and note each fault for the fitters, who work through the night. Describe a whole day in such a place, "
    "hour by hour, in as much detail as you can."
)


@dataclass(frozen=True)
class Question:
    prompt: str | None
    max_tokens: int
    seconds: float


class Instruments(Protocol):
    async def gateway_counters(self) -> Scrapes: ...
    async def engine_counters(self) -> Scrapes: ...
    async def hardware(self) -> list[Finding]: ...


async def model_state(gateway: Gateway, name: str) -> ModelState | None:
    listing = parsed(Listing, await gateway.call("GET", ROUTE))
    return next((model for model in listing.data if model.full_name == name), None)


class Follower:
    """`asked` is the name in the request, and `endpoint` the full name that it stands for."""

    def __init__(self, gateway: Gateway, asked: str, endpoint: str, instruments: Instruments | None) -> None:
        self._gateway = gateway
        self._asked = asked
        self._endpoint = endpoint
        self._instruments = instruments
        self._answering = asyncio.Event()
        self._status = 0
        self._latest: ModelState | None = None
        self._seen_waiting = 0.0
        self._others = 0
        self._blind: dict[str, Finding] = {}

    async def follow(self, question: Question, setup: Setup) -> list[Finding]:
        hardware = asyncio.create_task(self._hardware())
        try:
            outcome = await self._trace(question)
        except TimeoutError:
            outcome = self._late(question)
        except RoundhouseError as error:
            outcome = self._refused(error)
        finally:
            self._answering.set()
            devices = await hardware
        if isinstance(outcome, Trace):
            return [*devices, *self._blind.values(), judge_request(outcome, setup, devices)]
        return [*devices, outcome]

    async def _hardware(self) -> list[Finding]:
        """While it answers, since a device at rest is not throttled, and a sleeper has none."""
        await self._answering.wait()
        return await self._instruments.hardware() if self._instruments else []

    async def _trace(self, question: Question) -> Trace | Finding:
        round_trip = min([await self._ping() for _ in range(_PINGS)])
        before = await self._counters()
        with suppress(RoundhouseError):  # an open model answers clients that may not list
            self._latest = await model_state(self._gateway, self._endpoint)
        start = self._latest
        self._others = start.in_flight if start else 0
        timed = await self._ask(question)
        if (taker := timed.headers.get("X-Roundhouse-Endpoint", self._endpoint)) != self._endpoint:
            message = f"{taker} answered in its place, by routing.weight or routing.fallback"
            return warning(CHECK, f"{message}, in {timed.total:.2f} s", f"roundhouse doctor {taker}")
        gateway, engine = await self._growth(before)
        return Trace(
            round_trip,
            timed.first_token,
            timed.total,
            timed.prompt_tokens and timed.prompt_tokens - (timed.cached_tokens or 0),
            timed.completion_tokens,
            was_asleep=bool(start and not start.ready_replicas),
            others=self._others,
            seen_waiting=self._seen_waiting,
            gateway=gateway,
            engine=engine,
        )

    async def _ping(self) -> float:
        """The gateway answers this by itself."""
        began = time.perf_counter()
        await self._gateway.call("GET", f"/v1/models/{quote(self._asked, safe='@')}")
        return time.perf_counter() - began

    async def _ask(self, question: Question) -> Timed:
        # A new beginning each time, or the prompt would come from the engine's cache.
        prompt = question.prompt or f"Note {secrets.token_hex(4)}. {_PROMPT}"
        body = {"model": self._asked, "messages": [{"role": "user", "content": prompt}]}

        def heard(_: str) -> None:
            self._answering.set()

        hooks = self._gateway.http.event_hooks["response"]
        hooks.append(self._note_status)
        watching = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(question.seconds):
                with self._gateway.explaining():
                    more = {"max_tokens": question.max_tokens, "temperature": 0}
                    return await timed_chat(self._gateway.http, body | more, heard, on_reasoning=heard)
        finally:
            hooks.remove(self._note_status)
            watching.cancel()
            await asyncio.wait([watching])

    async def _note_status(self, response: httpx.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code

    async def _watch(self) -> None:
        began = time.perf_counter()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._answering.is_set():
                return
            with suppress(RoundhouseError):
                asked_at = time.perf_counter() - began
                if model := await model_state(self._gateway, self._endpoint):
                    self._latest = model
                    self._others = max(self._others, model.in_flight - 1)
                    if model.waiting:
                        self._seen_waiting = asked_at + POLL_SECONDS / 2

    async def _counters(self) -> tuple[Scrapes | None, Scrapes | None]:
        if not self._instruments:
            return None, None
        return await asyncio.gather(
            self._read("the gateways' counters", self._instruments.gateway_counters),
            self._read("the engine's counters", self._instruments.engine_counters),
        )

    async def _read(self, what: str, scrape: Callable[[], Awaitable[Scrapes]]) -> Scrapes | None:
        try:
            return await scrape()
        except RoundhouseError as error:
            self._blind[what] = unknown(CHECK, f"{what}: {error}")
            return None

    async def _growth(
        self, before: tuple[Scrapes | None, Scrapes | None]
    ) -> tuple[dict[str, float] | None, dict[str, float]]:
        (gateways, engines), (gateways_now, engines_now) = before, await self._counters()
        gateway, engine = None, {}
        with suppress(RoundhouseError):  # text that is no metrics tells nothing
            if gateways and gateways_now and gateways.keys() == gateways_now.keys():
                gateway = growth(gateways, gateways_now, model=self._endpoint)
            if engines is not None and engines_now:
                engine = growth(engines, engines_now)
        return gateway, engine

    def _late(self, question: Question) -> Finding:
        model, limit = self._latest, f"within {question.seconds:g} s"
        if self._answering.is_set():
            return warning(CHECK, f"the answer did not end {limit}", "raise --timeout, or lower --max-tokens")
        if model and not model.ready_replicas:
            return warning(CHECK, f"it did not wake {limit}: {model.step}", "raise --timeout")
        if model and (model.waiting or self._others):
            load = (
                f"{model.in_flight} requests are at its engines, and {model.waiting} in the gateway's queue"
            )
            return warning(CHECK, f"no answer began {limit}: {load}", "raise replicas or scaling.maxReplicas")
        return broken(CHECK, f"no answer began {limit}", f"roundhouse logs {self._endpoint}")

    def _refused(self, error: RoundhouseError) -> Finding:
        if self._status == httpx.codes.TOO_MANY_REQUESTS:
            return warning(CHECK, f"it was turned away: {error}")
        if self._status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return unknown(CHECK, error)
        if httpx.codes.is_client_error(self._status):  # the fault is this request's, and not the model's
            return unknown(CHECK, error, "if it is too long, give a short --prompt and fewer --max-tokens")
        return broken(CHECK, str(error))
