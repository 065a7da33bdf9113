"""The list of endpoints that a request tries."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.keys import EVERYTHING, parse_scope
from roundhouse.api.routing import FallbackLink, fallback_cycle, names_on_a_cycle
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.balancing.fallback import Step, plan_steps, should_wait, steps_after_no_room
from roundhouse.gateway.balancing.traffic_split import pick_by_weight
from roundhouse.gateway.discovery.table import Backend, EndpointTable, EndpointView
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import ROUTES

CHAT = ROUTES["/v1/chat/completions"]


def endpoint(name, *aliases, namespace="a", engine="vllm", **fields):
    fields = {"backends": (Backend(name, "", engine, name),)} | fields
    return EndpointView(name, namespace, engine, "Ready", aliases, **fields)


def described(steps):
    return [(step.endpoint.name, step.may_wait) for step in steps]


def test_the_plan_follows_the_fallbacks_and_skips_one_that_lacks_the_route():
    first = endpoint("first", fallback="second")
    table = EndpointTable([first, endpoint("second", engine="tgi", fallback="third"), endpoint("third")])
    chat_steps = plan_steps(first, CHAT, [EVERYTHING], table)
    assert described(chat_steps) == [("first", True), ("second", True), ("third", True)]
    responses_steps = plan_steps(first, ROUTES["/v1/responses"], [EVERYTHING], table)
    assert described(responses_steps) == [("first", True), ("third", True)]


def test_a_request_that_leaves_a_full_endpoint_waits_at_no_fallback_and_then_comes_back():
    step, *later_steps = (Step(endpoint(name), may_wait=True) for name in ("first", "second", "third"))
    step, *later_steps = steps = steps_after_no_room(step, later_steps)
    assert described(steps) == [("second", False), ("third", False), ("first", True)]
    assert described(steps_after_no_room(step, later_steps)) == [("third", False), ("first", True)]


@pytest.mark.parametrize(
    ("fields", "waits_despite_room"),
    [
        pytest.param({"is_available": True}, False, id="full"),
        pytest.param({"backends": ()}, False, id="starting"),
        pytest.param({"backends": (), "is_available": True}, True, id="asleep"),
    ],
)
def test_only_a_sleeping_endpoint_is_waited_for_while_a_fallback_has_room(fields, waits_despite_room):
    assert should_wait(endpoint("chat", **fields), fallback_has_room=True) == waits_despite_room
    assert should_wait(endpoint("chat", **fields), fallback_has_room=False)


def test_a_canary_always_falls_back_to_the_name_that_it_shares():
    stable = endpoint("chat")
    canary = endpoint("new", "chat", weight=90, fallback="chat")
    table = EndpointTable([stable, canary])
    for _ in range(50):
        assert [step.endpoint for step in plan_steps(canary, CHAT, [EVERYTHING], table)] == [canary, stable]


NAMES = st.sampled_from("wxyz")
ENDPOINTS = st.builds(
    endpoint,
    NAMES,
    NAMES,
    namespace=st.sampled_from("ab"),
    weight=st.none() | st.just(50),
    fallback=st.none() | NAMES,
)


@given(st.lists(ENDPOINTS, max_size=8), NAMES, st.sets(NAMES, min_size=1), st.sampled_from("ab*"))
def test_no_weight_or_fallback_leads_out_of_a_scope_or_in_a_circle(endpoints, name, allowed, namespace):
    table = EndpointTable(endpoints)
    caller = Caller((parse_scope([namespace], allowed),))
    try:
        first = pick_by_weight(name, caller.resolve(name, table), CHAT, scopes=caller.scopes, table=table)
    except GatewayError:
        return
    chain = [step.endpoint for step in plan_steps(first, CHAT, caller.scopes, table)]
    asked_names = [name, *(each.fallback for each in chain[:-1])]
    for asked, each in zip(asked_names, chain, strict=True):
        assert each.name in allowed or (asked in allowed and asked in each.aliases)
        assert each.namespace == first.namespace
        assert namespace in ("*", each.namespace)
    assert len({each.name for each in chain}) == len(chain)


def test_a_cycle_is_named_for_the_endpoints_that_are_in_it():
    links = [
        FallbackLink("a", [], "bee"),
        FallbackLink("b", ["bee"], "a"),
        FallbackLink("c", [], "a"),
        FallbackLink("d", [], "d"),
    ]
    messages = [fallback_cycle(link, links, "n") for link in links]
    assert [message and message.split(": ")[1].split(" is")[0] for message in messages] == [
        "a@n -> b@n -> a@n",
        "b@n -> a@n -> b@n",
        None,
        "d@n -> d@n",
    ]


@given(st.dictionaries(NAMES, st.tuples(st.lists(NAMES, max_size=2), st.none() | NAMES)))
def test_the_search_of_a_whole_namespace_agrees_with_the_search_from_each_endpoint(fields):
    links = [FallbackLink(name, *rest) for name, rest in fields.items()]
    on_any_cycle = {link.name for link in links if fallback_cycle(link, links, "n")}
    found = names_on_a_cycle(links) & fields.keys()
    assert found <= on_any_cycle
    assert bool(found) == bool(on_any_cycle)
