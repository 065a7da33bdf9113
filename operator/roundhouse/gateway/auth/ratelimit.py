"""Limits the requests and tokens per minute of each API key, and of each end user of a key.

A request's tokens are known only when it ends. So it is charged an estimate when it is admitted (the
*advance*), and the difference is *settled* afterwards. Gateways share no store: each polls the others'
running totals and adds their growth to its own buckets. The rate limit libraries can do neither.
"""

import hashlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from roundhouse.api.demand import Spending
from roundhouse.api.keys import ApiKey, Rates
from roundhouse.gateway.errors import GatewayError

MAX_USERS_PER_KEY = 10_000
"""The most buckets that one key has at a time. Further users share one bucket."""

# A bucket's owner is an end user's digest or one of these two. Gateways send owners to each other.
_KEY_ITSELF = ""
_FURTHER_USERS = "others"

_SECONDS_PER_MINUTE = 60
_MAX_DEBT_MINUTES = 60
# An empty bucket is kept this long, so that other gateways read its last totals before it disappears.
_IDLE_SECONDS = 10


@dataclass(slots=True)
class LeakyBucket:
    """The recent spending of one key or end user. A whole minute's limit may be spent in one burst."""

    # The limits per minute, which are also how fast the levels fall. 0 means no limit.
    rates: Rates
    leaked_at: float
    # The levels: what has been spent through any gateway and has not leaked away yet.
    requests: float = 0
    tokens: float = 0
    # The totals that were spent through this gateway since the bucket was created.
    local_requests: int = 0
    local_tokens: int = 0
    # Requests that are admitted and not settled yet.
    in_flight: int = 0
    # When this gateway last charged the bucket; 0 if only other gateways have.
    charged_at: float = 0

    @property
    def is_empty(self) -> bool:
        """Whether all spending has leaked away, and no admitted request is still running."""
        return not (self.requests or self.tokens or self.in_flight)

    def leak(self, now: float) -> None:
        """Lower `requests` and `tokens` by what the limits allow for the time since the last call.

        `tokens` is first capped at an hour's limit, so that no request locks its key out for longer.
        """
        minutes = (now - self.leaked_at) / _SECONDS_PER_MINUTE
        self.leaked_at = now
        self.requests = max(0, self.requests - minutes * self.rates.requests) if self.rates.requests else 0
        debt = min(self.tokens, self.rates.tokens * _MAX_DEBT_MINUTES)
        self.tokens = max(0, debt - minutes * self.rates.tokens)

    def spend(self, requests: int, tokens: int, now: float) -> None:
        """Record spending through this gateway. Negative `tokens` refund part of an advance."""
        self.requests += requests
        self.tokens = max(0, self.tokens + tokens)
        self.local_requests += requests
        self.local_tokens += tokens
        self.charged_at = now

    def time_until_room(self) -> tuple[float, str]:
        """Return the seconds until one more request fits, and which limit decides: "requests" or "tokens".

        The seconds are 0 or less if a request fits at once.
        """
        rates = self.rates
        request_minutes = (self.requests + 1 - rates.requests) / rates.requests if rates.requests else 0
        token_minutes = (self.tokens + 1 - rates.tokens) / rates.tokens if rates.tokens else 0
        if request_minutes > token_minutes:
            return request_minutes * _SECONDS_PER_MINUTE, "requests"
        return token_minutes * _SECONDS_PER_MINUTE, "tokens"


@dataclass(slots=True)
class Charge:
    """The buckets that a running request was charged to, and the tokens that it was charged in advance."""

    buckets: list[LeakyBucket]
    advance: int


