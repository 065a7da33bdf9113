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
NEVER_STARTED = {"backends": (), "is_available": True}
EDITED_ASLEEP = NEVER_STARTED | {"has_served": True}
ASLEEP = EDITED_ASLEEP | {"is_proven": True}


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
        ([endpoint("chat"), endpoint("new", "chat", weight=50, **ASLEEP)], {"chat": 50, "new": 50}),
    ],
)
@pytest.mark.parametrize("name", ["chat", "chat@a"])
def test_a_name_is_shared_by_weight(endpoints, expected, name):
    assert percentages(endpoints, name) == expected


@pytest.mark.parametrize("state", [NEVER_STARTED, EDITED_ASLEEP], ids=["new", "edited"])
@pytest.mark.parametrize(
    ("others", "weight", "expected"),
    [
        ([endpoint("chat")], 30, {"chat": 100}),
        ([endpoint("chat")], 100, {"chat": 100}),
        ([endpoint("chat", **NEVER_STARTED)], 30, {"chat": 100}),
        ([endpoint("chat", backends=(), is_stuck=True)], 30, {"chat": 100}),
        ([endpoint("chat", weight=0)], None, {"chat": 100}),
        ([endpoint("old", "chat", **ASLEEP)], 100, {"old": 100}),
        ([endpoint("old", "chat", weight=0, **ASLEEP)], 100, {"old": 100}),
        ([endpoint("chat"), endpoint("other", "chat", weight=10)], 60, {"chat": 90, "other": 10}),
    ],
)
def test_a_canary_whose_revision_has_not_served_is_not_woken_for_the_shared_name(
    state, others, weight, expected
):
    canary = endpoint("new", "chat", weight=weight, created_at=1, **state)
    assert percentages([*others, canary]) == expected
    assert EndpointTable([*others, canary]).find("new", [EVERYTHING]) is canary


@pytest.mark.parametrize(
    "stable", [endpoint("chat", **EDITED_ASLEEP), endpoint("old", "chat", **EDITED_ASLEEP)]
)
def test_the_stable_endpoint_keeps_its_share_after_an_edit_in_its_sleep(stable):
    canary = endpoint("new", "chat", weight=10, has_served=True)
    assert percentages([stable, canary]) == {stable.name: 90, "new": 10}


def test_a_share_is_no_way_around_a_scope_a_namespace_or_a_missing_route():
    pair = [endpoint("chat"), endpoint("new", "chat", weight=50, engine="tgi")]
    assert percentages(pair, "new") == percentages(pair, scope=parse_scope(["a"], ["new"])) == {"new": 100}
    assert percentages(pair, scope=parse_scope(["a"], ["chat"])) == {"chat": 50, "new": 50}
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
