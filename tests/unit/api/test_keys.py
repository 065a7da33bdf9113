import hashlib

import pytest

from roundhouse.api.keys import EVERYTHING, ApiKey, InvalidKeyError, key_from_secret
from tests.support.gateway.objects import encoded

DIGEST = hashlib.sha256(b"s3cret").hexdigest()


@pytest.mark.parametrize(
    "value",
    [{"key": "s3cret"}, {"key": "\ufeffs3cret\r\n"}, {"sha256": DIGEST}, {"sha256": DIGEST.upper() + "\n"}],
)
def test_a_key_is_stored_plain_or_hashed(value):
    data = encoded(**value, namespaces="*\n", admin="True\n")
    assert key_from_secret("ops", data) == ApiKey("ops", DIGEST, EVERYTHING, admin=True)


@pytest.mark.parametrize(
    ("fields", "reached"),
    [
        ({"namespaces": "a"}, {"x@a", "y@a"}),
        ({"namespaces": "a, b,\r\n"}, {"x@a", "y@a", "x@b", "y@b"}),
        ({"namespaces": "*", "models": "x"}, {"x@a", "x@b"}),
        ({"models": "x@a\ny@b"}, {"x@a", "y@b"}),
        ({"namespaces": "a", "models": "x@b,y"}, {"y@a"}),
    ],
)
def test_reach(fields, reached):
    key = key_from_secret("team", encoded(key="s3cret", **fields))
    assert {f"{name}@{space}" for name in "xy" for space in "ab" if key.scope.allows(name, space)} == reached
    assert not key.admin


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"key": "s3cret"}, "give `namespaces`"),
        ({"key": "s3cret", "models": "x"}, "give `namespaces`"),
        ({"key": "s3cret", "namespaces": "*", "model": "x"}, "field other than"),
        ({"key": "s3cret", "namespaces": " "}, "is empty"),
        ({"key": "s3cret", "namespaces": "a b"}, "valid name"),
        ({"key": "s3cret", "namespaces": "*", "models": "x*"}, "valid name"),
        ({"key": "s3cret", "namespaces": "*", "admin": "yes"}, "true or false"),
        ({"key": "s3cret", "sha256": DIGEST, "namespaces": "*"}, "exactly one"),
        ({"namespaces": "*"}, "exactly one"),
        ({"key": "\n", "namespaces": "*"}, "one line"),
        ({"key": "s3cret\nmore", "namespaces": "*"}, "one line"),
        ({"sha256": "s3cret", "namespaces": "*"}, "64 hexadecimal"),
    ],
)
def test_a_bad_secret_is_explained_without_its_values(fields, cause):
    with pytest.raises(InvalidKeyError, match=cause) as refusal:
        key_from_secret("team", encoded(**fields))
    assert "s3cret" not in str(refusal.value)
