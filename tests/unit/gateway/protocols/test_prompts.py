"""Prompts are found in undecoded JSON, a window at a time."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols import prompts
from roundhouse.gateway.protocols.prompts import MAX_PROMPTS, WINDOW_BYTES, split_prompts

TEXT = st.text('a ,[]"\\\né', max_size=12)
TOKEN_IDS = st.lists(st.integers(0, 99_999), min_size=1, max_size=6)


def steps_of(data):
    return list(split_prompts("prompt", memoryview(data)))


@given(
    TEXT | TOKEN_IDS | st.lists(TEXT | TOKEN_IDS, max_size=4),
    st.sampled_from([None, 0, 7]),
    st.booleans(),
    st.integers(2, 9),
)
def test_the_prompts_are_those_that_a_decoder_finds(value, indent, ensure_ascii, window_bytes):
    with patch.object(prompts, "WINDOW_BYTES", window_bytes):
        steps = steps_of(json.dumps(value, indent=indent, ensure_ascii=ensure_ascii).encode())
    found = [each if isinstance(each, int) else json.loads(bytes(each)) for each in steps if each is not None]
    is_one_prompt = isinstance(value, str) or (value and isinstance(value[0], int))
    expected = [value] if is_one_prompt else value
    assert found == [each if isinstance(each, str) else len(each) for each in expected]


@pytest.mark.parametrize(
    "data", [b"7", b"{}", b'[1, "a"]', b'["a", 1]', b'[[1, "a"]]', b"[[[1]]]", b"[1.5]", b'[{"text": "a"}]']
)
def test_another_form_cannot_be_counted_and_is_refused(data):
    with pytest.raises(GatewayError, match="`prompt` must be a text, a list of token ids") as raised:
        steps_of(data)
    assert raised.value.status == 422


def test_the_number_of_prompts_is_limited():
    assert len(steps_of(json.dumps([""] * MAX_PROMPTS).encode())) == MAX_PROMPTS
    with pytest.raises(GatewayError, match="at most 2048 prompts"):
        steps_of(json.dumps([""] * (MAX_PROMPTS + 1)).encode())


@pytest.mark.parametrize(
    ("opening", "repeated", "closing"),
    [(b"[", b"1,", b"1]"), (b"[[", b"1,", b"1]]"), (b'["', b'\\"', b'"]'), (b'[""', b"  ", b"]")],
)
def test_a_long_value_has_a_pause_for_each_window(opening, repeated, closing):
    steps = steps_of(opening + repeated * (4 * WINDOW_BYTES) + closing)
    assert steps.count(None) >= 7