class RateLimiter:
    """Holds the buckets of all keys and end users."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By the key's name, and then by owner.
        self._buckets: dict[str, dict[str, LeakyBucket]] = {}
        # The totals that each other gateway reported last, by gateway id.
        self._peer_totals: dict[str, Spending] = {}

    def admit(self, key: ApiKey, user: str, estimated_tokens: int) -> Charge:
        """Charge one request and its estimated tokens to the API key and its end user, or raise a 429.

        Pass the result to `settle` when the request ends. The tokens are charged in advance, because many
        simultaneous requests would otherwise all find the token limit unspent.
        """
        now = self._clock()
        owners = (_KEY_ITSELF, _digest(user)) if key.user_rates else (_KEY_ITSELF,)
        buckets = []
        for owner in owners:
            if bucket := self._current_bucket(key, owner, now):
                seconds, unit = bucket.time_until_room()
                if seconds > 0:
                    raise _limit_exceeded(key, bucket, unit, seconds, is_user=owner != _KEY_ITSELF)
                buckets.append(bucket)
        for bucket in buckets:
            bucket.spend(1, estimated_tokens, now)
            bucket.in_flight += 1
        return Charge(buckets, estimated_tokens)

    def increase_advance(self, key: ApiKey, charge: Charge, estimated_tokens: int) -> None:
        """Charge more tokens in advance for a request whose size was unknown when it was admitted.

        Raises a 429 if other requests have used up the token limit in the meantime.
        """
        now = self._clock()
        for bucket in charge.buckets:
            bucket.leak(now)
            others_tokens_only = replace(bucket, requests=0, tokens=bucket.tokens - charge.advance)
            seconds, _ = others_tokens_only.time_until_room()
            if seconds > 0:
                raise _limit_exceeded(key, bucket, "tokens", seconds, is_user=bucket.rates is key.user_rates)
        for bucket in charge.buckets:
            bucket.spend(0, estimated_tokens - charge.advance, now)
        charge.advance = estimated_tokens

    def settle(self, charge: Charge, tokens: int) -> None:
        """Replace a finished request's advance with the tokens that the request really used."""
        now = self._clock()
        for bucket in charge.buckets:
            bucket.leak(now)
            bucket.spend(0, tokens - charge.advance, now)
            bucket.in_flight -= 1

    def spending(self) -> Spending:
        """Return the running totals of what was spent through this gateway, for the other gateways."""
        return {
            key_name: {
                owner: (bucket.local_requests, bucket.local_tokens)
                for owner, bucket in buckets.items()
                if bucket.charged_at
            }
            for key_name, buckets in self._buckets.items()
        }

    def merge_peer_spending(self, reports: Mapping[str, Spending], keys: Mapping[str, ApiKey]) -> None:
        """Add what other gateways have spent since their previous reports.

        `reports` are running totals by gateway id, and `keys` are by name. A gateway's first report only sets
        the baseline.
        """
        now = self._clock()
        for gateway in reports.keys() & self._peer_totals.keys():
            for key_name in reports[gateway].keys() & keys.keys():
                previous = self._peer_totals[gateway].get(key_name, {})
                for owner, totals in reports[gateway][key_name].items():
                    requests, tokens = _growth(previous.get(owner, (0, 0)), totals)
                    if (requests or tokens) and (bucket := self._current_bucket(keys[key_name], owner, now)):
                        bucket.requests += requests
                        bucket.tokens = max(0, bucket.tokens + tokens)
        self._peer_totals = dict(reports)

    def forget_idle(self) -> None:
        """Delete the buckets that are empty and have not been charged lately."""
        now = self._clock()
        for key_name, buckets in list(self._buckets.items()):
            for owner, bucket in list(buckets.items()):
                bucket.leak(now)
                if bucket.is_empty and now - bucket.charged_at > _IDLE_SECONDS:
                    del buckets[owner]
            if not buckets:
                del self._buckets[key_name]

    def _current_bucket(self, key: ApiKey, owner: str, now: float) -> LeakyBucket | None:
        """Return a bucket of the API key, created if absent and leaked up to `now`. None means no limit.

        `owner` is `_KEY_ITSELF` for the key's own bucket, or else the digest of an end user's name.
        """
        rates = key.rates if owner == _KEY_ITSELF else key.user_rates
        if not rates:
            return None
        buckets = self._buckets.setdefault(key.name, {})
        if owner != _KEY_ITSELF and owner not in buckets and len(buckets) >= MAX_USERS_PER_KEY:
            owner = _FURTHER_USERS
        if owner not in buckets:
            buckets[owner] = LeakyBucket(rates, leaked_at=now)
        bucket = buckets[owner]
        bucket.rates = rates  # the key's limits may have been edited
        bucket.leak(now)
        return bucket


def _growth(previous: tuple[int, int], current: tuple[int, int]) -> tuple[int, int]:
    """Return the (requests, tokens) that another gateway spent between two reports of a bucket's totals."""
    previous_requests, previous_tokens = previous
    requests, tokens = current
    if requests < previous_requests:  # the bucket was deleted and created again, so its totals began at 0
        return current
    return requests - previous_requests, tokens - previous_tokens


def _digest(user: str) -> str:
    """Return a short hash of an end user's name, which the client chooses and which may be of any length."""
    return hashlib.blake2s(user.encode(errors="surrogateescape"), digest_size=8).hexdigest()


def _limit_exceeded(
    key: ApiKey, bucket: LeakyBucket, unit: str, seconds: float, *, is_user: bool
) -> GatewayError:
    """Return the 429 for a full bucket, which is an end user's if `is_user` and else the key's own.

    `unit` is the limit that was reached, "requests" or "tokens". `seconds` is the time until there is room.
    """
    who = f"This user of the key {key.name}" if is_user else f"The key {key.name}"
    limit = getattr(bucket.rates, unit)
    retry_after = math.ceil(seconds)
    message = f"{who} has reached its limit of {limit} {unit} a minute. Try again in {retry_after} s."
    return GatewayError(429, "rate_limit_exceeded", message, headers={"Retry-After": str(retry_after)})
