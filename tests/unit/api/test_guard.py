import hashlib

from roundhouse.api.guard import TOKEN_HEADER, GuardSecrets, Purpose
from roundhouse.api.names import FullName

CHAT = FullName("chat", "team")


def test_a_token_is_the_same_in_every_release():
    """During an upgrade, gateways and operators of two releases derive the tokens of the same pods."""
    assert GuardSecrets(b"secret").headers(CHAT, Purpose.INFERENCE) == {
        "X-Roundhouse-Token": "cf6b2e2947ba6de7cd89dbbe3bbdcb2aaf02f976bffb7740b84c5b2bec1921d0"
    }


def test_each_secret_endpoint_and_purpose_has_its_own_token():
    tokens = [
        GuardSecrets(secret).headers(endpoint, purpose)[TOKEN_HEADER]
        for secret in (b"one", b"two")
        for endpoint in (CHAT, FullName("chat", "lab"), FullName("cha", "tteam"), FullName("team", "chat"))
        for purpose in Purpose
    ]
    assert len(set(tokens)) == len(tokens)


def test_the_hashes_are_those_of_the_current_and_the_previous_tokens():
    secrets = GuardSecrets(b"new-value", previous=b"old-value")
    assert set(secrets.hashes(CHAT)) == {
        (
            purpose,
            hashlib.sha256(GuardSecrets(each).headers(CHAT, purpose)[TOKEN_HEADER].encode()).hexdigest(),
        )
        for each in (b"new-value", b"old-value")
        for purpose in Purpose
    }
    assert "value" not in repr(secrets)


def test_a_secret_without_its_current_value_gives_no_tokens():
    for data in (None, {}, {"secret": ""}, {"previous": "b2xk"}):
        assert GuardSecrets.parse({"data": data}) is None
