"""Which gateway, key and model the flags name."""

import pytest

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import Target, parse_base_url, qualify_model_name


@pytest.mark.parametrize(
    ("name", "flag_namespace", "context_namespace", "expected"),
    [
        ("a", None, None, "a"),
        ("a", None, "context", "a@context"),
        ("org/a", "flag", "context", "org/a@flag"),
        ("a@own", None, "context", "a@own"),
        ("a@own", "own", "context", "a@own"),
    ],
)
def test_names(name, flag_namespace, context_namespace, expected):
    assert qualify_model_name(name, flag_namespace, context_namespace) == expected


@pytest.mark.parametrize("name", ["", "..", "@lab", "a@", "a\n", "a@other"])
def test_bad_names(name):
    with pytest.raises(InputError):
        qualify_model_name(name, "lab", None)


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "\r\n"])
def test_a_url_may_be_an_openai_base_url(tail):
    assert parse_base_url(f"https://example.com:8443/llm{tail}") == "https://example.com:8443/llm"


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
        parse_base_url(url)
    assert "hunter2" not in str(refusal.value)


def test_the_key_is_trimmed_and_never_shown(monkeypatch):
    monkeypatch.setenv("ROUNDHOUSE_API_KEY", "hunter2\r\n")
    target = Target.from_flags()
    assert target.key == "hunter2"
    assert "hunter2" not in repr(target)
    monkeypatch.setenv("ROUNDHOUSE_API_KEY", "hunter2\nmore")
    with pytest.raises(
        InputError, match=r"^ROUNDHOUSE_API_KEY holds a space or a character that no key has$"
    ):
        Target.from_flags()


@pytest.mark.parametrize(
    "flags", [{"url": "http://a", "context": "context"}, {"gateway_namespace": "../x"}, {"namespace": "A"}]
)
def test_bad_flags(flags):
    with pytest.raises(InputError):
        Target.from_flags(**flags)
