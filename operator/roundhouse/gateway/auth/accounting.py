"""Charge each request to its key, and record how it ended."""

import asyncio

from roundhouse.api.keys import ApiKey
from roundhouse.engines.traits import COUNT_TOKENS
from roundhouse.gateway.auth.peers import Peers
from roundhouse.gateway.auth.ratelimit import Allowances
from roundhouse.gateway.context import Exchange
from roundhouse.gateway.discovery.source import Directory
from roundhouse.gateway.protocols.usage import guessed_tokens
from roundhouse.gateway.routes import Route
from roundhouse.gateway.telemetry.access_log import AccessLog
from roundhouse.gateway.telemetry.metrics import Metrics

SHARE_SECONDS = 1


class Accounting:
    def __init__(self, allowances: Allowances, metrics: Metrics, log: AccessLog | None) -> None:
        self._allowances = allowances
        self._metrics = metrics
        self._log = log

    def admit(self, exchange: Exchange, key: ApiKey, route: Route) -> None:
        """Before the body is read, so that a refusal costs nothing."""
        if key.rates or key.user_rates:
            size = exchange.request.content_length if route.counts_tokens else 0
            exchange.charge = self._allowances.admit(key, exchange.user, guessed_tokens(size or 0))

    def weigh(self, exchange: Exchange, key: ApiKey, route: Route, body_bytes: int) -> None:
        """A chunked or compressed body is larger than its headers said."""
        if exchange.charge and route.counts_tokens and guessed_tokens(body_bytes) > exchange.charge.advance:
            self._allowances.raise_advance(key, exchange.charge, guessed_tokens(body_bytes))

    def close(self, exchange: Exchange) -> None:
        seconds = exchange.seconds
        is_counted = exchange.route and exchange.route.path != COUNT_TOKENS
        tokens = prompt, completion, _ = exchange.meter.tokens() if is_counted else (0, 0, False)
        if exchange.charge:
            self._allowances.settle(exchange.charge, prompt + completion)
        self._metrics.finished(exchange, seconds, prompt, completion)
        if self._log:
            self._log.record(exchange, seconds, tokens)

    async def share_with(self, peers: Peers, directory: Directory) -> None:
        """Makes each limit one for all gateways, give or take a second's requests."""
        while True:
            await asyncio.sleep(SHARE_SECONDS)
            self._allowances.forget_idle()
            keys = {key.name: key for key in directory.keys.values() if key.rates or key.user_rates}
            self._allowances.hear(await peers.spending(directory.token) if keys else {}, keys)
