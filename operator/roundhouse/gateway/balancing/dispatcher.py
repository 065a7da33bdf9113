"""Give each request a place on a replica: at once, or after holding it until its turn."""

import asyncio
import time
from enum import StrEnum

import aiohttp

from roundhouse.api.durations import worded
from roundhouse.gateway.balancing import health_check as probing
from roundhouse.gateway.balancing.demand import Demand
from roundhouse.gateway.balancing.load_balancer import Balancer
from roundhouse.gateway.balancing.queue import Line, Lines, Waiter
from roundhouse.gateway.balancing.retry import Attempts, unavailable
from roundhouse.gateway.body.buffer import Upload
from roundhouse.gateway.context import Exchange
from roundhouse.gateway.discovery.source import Directory, latest
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import GatewayError, try_later
from roundhouse.gateway.protocols.sse import asks_for_events
from roundhouse.gateway.routes import Route
from roundhouse.gateway.telemetry.metrics import Metrics

KEEP_ALIVE_SECONDS = 10
# Where there is no wakeTimeout.
QUEUE_SECONDS = 600


class Ending(StrEnum):
    RELEASED = "released"
    CLIENT_LEFT = "client_left"
    TIMEOUT = "timeout"
    FAILED = "failed"
    QUEUE_FULL = "queue_full"
    GATEWAY_STOPPED = "gateway_stopped"


