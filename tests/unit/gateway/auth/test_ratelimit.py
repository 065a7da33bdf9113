"""Rate limits for API keys and their end users, on a virtual clock."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.demand import Spending, SpendingReport
from roundhouse.api.keys import EVERYTHING, ApiKey, InvalidKeyError, with_limits
from roundhouse.gateway.auth import ratelimit
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.token_budget import TokenBudget

seeded = settings(derandomize=True, max_examples=100, deadline=None)


def key(**fields):
    return with_limits(ApiKey("team", "", EVERYTHING), {name: str(value) for name, value in fields.items()})


class Gateway(ratelimit.RateLimiter):
    """One gateway's rate limiter, on a clock that the test sets."""

    def __init__(self):
        self.now = 1000
        super().__init__(lambda: self.now)

    def start(self, key, budget, user=""):
        """Return the charge of a request that is let in and keeps running, or None after a 429."""
        try:
            charge = self.admit(key, user)
        except GatewayError as error:
            self.last_error = error
            return None
        try:
            self.reserve(charge, budget)
        except GatewayError as error:
            self.last_error = error
            self.settle(charge, 0)
            return None
        return charge

    def report(self):
        """Return this gateway's report as another gateway decodes it."""
        sent = msgspec.json.encode(SpendingReport(str(id(self)), *self.spending()))
        return msgspec.json.decode(sent, type=SpendingReport)

    def poll(self, key, *answering_peers):
        self.forget_idle()
        self.merge_peer_spending([peer.report() for peer in answering_peers], {key.name: key})

    def served(self, key, count, user="", tokens=0):
        """Send up to `count` requests, and return how many were admitted before the first 429."""
        for done in range(count):
            if not (charge := self.start(key, TokenBudget(), user)):
                return done
            self.settle(charge, tokens)
        return count


def wait(seconds, *gateways):
    for gateway in gateways:
        gateway.now += seconds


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
    charge = gateway.start(team, TokenBudget(100))
    assert gateway.served(team, 1) == 0
    gateway.settle(charge, 10)
    assert gateway.served(team, 1) == 1


def test_prompts_are_reserved_once_they_are_read_and_a_debt_ends():
    gateway, team = Gateway(), key(tokensPerMinute=100)
    first, second = (gateway.admit(team, "") for _ in range(2))
    gateway.reserve(first, TokenBudget(500))
    with pytest.raises(GatewayError, match="100 tokens"):
        gateway.reserve(second, TokenBudget(500))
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
    assert gateway.spending() == ({}, {})


def test_gateways_share_one_limit_and_count_nothing_twice():
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=10)

    def share():
        one.poll(team, other)
        other.poll(team, one)

    share()
    assert one.served(team, 4) == 4
    share()
    share()
    assert other.served(team, 9) == 6
    share()
    assert one.served(team, 9) == 0


@pytest.mark.parametrize(
    ("budget", "admitted"),
    [(TokenBudget(10, 1, 4096), 3), (TokenBudget(10, 16, 4096), 1), (TokenBudget(10, 1, None), 3)],
)
@pytest.mark.parametrize("limit", ["tokensPerMinute", "userTokensPerMinute"])
def test_600_requests_at_once_overrun_a_limit_by_one_of_them(limit, budget, admitted):
    gateway, team = Gateway(), key(userHeader="X-User", **{limit: 10_000})
    assert sum(bool(gateway.start(team, budget)) for _ in range(600)) == admitted
    assert gateway.last_error.headers == {"Retry-After": "1"}


def test_a_request_longer_than_the_limit_is_served_and_small_ones_beside_it():
    gateway, team = Gateway(), key(tokensPerMinute=1000)
    assert gateway.start(team, TokenBudget(10, 1, 100))
    assert gateway.start(team, TokenBudget(10, 1, 100_000))
    assert gateway.start(team, TokenBudget(10, 1, 100))
    assert not gateway.start(team, TokenBudget(10, 1, 100_000))


def test_what_a_request_did_not_use_is_free_at_once_and_a_refusal_costs_no_request():
    gateway, team = Gateway(), key(tokensPerMinute=5000, requestsPerMinute=3)
    first, _ = (gateway.start(team, TokenBudget(10, 1, None)) for _ in range(2))
    assert not any(gateway.start(team, TokenBudget(10, 1, None)) for _ in range(9))
    gateway.settle(first, 50)
    assert gateway.start(team, TokenBudget(10, 1, None))


def test_an_overestimated_prompt_pays_off_no_other_requests_debt():
    gateway, team = Gateway(), key(tokensPerMinute=100)
    long, padded = gateway.start(team, TokenBudget(1, 1, 5000)), gateway.start(team, TokenBudget(30_000))
    gateway.settle(long, 5000)
    wait(600, gateway)
    gateway.settle(padded, 1)
    assert (gateway.served(team, 1), gateway.last_error.headers) == (0, {"Retry-After": "2342"})


LIMIT = 1200
BUDGETS = st.builds(TokenBudget, st.integers(0, 300), st.integers(0, 3), st.integers(1, 700))
STEPS = st.lists(
    st.tuples(st.just("start"), st.integers(0, 2), st.tuples(BUDGETS, st.integers(1, 8)))
    | st.tuples(st.just("end"), st.integers(0, 50), st.sampled_from([0, 0.1, 1]))
    | st.tuples(st.just("wait"), st.just(0), st.integers(1, 8))
    | st.tuples(st.just("poll"), st.integers(0, 2), st.integers(0, 2)),
    max_size=30,
)


