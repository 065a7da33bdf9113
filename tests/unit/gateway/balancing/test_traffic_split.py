"""How a shared name's requests are divided by weight, within a key's scope."""

import random
from collections import Counter

import pytest

from roundhouse.api.keys import EVERYTHING, parse_scope
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.balancing.traffic_split import pick_by_weight
from roundhouse.gateway.discovery.table import Backend, EndpointTable, EndpointView
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import ROUTES

CHAT = ROUTES["/v1/chat/completions"]


def endpoint(name, *aliases, namespace="a", engine="vllm", **fields):
    fields = {"backends": (Backend(name, "", engine, name),)} | fields
    return EndpointView(name, namespace, engine, "Ready", aliases, **fields)


def percentages(endpoints, name="chat", scope=EVERYTHING, route=CHAT):
    """Return each endpoint's share of many requests for `name`, rounded to 5%."""
    random.seed(0)
    table = EndpointTable(endpoints)
    found = table.find(name, [scope])
    counts = Counter(
        pick_by_weight(name, found, route, scopes=[scope], table=table).name for _ in range(4000)
    )
    return {name: round(count / 200) * 5 for name, count in counts.items()}


@pytest.mark.parametrize(
    ("endpoints", "expected"),
    [
        ([endpoint("chat"), endpoint("new", "chat", weight=10)], {"chat": 90, "new": 10}),
        ([endpoint("chat", weight=75), endpoint("new", "chat")], {"chat": 75, "new": 25}),
        ([endpoint("old", "chat"), endpoint("new", "chat", weight=30)], {"old": 70, "new": 30}),
        ([endpoint("chat"), endpoint("new", "chat", weight=100)], {"new": 100}),
        ([endpoint("chat"), endpoint("new", "chat", weight=0)], {"chat": 100}),
        ([endpoint("chat", weight=80), endpoint("new", "chat", weight=80)], {"chat": 50, "new": 50}),
        ([endpoint("chat"), endpoint("new", "chat")], {"chat": 100}),
        ([endpoint("chat"), endpoint("new", "chat", weight=50, backends=())], {"chat": 100}),
        (
            [endpoint("chat"), endpoint("new", "chat", weight=50, backends=(), is_available=True)],
            {"chat": 50, "new": 50},
        ),
    ],
)
@pytest.mark.parametrize("name", ["chat", "chat@a"])
def test_a_name_is_shared_by_weight(endpoints, expected, name):
    assert percentages(endpoints, name) == expected


def test_a_share_is_no_way_around_a_scope_a_namespace_or_a_missing_route():
    pair = [endpoint("chat"), endpoint("new", "chat", weight=50, engine="tgi")]
    assert percentages(pair, "new") == percentages(pair, scope=parse_scope(["a"], ["new"])) == {"new": 100}
    assert percentages(pair, scope=parse_scope(["a"], ["chat"])) == {"chat": 100}
    assert percentages(pair, route=ROUTES["/v1/responses"]) == {"chat": 100}
    assert sorted(EndpointTable(pair).names([EVERYTHING])) == ["chat", "new"]
    strangers = [endpoint("chat"), endpoint("thief", "chat", namespace="b", weight=100)]
    assert percentages(strangers, "chat@a") == {"chat": 100}
    with pytest.raises(GatewayError, match="ambiguous"):
        percentages(strangers)


def test_a_diagnosis_names_no_other_teams_endpoint():
    table = EndpointTable([endpoint("mine"), endpoint("theirs", namespace="b")])
    caller = Caller((parse_scope(["a"], None),))
    redacted = caller.redact_names("org/repo@main of mine@a is waiting for theirs@b.", table)
    assert redacted == "org/repo@main of mine@a is waiting for another model."
