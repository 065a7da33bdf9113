import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.protocols.stop_sequences import MAX_STOP_BYTES, StopTrimmer, stop_sequences

TEXT = st.text("abé", min_size=1, max_size=3)


def trim_choices(trimmer, *choices):
    return json.loads(trimmer.trim(json.dumps({"choices": choices}).encode()))["choices"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(TEXT, max_size=6), TEXT)
def test_streamed_or_whole_the_text_ends_before_the_stop(tokens, stop):
    expected = "".join(tokens).partition(stop)[0]
    trimmer = StopTrimmer((stop,))
    events = [*({"delta": {"content": each}} for each in tokens), {"delta": {}, "finish_reason": "stop"}]
    assert "".join(trim_choices(trimmer, each)[0]["delta"].get("content", "") for each in events) == expected
    whole = {"text": "".join(tokens), "finish_reason": "stop"}
    assert trim_choices(StopTrimmer((stop,)), whole)[0]["text"] == expected


def test_each_choice_stops_at_its_own_first_stop():
    choices = [
        {"index": index, "message": {"content": text}, "finish_reason": "stop"}
        for index, text in enumerate(["a.b!", "c", None])
    ]
    trimmed = trim_choices(StopTrimmer(("!", ".")), *choices)
    assert [each["message"]["content"] for each in trimmed] == ["a", "c", None]


@pytest.mark.parametrize(
    ("fields", "stops"),
    [
        ({"stop": "a"}, ("a",)),
        ({"stop": ["a", "", "b"]}, ("a", "b")),
        ({}, ()),
        ({"stop": None}, ()),
        ({"stop": [1]}, ()),
        ({"stop": "a", "echo": True}, ()),
        ({"stop": "a" * MAX_STOP_BYTES}, ()),
    ],
)
def test_stop_sequences_are_read_from_the_request(fields, stops):
    assert stop_sequences(parse_body(json.dumps(fields).encode())) == stops
