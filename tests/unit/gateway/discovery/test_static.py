import cProfile
import json

import pytest

from roundhouse.api.errors import InputError
from roundhouse.api.keys import EVERYTHING, key_digest
from roundhouse.gateway.discovery.static import load_routes
from roundhouse.gateway.discovery.table import Backend

ROUTE = 'routes:\n  - {name: chat, engine: vllm, backends: ["http://127.0.0.1:9001"]}\n'


@pytest.fixture
def load(tmp_path):
    def load(text, environment_key=None):
        (tmp_path / "routes.yaml").write_bytes(text.encode())
        return load_routes(str(tmp_path / "routes.yaml"), environment_key)

    return load


@pytest.mark.parametrize(
    "text",
    [
        ROUTE,
        "\ufeff" + ROUTE.replace("\n", "\r\n"),
        f"---\n# engines\n\n{ROUTE}keys:\n---\n",
        ROUTE.replace("9001", "9001/v1/"),
        ROUTE.replace('"http://127.0.0.1:9001"', '"HTTP://127.0.0.1:9001/ ", "http://127.0.0.1:9001"'),
    ],
)
def test_spellings_of_one_route(load, text):
    url = "http://127.0.0.1:9001"
    assert load(text).get("chat@default").backends == (Backend(url, url, "vllm", "chat"),)


def test_optional_fields(load):
    text = ROUTE.replace("}", ", namespace: lab, aliases: [gpt], servedModel: org/repo}").replace(
        "9001", "9001/engine/v1"
    )
    (backend,) = load(text).table.find("gpt@lab", [EVERYTHING]).backends
    assert (backend.url, backend.served_model) == ("http://127.0.0.1:9001/engine", "org/repo")


def test_keys_come_from_the_file_and_the_environment(load):
    keys = load(ROUTE + "keys:\n  - {name: app, key: s3cret, models: [chat]}\n", "root\n").keys
    assert keys[key_digest("s3cret")].scope.allows("chat", "default")
    assert not keys[key_digest("s3cret")].scope.allows("other", "default")
    assert keys[key_digest("root")].admin


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected one YAML document"),
        (f"{ROUTE}---\n{ROUTE}", "expected one YAML document"),
        ("- chat", "must be a mapping"),
        ("routes: []", "routes: .*at least 1"),
        (ROUTE.replace("backends", "backend"), r"routes\[0\].backend: unknown field"),
        (ROUTE.replace("vllm", "vlm"), r"routes\[0\].engine: must be one of .*vllm"),
        (ROUTE.replace("chat", "chat@team"), r"routes\[0\].name: must have no @"),
        (ROUTE.replace("chat", "3.10"), r"routes\[0\].name: .*quotes"),
        (ROUTE.replace("http://", ""), r"backends\[0\]: must be a URL"),
        (ROUTE.replace("9001", "99999"), r"backends\[0\]: must be a URL"),
        (ROUTE.replace("127.0.0.1", "my host"), r"backends\[0\]: must be a URL"),
        (ROUTE.replace("http://", "http://me:s3cret@"), r"backends\[0\]: must be a URL"),
        (ROUTE + ROUTE.removeprefix("routes:\n"), r"routes\[1\].name: chat appears twice"),
        (ROUTE + "keys: [{name: app}]", r"keys\[0\]: give exactly one"),
        (ROUTE + "keys: [{name: app, key: s3cret, models: []}]", r"keys\[0\]: `models` is empty"),
        (ROUTE + "keys:\n- name: app\n  key: s3cret\n  models:\n", r"keys\[0\]: `models` is empty"),
        (ROUTE + "keys: [{name: app, key: s3cret", "not valid YAML"),
    ],
)
def test_a_bad_file_names_the_field_and_no_secret(load, text, cause):
    with pytest.raises(InputError, match=rf"routes\.yaml.*{cause}") as raised:
        load(text)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("engine", "limit", "problem"),
    [("vllm", "", "needs limits.maxInputTokens"), ("ollama", "maxInputTokens: 9", "cannot count on ollama")],
)
def test_an_input_limit_that_cannot_be_enforced_is_refused(load, engine, limit, problem):
    limits = f"{{enforceMaxInputTokens: true, {limit}}}"
    with pytest.raises(InputError, match=problem):
        load(f'routes: [{{name: a, engine: {engine}, backends: ["http://127.0.0.1:1"], limits: {limits}}}]')


@pytest.mark.parametrize("field", ["maxConcurrentRequest: 1", "maxConcurrentRequests: 0"])
def test_a_bad_limit_is_refused(load, field):
    with pytest.raises(InputError, match="maxConcurrentRequest"):
        load(f'routes: [{{name: a, engine: vllm, backends: ["http://127.0.0.1:1"], limits: {{{field}}}}}]')


def routes(*fallbacks):
    """Return routes m0, m1 and so on, with the aliases a0, a1 and so on, and with these fallbacks."""
    common = {"engine": "vllm", "backends": ["http://127.0.0.1:1"]}
    return [
        {"name": f"m{index}", "aliases": [f"a{index}"], "routing": {"fallback": fallback}, **common}
        for index, fallback in enumerate(fallbacks)
    ]


@pytest.mark.parametrize(
    ("fallbacks", "cause"),
    [
        ((None, "m9"), r"routes\[1\].routing.fallback: default has no m9"),
        (("m1", "a2", "m1"), r"routes\[1\].routing.fallback: m1@default -> m2@default -> m1@default is"),
        ((None, "a1"), r"routes\[1\].routing.fallback: m1@default -> m1@default is"),
    ],
)
def test_a_fallback_that_is_missing_or_leads_back_is_refused(load, fallbacks, cause):
    with pytest.raises(InputError, match=cause):
        load(json.dumps({"routes": routes(*fallbacks)}))


def test_twice_the_routes_with_fallbacks_are_twice_the_work_to_load(load):
    def function_calls(count):
        text = json.dumps({"routes": routes(None, *(f"a{index}" for index in range(count - 1)))})
        with cProfile.Profile() as profile:
            load(text)
        return sum(entry.callcount for entry in profile.getstats())

    assert function_calls(80) < 2.05 * function_calls(40)
