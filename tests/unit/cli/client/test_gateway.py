"""What `ps`, `load` and `unload` decide and print."""

import base64
import json

import httpx
import pytest

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.cli.client import discovery
from roundhouse.cli.client.gateway import answer_of
from roundhouse.cli.client.models import Listing, ModelState, parsed, table_of
from roundhouse.cli.client.target import Target, base_url, full_name
from roundhouse.cli.output import duration
from roundhouse.kube.client import ApiError, Client
from tests.support.kube.scripted_api_server import ScriptedApiServer

ENTRY = {
    "name": "chat",
    "namespace": "lab",
    "engine": "vllm",
    "state": "Ready",
    "reason": "Serving",
    "message": "1 of 1 replicas ready",
    "pool": None,
    "accelerator": "nvidia x1",
    "readyReplicas": 1,
    "pods": [{"name": "chat-1", "node": "gpu-1", "ready": True, "stopping": False}],
    "inFlight": 0,
    "waiting": 0,
    "idleSeconds": 303.9,
}


def gateway_pod(namespace, ready=True, args=()):
    return {
        "metadata": {"name": "gateway", "namespace": namespace},
        "spec": {"containers": [{"name": "gateway", "args": list(args)}]},
        "status": {"conditions": [{"type": "Ready", "status": str(ready)}]},
    }


class Answers(Client):
    """An API server that knows these paths. A number is a refusal."""

    def __init__(self, **answers):
        self.answers = answers

    async def call(self, method, path, **_):
        answer = self.answers[path.split("/")[4].replace("-", "_") if "namespaces" in path else "everywhere"]
        if isinstance(answer, int):
            raise ApiError(answer, "refused")
        return {"items": answer} if isinstance(answer, list) else answer


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.9, "0s"), (59, "59s"), (60, "1m"), (303, "5m3s"), (3605, "1h"), (90061, "1d1h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_the_table_has_one_line_a_model_whatever_its_words():
    hostile = ENTRY | {"name": "[red]a\x1b[2J\nb", "reason": "EngineCrashed", "pods": [], "readyReplicas": 0}
    models = [parsed(ModelState, each) for each in (ENTRY, hostile | {"idleSeconds": None, "later": 1})]
    heading, first, second = table_of(models, with_namespace=True).split("\n")
    assert " ".join(first.split()) == "lab [red]a [2J b vllm Ready 0/0 nvidia x1 - - 0 0 - EngineCrashed"
    assert " ".join(second.split()) == "lab chat vllm Ready 1/1 nvidia x1 - gpu-1 0 0 5m3s -"
    assert heading.index("IDLE") == second.index("5m3s")
    assert table_of(models, with_namespace=False).startswith("NAME ")


@pytest.mark.parametrize(
    ("name", "asked", "usual", "expected"),
    [
        ("a", None, None, "a"),
        ("a", None, "usual", "a@usual"),
        ("org/a", "asked", "usual", "org/a@asked"),
        ("a@own", None, "usual", "a@own"),
        ("a@own", "own", "usual", "a@own"),
    ],
)
def test_names(name, asked, usual, expected):
    assert full_name(name, asked, usual) == expected


@pytest.mark.parametrize("name", ["", "..", "@lab", "a@", "a\n", "a@other"])
def test_bad_names(name):
    with pytest.raises(InputError):
        full_name(name, "lab", None)


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "\r\n"])
def test_a_url_may_be_an_openai_base_url(tail):
    assert base_url(f"https://example.com:8443/llm{tail}") == "https://example.com:8443/llm"


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "hunter2:80",
        "http://",
        "http://a:hunter2",
        "http://[",
        "http://me:hunter2@a",
        "http://a?hunter2",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="--url") as refusal:
        base_url(url)
    assert "hunter2" not in str(refusal.value)


def test_the_key_is_trimmed_and_never_shown(monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_API_KEY", "hunter2\r\n")
    target = Target.of(None, None, None, None)
    assert target.key == "hunter2"
    assert "hunter2" not in repr(target)
    monkeypatch.setenv("ROUNDHOUSE_API_KEY", "hunter2\nmore")
    with pytest.raises(
        InputError, match=r"^ROUNDHOUSE_API_KEY holds a space or a character that no key has$"
    ):
        Target.of(None, None, None, None)


@pytest.mark.parametrize(
    "arguments", [("http://a", "context", None, None), (None, None, "../x", None), (None, None, None, "A")]
)
def test_bad_flags(arguments):
    with pytest.raises(InputError):
        Target.of(*arguments)


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (404, "model_not_found", InputError, "the cause"),
        (400, "model_ambiguous", InputError, "the cause"),
        (404, "route_not_found", RoundhouseError, "upgrade"),
        (401, "invalid_api_key", RoundhouseError, "ROUNDHOUSE_API_KEY.*the cause"),
        (503, "model_failed", RoundhouseError, "the cause"),
    ],
)
def test_the_gateways_errors(status, code, kind, words):
    with pytest.raises(RoundhouseError, match=words) as error:
        answer_of(httpx.Response(status, json={"error": {"code": code, "message": "the cause"}}))
    assert error.type is kind


@pytest.mark.parametrize("body", ["<html>Sign in</html>", "[]", '{"data": []}'])
def test_another_servers_answer(body):
    with pytest.raises(RoundhouseError, match="not a gateway's"):
        parsed(Listing, answer_of(httpx.Response(200, text=body)))


@pytest.mark.parametrize("usual", [[], 403])
async def test_a_gateway_in_another_namespace_is_found(usual):
    pods = [gateway_pod("ml", ready=False), gateway_pod("ml")]
    assert await discovery.gateway_pod(Answers(roundhouse_system=usual, everywhere=pods), None) is pods[1]


@pytest.mark.parametrize(
    ("everywhere", "words"),
    [
        ([], "install Roundhouse"),
        (403, "give --gateway-namespace"),
        (401, "log in again"),
        ([gateway_pod("ml", ready=False)], "no gateway pod is ready"),
        ([gateway_pod("ml", ready=False), gateway_pod("tenant")], "ml, tenant: choose one"),
    ],
)
async def test_no_gateway_is_found(everywhere, words):
    with pytest.raises(RoundhouseError, match=words):
        await discovery.gateway_pod(Answers(roundhouse_system=[], everywhere=everywhere), None)


async def test_the_key_comes_from_the_gateways_own_namespace_unless_keys_are_off():
    secret = {"data": {"key": base64.b64encode("\ufeffrh-key\r\n".encode())}}
    assert await discovery.admin_key(Answers(ml=secret), gateway_pod("ml")) == "rh-key"
    assert await discovery.admin_key(Answers(ml=403), gateway_pod("ml", args=["--no-auth"])) is None


@pytest.mark.parametrize(
    ("secret", "words"), [(403, "may not read"), (404, "does not exist"), ({}, "no usable")]
)
async def test_no_key_is_found(secret, words):
    with pytest.raises(RoundhouseError, match=f"{words}.*ROUNDHOUSE_API_KEY"):
        await discovery.admin_key(Answers(ml=secret), gateway_pod("ml"))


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
