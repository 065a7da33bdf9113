"""Weights and fallbacks, within a key's scope."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.keys import EVERYTHING, scope_of
from roundhouse.api.routing import Link, fallback_cycle
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.balancing.traffic_split import drawn, fallbacks
from roundhouse.gateway.discovery.table import Backend, Model, Table
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import ROUTES

CHAT = ROUTES["/v1/chat/completions"]


def model(name, *aliases, namespace="a", engine="vllm", **fields):
    fields = {"backends": (Backend(name, "", engine, name),)} | fields
    return Model(name, namespace, engine, "Ready", aliases, **fields)


def percentages(models, name="chat", scope=EVERYTHING, route=CHAT):
    random.seed(0)
    table = Table(models)
    found = table.find(name, [scope])
    counts = Counter(drawn(name, found, route, [scope], table).name for _ in range(4000))
    return {name: round(count / 200) * 5 for name, count in counts.items()}


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([model("chat"), model("new", "chat", weight=10)], {"chat": 90, "new": 10}),
        ([model("chat", weight=75), model("new", "chat")], {"chat": 75, "new": 25}),
        ([model("old", "chat"), model("new", "chat", weight=30)], {"old": 70, "new": 30}),
        ([model("chat"), model("new", "chat", weight=100)], {"new": 100}),
        ([model("chat"), model("new", "chat", weight=0)], {"chat": 100}),
        ([model("chat", weight=80), model("new", "chat", weight=80)], {"chat": 50, "new": 50}),
        ([model("chat"), model("new", "chat")], {"chat": 100}),
        ([model("chat"), model("new", "chat", weight=50, backends=())], {"chat": 100}),
        (
            [model("chat"), model("new", "chat", weight=50, backends=(), available=True)],
            {"chat": 50, "new": 50},
        ),
    ],
)
@pytest.mark.parametrize("name", ["chat", "chat@a"])
def test_a_name_is_shared_by_weight(models, expected, name):
    assert percentages(models, name) == expected


def test_a_share_is_no_way_around_a_scope_a_namespace_or_a_missing_route():
    pair = [model("chat"), model("new", "chat", weight=50, engine="tgi")]
    assert percentages(pair, "new") == percentages(pair, scope=scope_of(["a"], ["new"])) == {"new": 100}
    assert percentages(pair, scope=scope_of(["a"], ["chat"])) == {"chat": 100}
    assert percentages(pair, route=ROUTES["/v1/responses"]) == {"chat": 100}
    assert sorted(Table(pair).names([EVERYTHING])) == ["chat", "new"]
    strangers = [model("chat"), model("thief", "chat", namespace="b", weight=100)]
    assert percentages(strangers, "chat@a") == {"chat": 100}
    with pytest.raises(GatewayError, match="ambiguous"):
        percentages(strangers)


NAMES = st.sampled_from("wxyz")
MODELS = st.builds(
    model,
    NAMES,
    NAMES,
    namespace=st.sampled_from("ab"),
    weight=st.none() | st.just(50),
    fallback=st.none() | NAMES,
)


@given(st.lists(MODELS, max_size=8), NAMES, st.sets(NAMES, min_size=1), st.sampled_from("ab*"))
def test_no_weight_or_fallback_leads_out_of_a_scope_or_in_a_circle(models, name, allowed, namespace):
    table, caller = Table(models), Caller((scope_of([namespace], allowed),))
    try:
        first = drawn(name, caller.resolve(name, table), CHAT, caller.scopes, table)
    except GatewayError:
        return
    chain = [first, *fallbacks(first, CHAT, caller.scopes, table)]
    assert all(caller.may_use(each) and each.namespace == first.namespace for each in chain)
    assert len({each.name for each in chain}) == len(chain)


def test_a_cycle_is_named_for_those_who_are_in_it():
    links = [Link("a", [], "bee"), Link("b", ["bee"], "a"), Link("c", [], "a"), Link("d", [], "d")]
    found = [fallback_cycle(link, links, "n") for link in links]
    assert [each and each.split(": ")[1].split(" is")[0] for each in found] == [
        "a@n -> b@n -> a@n",
        "b@n -> a@n -> b@n",
        None,
        "d@n -> d@n",
    ]


def test_a_diagnosis_names_no_other_teams_model():
    table, caller = Table([model("mine"), model("theirs", namespace="b")]), Caller((scope_of(["a"], None),))
    said = caller.censored("org/repo@main of mine@a is waiting for theirs@b.", table)
    assert said == "org/repo@main of mine@a is waiting for another model."


def test_a_canary_always_falls_back_to_the_name_that_it_shares():
    canary = model("new", "chat", weight=90, fallback="chat")
    table = Table([model("chat"), canary])
    assert all(fallbacks(canary, CHAT, [EVERYTHING], table) == [table.models["chat@a"]] for _ in range(50))
