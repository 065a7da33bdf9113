"""Logging in to the user's cluster."""

import json

import pytest

from roundhouse.api.errors import RoundhouseError
from roundhouse.kube.client import Client
from tests.support.kube.scripted_api_server import ScriptedApiServer


async def test_a_broken_kubeconfig_is_not_quoted(tmp_path):
    (path := tmp_path / "config").write_text("users: [{user: {token: hunter2\n")
    with pytest.raises(RoundhouseError, match="not valid YAML") as error:
        await Client.connect(str(path))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("exempt", [False, True])
async def test_the_proxy_variables_apply_to_the_api_server(tmp_path, monkeypatch, exempt):
    server, proxy = ScriptedApiServer(), ScriptedApiServer()
    async with server.serving(tmp_path / "server"), proxy.serving(tmp_path / "proxy"):
        address = json.loads((tmp_path / "proxy").read_text())["clusters"][0]["cluster"]["server"]
        monkeypatch.setenv("http_proxy", address.removeprefix("http://"))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if exempt else "example.com")
        client = await Client.connect(str(tmp_path / "server"))
        await client.call("GET", "/api/v1/pods")
        await client.close()
    assert (len(server.requests), len(proxy.requests)) == ((1, 0) if exempt else (0, 1))