@seeded
@given(STEPS, st.integers(1, 3), st.booleans())
def test_the_overrun_is_at_most_one_prompt_and_one_requests_answers(steps, count, are_in_step):
    """That holds for all gateways together while they hear each other at once, and otherwise for each."""
    gateways, team = [Gateway() for _ in range(count)], key(tokensPerMinute=LIMIT)
    running, budgets = [], [TokenBudget()]
    # The tokens that were used and that one ideal bucket would still hold.
    used = 0

    def share():
        for gateway in gateways if are_in_step else ():
            gateway.poll(team, *(peer for peer in gateways if peer is not gateway))

    for action, index, value in steps:
        gateway = gateways[index % count]
        if action == "start":
            for budget in [value[0]] * value[1]:
                if charge := gateway.start(team, budget):
                    running.append((gateway, charge, budget.prompt_tokens + budget.completion_tokens))
                    budgets.append(budget)
        elif action == "end" and running:
            gateway, charge, most = running.pop(index % len(running))
            gateway.settle(charge, int(most * value))
            used += int(most * value)
        elif action == "wait":
            wait(value, *gateways)
            used = max(0, used - value * LIMIT / 60 * (1 if are_in_step else count))
        elif action == "poll" and gateways[value % count] is not gateway:
            gateway.poll(team, gateways[value % count])
        share()
        overrun = max(each.prompt_tokens for each in budgets) + max(
            each.completion_tokens for each in budgets
        )
        assert used + sum(most for *_, most in running) <= (LIMIT + overrun) * (1 if are_in_step else count)


@seeded
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 5)), max_size=20))
def test_whichever_polls_are_missed_each_request_counts_exactly_once(steps):
    gateways, team = [Gateway() for _ in range(3)], key(requestsPerMinute=120)
    spent = 0
    for asking, answering, requests in steps:
        spent += gateways[asking].served(team, requests)
        gateways[asking].poll(team, *([] if asking == answering else [gateways[answering]]))
    gateways[0].poll(team, *gateways[1:])
    assert gateways[0].served(team, 999) == 120 - spent


@pytest.mark.parametrize("limit", ["requestsPerMinute", "tokensPerMinute"])
@pytest.mark.parametrize("silent_seconds", [0, 30, 600, 7200])
def test_a_missed_poll_loses_no_spending(limit, silent_seconds):
    one, other, team = Gateway(), Gateway(), key(**{limit: 100})
    one.poll(team, other)
    wait(silent_seconds, one, other)
    assert other.served(team, 100, tokens=1) == 100
    one.poll(team)
    one.poll(team, other)
    assert one.served(team, 100, tokens=1) == 0


@pytest.mark.parametrize("was_heard_before", [False, True])
def test_a_gateways_long_history_counts_only_as_far_as_it_has_not_leaked(was_heard_before):
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=60)
    one.poll(team, *[other] * was_heard_before)
    for _ in range(10):
        other.served(team, 60)
        wait(20, one, other)
    other.forget_idle()
    one.poll(team, other)
    assert one.served(team, 60) == 20


def test_a_bucket_that_was_created_again_between_polls_counts_from_zero():
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=60)
    other.served(team, 5)
    wait(60, one, other)
    one.poll(team, other)
    wait(1, other)
    wait(5, one)
    other.forget_idle()
    assert other.spending() == ({}, {})
    other.served(team, 40)
    one.poll(team, other)
    assert one.served(team, 60) == 20


def test_spending_on_a_key_that_reaches_this_gateway_later_is_not_lost():
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=10)
    other.served(team, 7)
    one.merge_peer_spending([other.report()], {})
    one.poll(team, other)
    assert one.served(team, 10) == 3


@pytest.mark.parametrize("was_known_before", [False, True])
def test_a_key_that_is_deleted_and_created_again_is_not_charged_its_whole_history(was_known_before):
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=60)
    for _ in range(10):
        wait(60, one, other)
        assert other.served(team, 40) == 40
        if was_known_before:
            one.poll(team, other)
    for _ in range(2):
        one.merge_peer_spending([other.report()], {})
    one.poll(team, other)
    assert one.served(team, 60) == 20


def test_a_refund_crosses_a_missed_poll():
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=10, tokensPerMinute=100)
    first, refused = other.admit(team, ""), other.admit(team, "")
    one.poll(team, other)
    other.reserve(first, TokenBudget(500))
    with pytest.raises(GatewayError):
        other.reserve(refused, TokenBudget(500))
    other.settle(first, 0)
    one.poll(team)
    one.poll(team, other)
    assert one.served(team, 10) == 9


def test_a_silent_gateways_reservations_count_for_ten_seconds():
    one, other, team = Gateway(), Gateway(), key(tokensPerMinute=1000)
    assert other.start(team, TokenBudget(10, 1, 4096))
    one.poll(team, other)
    for seconds, is_admitted in ((10, False), (1, True)):
        wait(seconds, one)
        one.poll(team)
        assert bool(one.start(team, TokenBudget(10, 1, 4096))) == is_admitted


def test_gateways_that_know_only_totals_share_a_limit_with_this_one():
    class TotalsOnly(msgspec.Struct):
        gateway: str
        keys: Spending

    gateway, team = Gateway(), key(requestsPerMinute=100, tokensPerMinute=100)
    # Hours of history, a missed poll, an advance, its refund, and a bucket that was created again.
    for totals in ((5000, 90_000), None, (5001, 90_500), (5001, 90_030), (1, 50)):
        sent = [msgspec.json.encode(TotalsOnly("earlier", {"team": {"": totals}}))] if totals else []
        reports = [msgspec.json.decode(each, type=SpendingReport) for each in sent]
        gateway.merge_peer_spending(reports, {"team": team})
    assert gateway.served(team, 100, tokens=1) == 20
    received = msgspec.json.decode(msgspec.json.encode(gateway.report()), type=TotalsOnly)
    assert received.keys == {"team": {"": (20, 20)}}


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
