"""Requests and tokens a minute, for each key and each of its end users."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from roundhouse.api.demand import Spending
from roundhouse.api.keys import ApiKey, Rates
from roundhouse.gateway.errors import GatewayError

MOST_USERS = 10_000
"""Of one key at a time. Further ones share an allowance."""
_MINUTE = 60
_MOST_MINUTES_OF_DEBT = 60
# So that other gateways hear of the last spending, and then that the account has gone.
_KEPT_SECONDS = 10


@dataclass(slots=True)
class Account:
    """A leaky bucket for each measure. A minute's allowance may be spent at once."""

    rates: Rates
    updated: float
    requests: float = 0
    tokens: float = 0
    # Through this gateway, since the account was opened.
    own_requests: int = 0
    own_tokens: int = 0
    running: int = 0
    used: float = 0

    def leak(self, now: float) -> None:
        minutes, self.updated = (now - self.updated) / _MINUTE, now
        self.requests = max(0, self.requests - minutes * self.rates.requests) if self.rates.requests else 0
        owed = min(self.tokens, self.rates.tokens * _MOST_MINUTES_OF_DEBT)
        self.tokens = max(0, owed - minutes * self.rates.tokens)

    def spend(self, requests: int, tokens: int, now: float) -> None:
        self.requests, self.tokens = self.requests + requests, max(0, self.tokens + tokens)
        self.own_requests, self.own_tokens = self.own_requests + requests, self.own_tokens + tokens
        self.used = now

    def wait(self) -> tuple[float, str]:
        """Seconds until it may take a request, and the limit that is in the way."""
        rates = self.rates
        for_requests = (self.requests + 1 - rates.requests) / rates.requests if rates.requests else 0
        for_tokens = (self.tokens + 1 - rates.tokens) / rates.tokens if rates.tokens else 0
        return max((for_requests * _MINUTE, "requests"), (for_tokens * _MINUTE, "tokens"))


@dataclass(slots=True)
class Charge:
    accounts: list[Account]
    advance: int


class Allowances:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By key, and then by a user's digest, or "" for the key itself.
        self._accounts: dict[str, dict[str, Account]] = {}
        self._heard: dict[str, Spending] = {}

    def admit(self, key: ApiKey, user: str, guessed_tokens: int) -> Charge:
        """Charges a guess in advance, or many requests at once would all find the allowance unspent."""
        now, accounts = self._clock(), []
        for holder in ("", _digest(user)) if key.user_rates else ("",):
            if account := self._account(key, holder, now):
                seconds, measure = account.wait()
                if seconds > 0:
                    raise _refusal(key, account, measure, seconds, is_user=bool(holder))
                accounts.append(account)
        for account in accounts:
            account.spend(1, guessed_tokens, now)
            account.running += 1
        return Charge(accounts, guessed_tokens)

    def raise_advance(self, key: ApiKey, charge: Charge, guessed_tokens: int) -> None:
        """For a body whose size was not known when it was admitted. Others may have been charged since."""
        now = self._clock()
        for account in charge.accounts:
            account.leak(now)
            others = replace(account, requests=0, tokens=account.tokens - charge.advance)
            if (seconds := others.wait()[0]) > 0:
                raise _refusal(key, account, "tokens", seconds, is_user=account.rates is key.user_rates)
        for account in charge.accounts:
            account.spend(0, guessed_tokens - charge.advance, now)
        charge.advance = guessed_tokens

    def settle(self, charge: Charge, tokens: int) -> None:
        now = self._clock()
        for account in charge.accounts:
            account.leak(now)
            account.spend(0, tokens - charge.advance, now)
            account.running -= 1

    def spending(self) -> Spending:
        return {
            key: {
                holder: (each.own_requests, each.own_tokens) for holder, each in accounts.items() if each.used
            }
            for key, accounts in self._accounts.items()
        }

    def hear(self, reports: Mapping[str, Spending], keys: Mapping[str, ApiKey]) -> None:
        """Adds what other gateways have spent since they were last heard. `keys` go by name."""
        now = self._clock()
        for gateway in reports.keys() & self._heard.keys():
            for name in reports[gateway].keys() & keys.keys():
                before = self._heard[gateway].get(name, {})
                for holder, (requests, tokens) in reports[gateway][name].items():
                    known = before.get(holder, (0, 0))
                    known = known if known[0] <= requests else (0, 0)  # the account was opened again
                    if known != (requests, tokens) and (account := self._account(keys[name], holder, now)):
                        account.requests += requests - known[0]
                        account.tokens = max(0, account.tokens + tokens - known[1])
        self._heard = dict(reports)

    def forget_idle(self) -> None:
        now = self._clock()
        for key, accounts in list(self._accounts.items()):
            for holder, each in list(accounts.items()):
                each.leak(now)
                if not (each.requests or each.tokens or each.running) and now - each.used > _KEPT_SECONDS:
                    del accounts[holder]
            if not accounts:
                del self._accounts[key]

    def _account(self, key: ApiKey, holder: str, now: float) -> Account | None:
        if not (rates := key.user_rates if holder else key.rates):
            return None
        accounts = self._accounts.setdefault(key.name, {})
        if holder and holder not in accounts and len(accounts) >= MOST_USERS:
            holder = "others"
        account = accounts.get(holder) or accounts.setdefault(holder, Account(rates, now))
        account.rates = rates
        account.leak(now)
        return account


def _digest(user: str) -> str:
    return hashlib.blake2s(user.encode(errors="surrogateescape"), digest_size=8).hexdigest()


def _refusal(key: ApiKey, account: Account, measure: str, seconds: float, *, is_user: bool) -> GatewayError:
    who = f"This user of the key {key.name}" if is_user else f"The key {key.name}"
    limit, seconds = getattr(account.rates, measure), math.ceil(seconds)
    message = f"{who} has reached its limit of {limit} {measure} a minute. Try again in {seconds} s."
    return GatewayError(429, "rate_limit_exceeded", message, headers={"Retry-After": str(seconds)})