class Dispatcher:
    """A request passes from waiting to in flight in one step, so demand and drain queries never miss it."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        directory: Directory,
        lines: Lines,
        demand: Demand,
        metrics: Metrics,
    ) -> None:
        self.balancer = Balancer()
        self._session = session
        self._directory = directory
        self._lines = lines
        self._demand = demand
        self._metrics = metrics
        self._closed = False

    def take(self, model: Model, candidates: list[Backend], conversation: int | None) -> Backend | None:
        """A place, if one is free. It must be given back."""
        if not (with_room := self.balancer.with_room(candidates)):
            return None
        self._demand.began(model.full_name)
        return self.balancer.acquire(with_room, conversation)

    def give_back(self, name: str, backend: Backend, *, reached_engine: bool) -> None:
        self.balancer.release(backend)
        self._demand.ended(name, reached_engine=reached_engine)
        if name in self._lines.by_model and backend.capacity:
            self.review(name)

    async def hold(
        self, exchange: Exchange, model: Model, route: Route, attempts: Attempts, upload: Upload
    ) -> Backend:
        """For a request that could take no place. Returns one, which must be given back."""
        waiter = self._admit(model, route, attempts, exchange.key, upload.size)
        began, loop = time.monotonic(), asyncio.get_running_loop()
        due = waiter.since + (model.wake_seconds or QUEUE_SECONDS)
        timer = loop.call_later(max(0, due - began), self._expire, waiter)
        try:
            await asyncio.wait([waiter.verdict], timeout=KEEP_ALIVE_SECONDS)
            if not waiter.verdict.done() and not asks_for_events(route, upload.body):
                await asyncio.wait([waiter.verdict])
            while not waiter.verdict.done():
                await exchange.keep_alive()
                await asyncio.wait([waiter.verdict], timeout=KEEP_ALIVE_SECONDS)
        except BaseException:
            if not waiter.verdict.done():
                self._dismiss(waiter, Ending.CLIENT_LEFT)
            elif isinstance(place := waiter.verdict.result(), Backend):
                self.give_back(model.full_name, place, reached_engine=False)
            raise
        finally:
            timer.cancel()
            self._metrics.hold_duration.labels(model.full_name).observe(time.monotonic() - began)
        if isinstance(verdict := waiter.verdict.result(), GatewayError):
            raise verdict
        return verdict

    def review(self, name: str) -> None:
        """Lets those go on who can, after something has changed for this model."""
        if not (line := self._lines.by_model.get(name)):
            return
        model = self._directory.get(name)
        for waiter in line.in_turn():
            if model and model.backends and not self.balancer.with_room(model.backends):
                break
            waiter.model = latest(self._directory, waiter.model)
            try:
                candidates = waiter.attempts.candidates(waiter.model, waiter.route)
            except GatewayError as error:
                self._settle(waiter, error, Ending.FAILED)
                continue
            if backend := self.take(waiter.model, candidates, waiter.attempts.conversation):
                line.had_turn(waiter.key)
                self._settle(waiter, backend, Ending.RELEASED)
        if model and line.waiters:
            self._arrange_checks(line, model)

    def close(self) -> None:
        """Tells those who still wait to ask again, which takes them to another gateway."""
        self._closed = True
        for line in list(self._lines.by_model.values()):
            for waiter in list(line.waiters):
                self._settle(waiter, _stopping(), Ending.GATEWAY_STOPPED)

    def _admit(self, model: Model, route: Route, attempts: Attempts, key: str, body_bytes: int) -> Waiter:
        if self._closed:
            raise _stopping()
        latecomer = False
        if attempts.held_since is None:
            has_replicas = bool(attempts.candidates(model, route))
            latecomer = has_replicas and not (attempts.unanswered and model.wake_seconds)
            line = self._lines.by_model.get(model.full_name)
            # Only behind a wake's backlog, or a limit that is meant to shed load would become a queue.
            if latecomer and not model.queues and (not line or line.waiters[0].latecomer):
                message = f"Model is overloaded: each replica of {model.shown_name} is at its request limit."
                raise try_later(429, "model_overloaded", message, seconds=1)
            try:
                if gives_way := self._lines.room_for(model, key, body_bytes):
                    self._settle(*gives_way, Ending.QUEUE_FULL)
            except GatewayError:
                self._metrics.holds.labels(model.full_name, Ending.QUEUE_FULL).inc()
                raise
            attempts.held_since = time.monotonic()
        verdict = asyncio.get_running_loop().create_future()
        waiter = Waiter(model, route, attempts, key, attempts.held_since, body_bytes, latecomer, verdict)
        line = self._lines.join(waiter)
        self._publish(model.full_name, line)
        self._arrange_checks(line, model)
        return waiter

    def _expire(self, waiter: Waiter) -> None:
        if not waiter.verdict.done():
            problem = "had no replica for this request within its scaling.wakeTimeout"
            error = unavailable(
                latest(self._directory, waiter.model),
                f"{problem} of {worded(time.monotonic() - waiter.since)}",
            )
            self._settle(waiter, error, Ending.TIMEOUT)

    def _settle(self, waiter: Waiter, verdict: Backend | GatewayError, ending: Ending) -> None:
        waiter.verdict.set_result(verdict)
        self._dismiss(waiter, ending)

    def _dismiss(self, waiter: Waiter, ending: Ending) -> None:
        name, line = waiter.model.full_name, self._lines.leave(waiter)
        self._metrics.holds.labels(name, ending).inc()
        self._publish(name, line)
        if not line.waiters:
            for check in line.checks.values():
                check.cancel()

    def _publish(self, name: str, line: Line) -> None:
        self._demand.holding(name, len(line.waiters), line.waiters[0].since if line.waiters else None)
        self._metrics.held.labels(name).set(len(line.waiters))

    def _arrange_checks(self, line: Line, model: Model) -> None:
        """One check for each pod that might end the wait, however many wait."""
        starting = {(each.id, True): each for each in model.starting}
        wanted = starting | {(each.id, False): each for each in model.backends if each.id in line.doubted}
        for key in [key for key, check in line.checks.items() if key not in wanted or check.done()]:
            line.checks.pop(key).cancel()
        for key, backend in wanted.items():
            if key not in line.checks:
                work = self._await_start(backend) if key in starting else self._recheck(line, model, backend)
                line.checks[key] = asyncio.create_task(work)

    async def _await_start(self, backend: Backend) -> None:
        await probing.until_started(self._session, backend.probe_url)
        self._directory.vouch_for(backend.id)

    async def _recheck(self, line: Line, model: Model, backend: Backend) -> None:
        while any(backend.id in waiter.attempts.doubted for waiter in line.waiters):
            # The pause comes first: a dying engine may answer for a moment more.
            await asyncio.sleep(probing.DOUBTED_SECONDS)
            checked_at = time.monotonic()
            if await probing.is_well(self._session, backend):
                for waiter in line.waiters:
                    waiter.attempts.forgive(backend.id, checked_at)
                self.review(model.full_name)
        line.doubted.discard(backend.id)


def _stopping() -> GatewayError:
    message = "The gateway stopped before the model was ready. Send the request again."
    return try_later(503, "gateway_stopping", message, seconds=1)
