from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.keys import EVERYTHING, ApiKey, key_digest, parse_scope
from roundhouse.gateway.auth.keys import AccessPolicy, Caller, keyring
from roundhouse.gateway.balancing.traffic_split import pick_by_weight
from roundhouse.gateway.discovery.source import latest_view
from roundhouse.gateway.discovery.static import StaticSource
from roundhouse.gateway.discovery.table import EndpointTable, EndpointView
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import ROUTES


def endpoint(full_name, *aliases):
    return EndpointView(*full_name.split("@"), "vllm", "Ready", aliases)


TABLE = EndpointTable([endpoint("chat@a", "gpt"), endpoint("chat@b"), endpoint("code@b", "chat", "org/code")])
TEAM_A = parse_scope(["a"], None)
KEYS = keyring([ApiKey("team-a", key_digest("key-a"), TEAM_A)])


def error_from(action, *arguments):
    with pytest.raises(GatewayError) as raised:
        action(*arguments)
    return raised.value


@pytest.mark.parametrize(
    ("scope", "name", "found"),
    [
        (TEAM_A, "chat", "chat@a"),
        (TEAM_A, "gpt@a", "chat@a"),
        (parse_scope(["b"], None), "chat", "chat@b"),
        (EVERYTHING, "chat@b", "chat@b"),
        (EVERYTHING, "org/code", "code@b"),
    ],
)
def test_a_name_is_looked_up_within_the_key(scope, name, found):
    assert Caller((scope,)).resolve(name, TABLE).full_name == found


def test_an_ambiguous_name_lists_the_choices():
    error = error_from(Caller((EVERYTHING,)).resolve, "chat", TABLE)
    assert (error.status, error.code) == (400, "model_ambiguous")
    assert "chat@a, chat@b." in error.message


def test_a_forbidden_model_looks_like_a_missing_one():
    forbidden, missing = (error_from(Caller((TEAM_A,)).resolve, name, TABLE) for name in ("code@b", "none@b"))
    assert forbidden.status == missing.status == 404
    assert forbidden.message == missing.message.replace("none@b", "code@b")
    assert forbidden.message.endswith("Available models: chat, gpt.")


def canary(full_name="v2@a", **fields):
    return replace(endpoint(full_name, "chat", "beta"), adapters=("sql",), is_proven=True, **fields)


@pytest.mark.parametrize(
    "scope", [parse_scope(["a"], ["chat"]), parse_scope(None, ["chat@a"]), parse_scope(["*"], ["chat@a"])]
)
@pytest.mark.parametrize("stable", [[endpoint("chat@a")], []], ids=["beside chat", "after chat is deleted"])
def test_a_key_follows_its_name_to_a_canary_and_gets_nothing_else_of_it(scope, stable):
    table = EndpointTable([*stable, canary(weight=100), canary("v2@b", weight=100)])
    caller = Caller((scope,))
    for name in ("chat", "chat@a"):
        found = caller.resolve(name, table)
        picked = pick_by_weight(name, found, ROUTES["/v1/completions"], scopes=caller.scopes, table=table)
        assert picked.full_name == "v2@a"
        assert picked.adapter_named("sql") is None
        assert latest_view(StaticSource(table, {}), picked).adapters == ()
    for name in ("v2", "v2@a", "beta", "sql", "sql@a", "chat@b"):
        assert error_from(caller.resolve, name, table).status == 404
    assert list(table.names(caller.scopes)) == ["chat"]
    assert caller.redact_names("v2@a waits for v2@b", table) == "v2@a waits for another model"


def test_an_alias_that_loses_to_an_endpoints_own_name_gives_a_key_nothing():
    table, caller = EndpointTable([endpoint("chat@a"), canary()]), Caller((parse_scope(["a"], ["chat"]),))
    assert caller.resolve("chat", table).name == "chat"
    assert caller.redact_names("v2@a", table) == "another model"


