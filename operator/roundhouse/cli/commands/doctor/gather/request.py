"""Sends doctor's test request, and measures what happens meanwhile.

The measurements come from the pods' Prometheus counters, from the hardware, and from the listing, which is
the gateway's report of each endpoint's state and requests.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass

import httpx

from roundhouse.api.errors import RoundhouseError
from roundhouse.cli.client.completion import TimedCompletion
from roundhouse.cli.client.gateway import GatewayClient
from roundhouse.cli.client.models import ModelState
from roundhouse.cli.client.streaming import stream_chat
from roundhouse.cli.commands.doctor.findings import Check, Finding, unknown
from roundhouse.cli.commands.doctor.gather.hardware import check_hardware
from roundhouse.cli.commands.doctor.gather.pods import EndpointPods
from roundhouse.cli.commands.doctor.judge.advice import EndpointSetup
from roundhouse.cli.commands.doctor.judge.breakdown import RequestTrace
from roundhouse.cli.commands.doctor.judge.load import Moment, Sample, load_of
from roundhouse.cli.commands.doctor.judge.request import (
    judge_error,
    judge_rerouted,
    judge_timeout,
    judge_trace,
)
from roundhouse.cli.commands.doctor.parse.prometheus import Scrapes, counter_increases
from roundhouse.cli.progress import in_background

_POLL_SECONDS = 0.25
_PING_COUNT = 3
_DEFAULT_PROMPT = (
    "A roundhouse is where a railway keeps its engines. Each has a stall of its own, and a turntable in the "
    "middle turns it onto the line. Crews light the fires before dawn, oil the rods, take on coal and water, "
    "and note each fault for the fitters, who work through the night. Describe a whole day in such a place, "
    "hour by hour, in as much detail as you can."
)


@dataclass(frozen=True)
class RequestFlags:
    """The flags for the test request. `timeout` is in seconds, and a `prompt` of None means the default."""

    prompt: str | None
    max_tokens: int
    timeout: float


@dataclass(frozen=True)
class _Metrics:
    """The metrics of the gateways and of the engines at one time. None where they could not be read."""

    gateways: Scrapes | None = None
    engines: Scrapes | None = None


class RequestTracer:
    """Sends one test request to a model, and finds out where the request's time went."""

    def __init__(
        self, gateway: GatewayClient, *, model: str, endpoint: str, pods: EndpointPods | None
    ) -> None:
        """Prepare to trace a request for `model`. `endpoint` is the NAME@NAMESPACE that serves it.

        `pods` is None if the endpoint could not be read from the cluster. Then neither counters nor hardware
        are read.
        """
        self._gateway = gateway
        self._model = model
        self._endpoint = endpoint
        self._pods = pods
        self._reply_began = asyncio.Event()
        self._http_status = 0
        self._samples: list[Sample] = []
        self._own_key: str | None = None
        self._listed_wait = 0.0
        self._scrape_failures: dict[str, Finding] = {}

    async def run(self, flags: RequestFlags, setup: EndpointSetup) -> list[Finding]:
        """Send the request, and return the findings about the hardware and about the request."""
        hardware_task = asyncio.create_task(self._check_hardware_during_reply())
        try:
            result = await self._trace(flags)
        except TimeoutError:
            result = judge_timeout(
                self._endpoint,
                flags.timeout,
                has_begun=self._reply_began.is_set(),
                model=self._samples[-1].state if self._samples else None,
                load=load_of(self._samples, self._own_key),
            )
        except RoundhouseError as error:
            result = judge_error(error, self._http_status)
        finally:
            self._reply_began.set()  # the hardware is checked even if no reply came
            hardware = await hardware_task
        if isinstance(result, RequestTrace):
            return [*hardware, *self._scrape_failures.values(), judge_trace(result, setup, hardware)]
        return [*hardware, result]

    async def _check_hardware_during_reply(self) -> list[Finding]:
        """Check the hardware once the reply has begun.

        Before that a device may be idle, and so not throttled, and a sleeping model has no device at all.
        """
        await self._reply_began.wait()
        return await check_hardware(self._pods) if self._pods else []

    async def _trace(self, flags: RequestFlags) -> RequestTrace | Finding:
        """Send the request, and return its timings and how far the pods' counters rose meanwhile.

        If another endpoint served the request, return a finding that says so instead.
        """
        round_trip = min([await self._ping() for _ in range(_PING_COUNT)])
        before = await self._scrape()
        initial_state = await self._poll_state(Moment.NOT_SENT)
        was_asleep = initial_state is not None and not initial_state.ready_replicas
        completion = await self._send(flags)
        if completion.served_by is not None and completion.served_by != self._endpoint:
            return judge_rerouted(completion.served_by, completion.total)
        after = await self._scrape()
        gateway_counters, engine_counters = _increases(before, after, self._endpoint, was_asleep=was_asleep)
        prompt_tokens = completion.prompt_tokens
        return RequestTrace(
            round_trip=round_trip,
            first_token=completion.first_token,
            total=completion.total,
            prompt_tokens=prompt_tokens and prompt_tokens - (completion.cached_tokens or 0),
            completion_tokens=completion.completion_tokens,
            was_asleep=was_asleep,
            load=load_of(self._samples, self._own_key),
            listed_wait=self._listed_wait,
            gateway_counters=gateway_counters,
            engine_counters=engine_counters,
        )

    async def _ping(self) -> float:
        """Return the seconds of a network round trip: a request that needs the gateway but no engine."""
        started = time.perf_counter()
        await self._gateway.resolve_endpoint(self._model)
        return time.perf_counter() - started

    async def _send(self, flags: RequestFlags) -> TimedCompletion:
        """Send the chat request, and watch the listing meanwhile. Raises TimeoutError after --timeout."""
        # The random beginning keeps the default prompt out of the engine's prefix cache.
        prompt = flags.prompt or f"Note {secrets.token_hex(4)}. {_DEFAULT_PROMPT}"
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": flags.max_tokens,
            "temperature": 0,
        }

        def on_text(_: str) -> None:
            """Signal that the reply has begun."""
            self._reply_began.set()

        response_hooks = self._gateway.http.event_hooks["response"]
        response_hooks.append(self._record_http_status)
        try:
            async with in_background(self._watch_listing()), asyncio.timeout(flags.timeout):
                with self._gateway.explaining_connection_errors():
                    return await stream_chat(self._gateway.http, body, on_text=on_text, on_reasoning=on_text)
        finally:
            response_hooks.remove(self._record_http_status)

    async def _record_http_status(self, response: httpx.Response) -> None:
        """Remember the HTTP status of the chat request. httpx calls this hook for every response."""
        if response.request.method == "POST":  # the chat request, and not a poll of the listing
            self._http_status = response.status_code

    async def _watch_listing(self) -> None:
        """Poll the gateway until cancelled, recording other requests and the time in the queue."""
        started = time.perf_counter()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            moment = Moment.RECEIVING_REPLY if self._reply_began.is_set() else Moment.AWAITING_REPLY
            polled_at = time.perf_counter() - started
            state = await self._poll_state(moment)
            if state and state.waiting and moment is Moment.AWAITING_REPLY:
                # On average, the wait ends halfway to the next poll.
                self._listed_wait = polled_at + _POLL_SECONDS / 2

    async def _poll_state(self, moment: Moment) -> ModelState | None:
        """Fetch and remember the endpoint's state. Returns None if the gateway does not give it."""
        try:
            listing = await self._gateway.list_models()
        except RoundhouseError:  # a client without a key may use an open model, but may not list it
            return None
        self._own_key = listing.key
        if state := listing.find(self._endpoint):
            self._samples.append(Sample(moment, state))
        return state

    async def _scrape(self) -> _Metrics:
        """Fetch the current metrics of the gateways and of the engines. Empty if the pods are unknown."""
        if self._pods is None:
            return _Metrics()
        gateways, engines = await asyncio.gather(
            self._scrape_or_record_failure("the gateways' counters", self._pods.scrape_gateways()),
            self._scrape_or_record_failure("the engine's counters", self._pods.scrape_engines()),
        )
        return _Metrics(gateways, engines)

    async def _scrape_or_record_failure(self, subject: str, scrape: Awaitable[Scrapes]) -> Scrapes | None:
        """Await a scrape. If it fails, keep a finding about `subject` for the report, and return None."""
        try:
            return await scrape
        except RoundhouseError as error:
            self._scrape_failures[subject] = unknown(Check.REQUEST, f"{subject}: {error}")
            return None


def _increases(
    before: _Metrics, after: _Metrics, endpoint: str, *, was_asleep: bool
) -> tuple[dict[str, float] | None, dict[str, float]]:
    """Return how far the gateways' counters for the endpoint rose, and how far the engines' counters rose.

    The gateways' result is None, and the engines' is empty, unless the same pods responded both times. A busy
    engine may miss the first scrape, and its counters would then seem to have risen by their whole value.
    Only an endpoint that `was_asleep` may have new engine pods.
    """
    gateways = None
    engines = {}
    with suppress(RoundhouseError):  # a response that is not metrics text tells nothing
        if before.gateways and after.gateways and before.gateways.keys() == after.gateways.keys():
            gateways = counter_increases(before.gateways, after.gateways, model=endpoint)
        if before.engines is not None and after.engines:
            are_comparable = was_asleep or before.engines.keys() == after.engines.keys()
            engines = counter_increases(before.engines, after.engines) if are_comparable else {}
    return gateways, engines
