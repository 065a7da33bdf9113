import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.protocols.stop_sequences import MAX_STOP_BYTES, StopTrimmer, stop_sequences
from tests.support.gateway.work import builtin_calls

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


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(TEXT, max_size=6), st.lists(TEXT, min_size=1, max_size=5))
def test_of_several_stops_the_one_that_begins_first_counts(tokens, stops):
    expected = min(("".join(tokens).partition(stop)[0] for stop in stops), key=len)
    trimmer = StopTrimmer(tuple(stops))
    events = [*({"text": each} for each in tokens), {"text": "", "finish_reason": "stop"}]
    assert "".join(trim_choices(trimmer, each)[0]["text"] for each in events) == expected


@pytest.mark.parametrize(
    "stops",
    [("ab",) * 800, tuple(f"x{number}" for number in range(600)), ("x" * 1000 + "y",)],
    ids=["repeated", "distinct", "long"],
)
@pytest.mark.parametrize(("events", "characters"), [(1, 2000), (500, 4)])
def test_the_work_depends_on_the_text_and_not_on_the_stops(stops, events, characters):
    trimmer = StopTrimmer(stops)
    event = json.dumps({"choices": [{"text": "x" * characters}]}).encode()
    calls = builtin_calls(lambda: [trimmer.trim(event) for _ in range(events)])
    assert calls < 20 * events + 5 * events * characters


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
