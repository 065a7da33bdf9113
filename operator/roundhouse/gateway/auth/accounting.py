"""Charges each request to its API key's rate limits, and records how the request ended."""

import asyncio

from roundhouse.api.keys import ApiKey
from roundhouse.engines.traits import COUNT_TOKENS
from roundhouse.gateway.auth.peers import Peers
from roundhouse.gateway.auth.ratelimit import RateLimiter
from roundhouse.gateway.context import RequestContext, RequestOutcome
from roundhouse.gateway.discovery.source import DiscoverySource
from roundhouse.gateway.protocols.usage import estimate_tokens
from roundhouse.gateway.routes import Route
from roundhouse.gateway.telemetry.access_log import AccessLog
from roundhouse.gateway.telemetry.metrics import GatewayMetrics

PEER_SYNC_SECONDS = 1


class Accounting:
    """Connects each request to the rate limiter at its start, and to the metrics and log at its end."""

    def __init__(
        self, rate_limiter: RateLimiter, metrics: GatewayMetrics, access_log: AccessLog | None
    ) -> None:
        self._rate_limiter = rate_limiter
        self._metrics = metrics
        self._access_log = access_log

    def admit(self, context: RequestContext, key: ApiKey, route: Route) -> None:
        """Charge the request and its estimated tokens to the API key, or raise a 429 if over a limit.

        This runs before the body is read, so that a refusal costs nothing. The estimate comes from
        Content-Length. The charge is kept in `context.charge`, which stays None for a key without limits.
        """
        if key.rates or key.user_rates:
            body_bytes = context.http_request.content_length if route.estimates_tokens else 0
            context.charge = self._rate_limiter.admit(key, context.user, estimate_tokens(body_bytes or 0))

    def charge_for_body(self, context: RequestContext, key: ApiKey, route: Route, body_bytes: int) -> None:
        """Charge more tokens in advance if the body has turned out larger than its headers said.

        That happens with a chunked or compressed body. Raises a 429 if the token limit is used up by now.
        """
        if context.charge and route.estimates_tokens and estimate_tokens(body_bytes) > context.charge.advance:
            self._rate_limiter.increase_advance(key, context.charge, estimate_tokens(body_bytes))

    def finish(self, context: RequestContext, outcome: RequestOutcome) -> None:
        """Replace the estimate with the real token counts, and record the request in metrics and the log."""
        seconds = context.elapsed_seconds
        uses_tokens = context.route and context.route.path != COUNT_TOKENS
        # The prompt's tokens, the completion's tokens, and whether either count is an estimate.
        tokens = context.meter.tokens() if uses_tokens else (0, 0, False)
        prompt_tokens, completion_tokens, _ = tokens
        if context.charge:
            self._rate_limiter.settle(context.charge, prompt_tokens + completion_tokens)
        self._metrics.record_request(
            context, outcome.status, seconds, prompt_tokens=prompt_tokens, completion_tokens=completion_tokens
        )
        if self._access_log:
            self._access_log.record(context, outcome, seconds, tokens)

    async def sync_with_peers(self, peers: Peers, source: DiscoverySource) -> None:
        """Add the other gateways' spending to this gateway's rate limiter every second, until cancelled.

        This makes each rate limit hold for all gateways together, give or take a second's requests.
        """
        while True:
            await asyncio.sleep(PEER_SYNC_SECONDS)
            self._rate_limiter.forget_idle()
            limited_keys = {key.name: key for key in source.keys.values() if key.rates or key.user_rates}
            spending = await peers.spending(source.ops_token) if limited_keys else {}
            self._rate_limiter.merge_peer_spending(spending, limited_keys)
