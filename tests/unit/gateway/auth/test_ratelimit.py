"""Rates for keys and their users, on a virtual clock, and the counting of tokens."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.keys import EVERYTHING, ApiKey, InvalidKeyError, limited
from roundhouse.gateway.auth import ratelimit as allowances
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.usage import Meter
from roundhouse.gateway.protocols.usage_option import UsageHider, asking_for_usage


def key(**fields):
    return limited(ApiKey("team", "", EVERYTHING), {name: str(value) for name, value in fields.items()})


class Gateway(allowances.Allowances):
    def __init__(self):
        self.now = 1000
        super().__init__(lambda: self.now)

    def served(self, key, count, user="", tokens=0):
        for done in range(count):
            try:
                self.settle(self.admit(key, user, 0), tokens)
            except GatewayError as error:
                self.refusal = error
                return done
        return count


def test_a_minutes_requests_may_come_at_once_and_then_return_evenly():
    gateway, team = Gateway(), key(requestsPerMinute=6)
    assert (gateway.served(team, 9), gateway.refusal.headers) == (6, {"Retry-After": "10"})
    gateway.now += 21
    assert gateway.served(team, 9) == 2
    gateway.now += 3600
    assert gateway.served(team, 9) == 6
    assert gateway.served(key(requestsPerMinute=8), 9) == 2


def test_tokens_are_a_debt_and_running_requests_count_by_their_guess():
    gateway, team = Gateway(), key(tokensPerMinute=100)
    assert (gateway.served(team, 9, tokens=250), gateway.refusal.headers) == (1, {"Retry-After": "91"})
    gateway.now += 3600
    charge = gateway.admit(team, "", 100)
    assert gateway.served(team, 1) == 0
    gateway.settle(charge, 10)
    assert gateway.served(team, 1) == 1


def test_bodies_of_unknown_size_are_charged_once_they_are_read_and_a_debt_ends():
    gateway, team = Gateway(), key(tokensPerMinute=100)
    first, second = (gateway.admit(team, "", 0) for _ in range(2))
    gateway.raise_advance(team, first, 500)
    with pytest.raises(GatewayError, match="100 tokens"):
        gateway.raise_advance(team, second, 500)
    gateway.settle(first, 10**9)
    gateway.now += 3600
    assert gateway.served(team, 1) == 1


def test_a_users_refusal_costs_the_key_nothing_and_made_up_users_are_bounded(monkeypatch):
    gateway, team = Gateway(), key(requestsPerMinute=5, userHeader="X-User", userRequestsPerMinute=2)
    assert [gateway.served(team, 9, user) for user in ("ann", "ann", "", "cy")] == [2, 0, 2, 1]
    monkeypatch.setattr(allowances, "MOST_USERS", 10)
    gateway, team = Gateway(), key(userHeader="X-User", userRequestsPerMinute=2)
    assert sum(gateway.served(team, 1, str(user)) for user in range(100)) == 12
    gateway.now += 61
    gateway.forget_idle()
    assert gateway.spending() == {}


def test_gateways_share_one_allowance_and_count_nothing_twice():
    one, other, team = Gateway(), Gateway(), key(requestsPerMinute=10)

    def share():
        one.hear({"other": other.spending()}, {"team": team})
        other.hear({"one": one.spending()}, {"team": team})

    share()
    assert one.served(team, 4) == 4
    share(), share()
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


@pytest.mark.parametrize(
    "answer",
    [
        {"usage": {"prompt_tokens": 7, "total_tokens": 10, "completion_tokens": 3}},
        {"usage": {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 3}},
        {"timings": {"cache_n": 5, "prompt_n": 2, "predicted_n": 3}},
        {"details": {"generated_tokens": 3, "input_length": 7}},
        {"text": '"usage": {"prompt_tokens": 99}', "usage": {"input_tokens": 7, "output_tokens": 3}},
        {"usage": {"input_tokens": 7, "output_tokens": 3}, "metadata": {"usage": {"output_tokens": 0}}},
        {"content": [{"details": {"total_tokens": 999}}], "usage": {"input_tokens": 7, "output_tokens": 3}},
        {"data": "a" * 300_000, "usage": {"prompt_tokens": 7, "more": {"a": 1}, "completion_tokens": 3}},
    ],
)
@given(cut=st.integers(0, 120))
def test_each_engines_report_is_read_wherever_it_is_cut(answer, cut):
    meter, text = Meter(), json.dumps(answer).encode()
    meter.read_body(text[:cut])
    meter.read_body(text[cut:])
    assert meter.tokens() == (7, 3, False)


def events(*fields):
    data = [json.dumps(each, separators=(",", ":")).encode() for each in fields]
    return b"".join(b"data: %b\n\n" % each for each in (*data, b"[DONE]"))


WORD, LAST = ({"choices": [{"text": "a", "finish_reason": reason}]} for reason in (None, "stop"))
STAMP = {"system_fingerprint": "v1"}


@given(st.lists(st.integers(0, 400), max_size=6))
def test_the_client_gets_what_it_would_without_the_counts(cuts):
    sent = events(
        WORD, WORD, LAST, {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}} | STAMP
    )
    meter, hider = Meter(), UsageHider()
    stream, edges = EventStream(OPENAI, meter), [0, *sorted(cuts), len(sent)]
    shown = [hider.without_usage(stream.feed(sent[start:end])) for start, end in itertools.pairwise(edges)]
    assert b"".join(shown) + hider.last(stream.finish(cut=False)) == events(WORD, WORD, LAST | STAMP)
    assert meter.tokens() == (7, 3, False)


def test_a_stream_that_gives_no_counts_is_estimated():
    meter = Meter()
    meter.guess = 40
    EventStream(OPENAI, meter).feed(events(WORD, WORD, LAST))
    assert meter.tokens() == (40, 3, True)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({"stream": True}, {"include_usage": True}),
        (
            {"stream": True, "stream_options": {"include_usage": False, "x": 1}},
            {"include_usage": True, "x": 1},
        ),
        ({"stream": True, "stream_options": {"include_usage": True}}, None),
        ({"stream": True, "stream_options": "wrong"}, None),
        ({"stream": False}, None),
    ],
)
def test_counts_are_asked_for_only_where_the_client_did_not(body, options):
    fields = asking_for_usage(parse_body(json.dumps(body).encode()))
    assert json.loads(fields.get("stream_options", "null")) == options
