"""Rate limits for API keys and their end users, on a virtual clock."""

import pytest

from roundhouse.api.keys import EVERYTHING, ApiKey, InvalidKeyError, with_limits
from roundhouse.gateway.auth import ratelimit
from roundhouse.gateway.errors import GatewayError


def key(**fields):
    return with_limits(ApiKey("team", "", EVERYTHING), {name: str(value) for name, value in fields.items()})


class Gateway(ratelimit.RateLimiter):
    """One gateway's rate limiter, on a clock that the test sets."""

    def __init__(self):
        self.now = 1000
        super().__init__(lambda: self.now)

    def served(self, key, count, user="", tokens=0):
        """Send up to `count` requests, and return how many were admitted before the first 429."""
        for done in range(count):
            try:
                self.settle(self.admit(key, user, 0), tokens)
            except GatewayError as error:
                self.last_error = error
                return done
        return count


def test_a_minutes_requests_may_come_at_once_and_then_return_evenly():
    gateway, team = Gateway(), key(requestsPerMinute=6)
    assert (gateway.served(team, 9), gateway.last_error.headers) == (6, {"Retry-After": "10"})
    gateway.now += 21
    assert gateway.served(team, 9) == 2
    gateway.now += 3600
    assert gateway.served(team, 9) == 6
    assert gateway.served(key(requestsPerMinute=8), 9) == 2


def test_tokens_are_a_debt_and_running_requests_count_by_their_estimate():
    gateway, team = Gateway(), key(tokensPerMinute=100)
    assert (gateway.served(team, 9, tokens=250), gateway.last_error.headers) == (1, {"Retry-After": "91"})
    gateway.now += 3600
    charge = gateway.admit(team, "", 100)
    assert gateway.served(team, 1) == 0
    gateway.settle(charge, 10)
    assert gateway.served(team, 1) == 1


def test_bodies_of_unknown_size_are_charged_once_they_are_read_and_a_debt_ends():
    gateway, team = Gateway(), key(tokensPerMinute=100)
    first, second = (gateway.admit(team, "", 0) for _ in range(2))
    gateway.increase_advance(team, first, 500)
    with pytest.raises(GatewayError, match="100 tokens"):
        gateway.increase_advance(team, second, 500)
    gateway.settle(first, 10**9)
    gateway.now += 3600
    assert gateway.served(team, 1) == 1


def test_a_users_refusal_costs_the_key_nothing_and_made_up_users_are_bounded(monkeypatch):
    gateway, team = Gateway(), key(requestsPerMinute=5, userHeader="X-User", userRequestsPerMinute=2)
    assert [gateway.served(team, 9, user) for user in ("ann", "ann", "", "cy")] == [2, 0, 2, 1]
    monkeypatch.setattr(ratelimit, "MAX_USERS_PER_KEY", 10)
    gateway, team = Gateway(), key(userHeader="X-User", userRequestsPerMinute=2)
    assert sum(gateway.served(team, 1, str(user)) for user in range(100)) == 12
    gateway.now += 61
    gateway.forget_idle()
    assert gateway.spending() == {}


def test_gateways_share_one_limit_and_count_nothing_twice():
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=10)

    def share():
        one.merge_peer_spending({"other": other.spending()}, {"team": team})
        other.merge_peer_spending({"one": one.spending()}, {"team": team})

    share()
    assert one.served(team, 4) == 4
    share()
    share()
    assert other.served(team, 9) == 6
    share()
    assert one.served(team, 9) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"requestsPerMinute": 0},
        {"tokensPerMinute": "1,000"},
        {"requestsPerMinute": ""},
        {"expires": "31/01/2030"},
        {"expires": ""},
        {"userHeader": "Authorization"},
        {"userTokensPerMinute": 5},
    ],
)
def test_a_limit_that_cannot_be_read_is_not_no_limit(fields):
    with pytest.raises(InvalidKeyError):
        key(**fields)


def test_limits_as_people_type_them():
    typed = key(requestsPerMinute=" 60\r\n", expires="2030-01-31t01:00:00+01:00\n")
    assert typed == key(requestsPerMinute=60, expires="2030-01-31")
