"""Which names mean an adapter."""

import pytest

from roundhouse.api.keys import EVERYTHING, scope_of
from roundhouse.gateway.discovery.table import Model, Table
from roundhouse.gateway.errors import GatewayError


def endpoint(name="chat", namespace="team", **fields):
    return Model(name, namespace, "vllm", "Ready", **{"adapters": ("sql",), **fields})


def test_an_adapter_is_reached_by_whoever_reaches_its_endpoint():
    table = Table([endpoint(), endpoint(namespace="lab")])
    found = table.find("sql", [scope_of(["team"], ["chat"])])
    assert (found.full_name, found.adapter) == ("chat@team", "sql")
    assert table.find("sql", [scope_of(["team"], ["sql"])]) is None
    assert table.find("sql@lab", [scope_of(["team"], None)]) is None
    assert list(table.names([EVERYTHING])) == ["chat@lab", "chat@team", "sql@lab", "sql@team"]


def test_an_adapter_beats_its_endpoints_alias_but_not_another_endpoint():
    assert Table([endpoint(aliases=("sql",))]).find("sql", [EVERYTHING]).adapter == "sql"
    assert Table([endpoint(), endpoint("sql", adapters=())]).find("sql", [EVERYTHING]).name == "sql"


def test_an_ambiguous_adapter_does_not_point_at_the_base_models():
    with pytest.raises(GatewayError, match="sql under /models/a@team, sql under /models/b@team"):
        Table([endpoint("a"), endpoint("b")]).find("sql", [EVERYTHING])