def test_an_ambiguous_alias_is_answered_only_with_names_that_the_key_may_use():
    caller = Caller((parse_scope(["*"], ["chat"]),))
    apart = error_from(caller.resolve, "chat", EndpointTable([endpoint("chat@a"), canary("v2@b")]))
    assert apart.message.endswith("Use one of: chat@a, chat@b.")
    together = error_from(caller.resolve, "chat", EndpointTable([canary("v2@a"), canary("v3@a")]))
    assert together.message.endswith("as an alias, and none of them has a routing.weight.")


def test_an_open_name_stays_open_after_a_promotion_and_the_canarys_own_name_stays_closed():
    visitor = AccessPolicy(open_models=parse_scope(None, ["chat@a"])).authenticate({}, KEYS)
    table = EndpointTable([canary()])
    assert visitor.resolve("chat", table).name == "v2"
    assert {error_from(visitor.resolve, name, table).status for name in ("v2", "beta", "sql")} == {401}


def test_listed_names_are_bare_where_that_is_enough():
    assert list(TABLE.names([EVERYTHING])) == ["chat@a", "chat@b", "code", "gpt", "org/code"]


NAMES = st.sampled_from("xyz")
SPACES = st.sampled_from("abc")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(st.tuples(NAMES, SPACES), st.lists(NAMES, max_size=2)), st.sets(SPACES, min_size=1))
def test_other_tenants_change_nothing_for_a_key(endpoints, spaces):
    models = [endpoint(f"{name}@{space}", *aliases) for (name, space), aliases in endpoints.items()]
    own = [each for each in models if each.namespace in spaces]
    table, scopes = EndpointTable(models), [parse_scope(spaces, None)]
    listed = table.names(scopes)
    assert listed == EndpointTable(own).names(scopes)
    assert set(listed.values()) == set(own)
    assert all(table.find(name, scopes) is each for name, each in listed.items())


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": "Bearer key-a"},
        {"Authorization": "bearer  key-a "},
        {"x-api-key": "key-a"},
        {"Authorization": "Bearer placeholder", "x-api-key": "key-a"},
    ],
)
def test_ways_to_present_a_key(headers):
    assert AccessPolicy().authenticate(headers, KEYS).key.name == "team-a"


@pytest.mark.parametrize(
    "headers",
    [{}, {"Authorization": "Bearer "}, {"Authorization": "Basic key-a"}, {"x-api-key": key_digest("key-a")}],
)
def test_keys_are_required_by_default(headers):
    assert error_from(AccessPolicy().authenticate, headers, KEYS).status == 401


def test_open_models_need_no_key_and_never_shadow_a_keys_own():
    policy = AccessPolicy(open_models=parse_scope(None, ["chat@b"]))
    visitor = policy.authenticate({"Authorization": "Bearer placeholder"}, KEYS)
    assert visitor.resolve("chat", TABLE).full_name == "chat@b"
    assert error_from(visitor.resolve, "code", TABLE).status == 401
    member = policy.authenticate({"x-api-key": "key-a"}, KEYS)
    assert member.resolve("chat", TABLE).full_name == "chat@a"
    assert member.resolve("chat@b", TABLE).full_name == "chat@b"


def test_replicas_agree_on_two_keys_with_one_value():
    keys = [ApiKey("b", "same", EVERYTHING), ApiKey("a", "same", TEAM_A)]
    assert keyring(keys) == keyring(reversed(keys)) == {"same": keys[1]}


def test_the_host_names_the_model():
    table = EndpointTable(
        EndpointView(*names, "vllm", "Ready") for names in (("tgi", "a"), ("tgi", "b"), ("solo", "a"))
    )
    anyone, only_b = Caller((EVERYTHING,)), Caller((parse_scope(["b"], ["*"]),))
    for caller, host, meant in (
        (anyone, "TGI.b.svc.cluster.local:80", "tgi@b"),
        (anyone, "solo.example.com", "solo@a"),
        (only_b, "tgi.a", "tgi@b"),
        (only_b, "tgi:80", "tgi@b"),
    ):
        assert caller.resolve(caller.model_name_from_host(host, table), table).full_name == meant
    for caller, host in ((anyone, "tgi"), (only_b, "solo.a"), (anyone, "[::1]:80"), (anyone, "")):
        with pytest.raises(GatewayError, match="Host header"):
            caller.model_name_from_host(host, table)
