"""What `roundhouse keys` stores and shows."""

import json
from datetime import UTC, datetime

import pytest

from roundhouse.api.errors import InputError
from roundhouse.api.keys import digest_of, key_from_secret
from roundhouse.cli.commands.keys.secrets import entry_of, expiry, new_key, reach, table_of

NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("namespaces", "everywhere", "models", "expected"),
    [
        ([], False, [], ("mine", None)),
        ([], False, ["a"], ("mine", "a")),
        ([], False, ["a@x", "b@y"], (None, "a@x,b@y")),
        (["x, y"], False, ["a@y"], ("x,y", "a@y")),
        ([], True, [], ("*", None)),
    ],
)
def test_a_key_reaches_the_contexts_namespace_unless_told(namespaces, everywhere, models, expected):
    assert tuple(reach(namespaces, everywhere, models, "mine").values()) == expected


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: reach(["x"], False, ["a@y"], "mine"), "not in x"),
        (lambda: new_key("k", reach([], False, [""], "mine")), "models"),
        (lambda: new_key("k", reach([""], False, [], "mine")), "namespaces"),
        (lambda: new_key("My Key", {"namespaces": "x"}), "cannot name"),
        (lambda: expiry("2029-12-31", NOW), "has passed"),
        (lambda: expiry("soon", NOW), "90d"),
    ],
)
def test_a_mistake_makes_no_key(make, named):
    with pytest.raises(InputError, match=named):
        make()


def test_only_the_hash_is_stored_and_the_list_shows_neither():
    key, secret = new_key("k", {"namespaces": "x", "tokensPerMinute": 9, "expires": expiry("2D", NOW)})
    assert ("key" in secret["data"], key_from_secret("k", secret["data"]).sha256) == (False, digest_of(key))
    entries = [entry_of(secret, NOW.replace(day=3)), entry_of({"metadata": {"name": "bad"}}, NOW)]
    assert digest_of(key) not in json.dumps(entries)
    _, good, bad = (" ".join(line.split()) for line in table_of(entries).splitlines())
    assert good == "k x * - - 9 2030-01-03T00:00:00Z it has expired"
    assert "give `namespaces`" in bad
