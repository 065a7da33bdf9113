"""Which names mean an adapter, and which replicas may answer for one."""

import pytest

from roundhouse.api.keys import EVERYTHING, scope_of
from roundhouse.gateway.balancing.capabilities import able_backends
from roundhouse.gateway.discovery.table import Backend, Model, Table
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import ROUTES, TRITON_ROUTES


def model(name="chat", namespace="team", engine="vllm", **fields):
    return Model(name, namespace, engine, "Ready", **{"adapters": ("sql",), **fields})


def test_an_adapter_is_reached_by_whoever_reaches_its_endpoint():
    table = Table([model(), model(namespace="lab")])
    found = table.find("sql", [scope_of(["team"], ["chat"])])
    assert (found.full_name, found.adapter) == ("chat@team", "sql")
    assert table.find("sql", [scope_of(["team"], ["sql"])]) is None
    assert table.find("sql@lab", [scope_of(["team"], None)]) is None
    assert list(table.names([EVERYTHING])) == ["chat@lab", "chat@team", "sql@lab", "sql@team"]


def test_an_adapter_beats_its_endpoints_alias_but_not_another_endpoint():
    assert Table([model(aliases=("sql",))]).find("sql", [EVERYTHING]).adapter == "sql"
    assert Table([model(), model("sql", adapters=())]).find("sql", [EVERYTHING]).name == "sql"


def test_an_ambiguous_adapter_does_not_point_at_the_base_models():
    with pytest.raises(GatewayError, match="sql under /models/a@team, sql under /models/b@team"):
        Table([model("a"), model("b")]).find("sql", [EVERYTHING])


@pytest.mark.parametrize(
    ("engine", "field", "route"),
    [
        ("llamacpp", "lora", ROUTES["/v1/messages"]),
        ("llamacpp", "lora", ROUTES["/v1/embeddings"]),
        ("vllm", "lora", ROUTES["/v1/audio/transcriptions"]),
        ("triton", "model", TRITON_ROUTES["/v2/models/{model}/infer"]),
    ],
)
def test_a_route_that_would_ignore_the_adapter_is_refused(engine, field, route):
    backend = Backend("a", "http://a", engine, "chat", {"sql": {field: b"1"}})
    base = model(engine=engine, backends=(backend,))
    assert (
        able_backends(base, route)
        == able_backends(base.through("sql"), ROUTES["/v1/completions"])
        == [backend]
    )
    with pytest.raises(GatewayError, match="cannot be told"):
        able_backends(base.through("sql"), route)


def test_so_is_one_that_would_generate_without_being_told_to_use_none():
    backend = Backend("a", "http://a", "llamacpp", "chat", {"": {"lora": b"[]"}})
    base = model(engine="llamacpp", backends=(backend,))
    assert (
        able_backends(base, ROUTES["/v1/responses"])
        == able_backends(base, ROUTES["/v1/embeddings"])
        == [backend]
    )
    with pytest.raises(GatewayError, match="cannot be told"):
        able_backends(base, ROUTES["/v1/messages"])
