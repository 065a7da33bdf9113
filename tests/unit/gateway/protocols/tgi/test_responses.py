"""Streamed completions are translated into TGI's events and whole responses."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.protocols.tgi.requests import ResponseOptions
from roundhouse.gateway.protocols.tgi.responses import TgiResponseStream

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def vllm_stream(groups, reason):
    """Return a stream with one event for each group of token texts. vLLM too may group tokens."""
    count, events = 0, b""
    for position, texts in enumerate(groups):
        ids = list(range(count + 1, count + 1 + len(texts)))
        count += len(texts)
        choice = {
            "text": "".join(texts),
            "token_ids": ids,
            "logprobs": {
                "tokens": [text or "<eos>" for text in texts],
                "token_logprobs": [-1.0] * len(texts),
            },
            "finish_reason": reason if position == len(groups) - 1 else None,
        }
        events += event(choices=[choice], usage={"prompt_tokens": 4, "completion_tokens": count})
    return events + DONE


def translate(data, size=10_000, **options):
    """Feed `data` in pieces of `size` bytes. Return the translator, and the events that it produced."""
    generation = TgiResponseStream(
        ResponseOptions(max_tokens=99, details=True, **options), traits_of("vllm"), json_lines=False
    )
    sent = b""
    for start in range(0, len(data), size):
        sent += generation.feed(data[start : start + size])
    sent += generation.finish(cut=False)
    return generation, [json.loads(line[5:]) for line in sent.split(b"\n\n") if line]


TEXT = st.text('abé"\n', min_size=1, max_size=3)
GROUPS = st.lists(st.lists(TEXT, min_size=1, max_size=3), min_size=1, max_size=5)


@given(GROUPS, st.lists(TEXT, max_size=3), st.integers(1, 400))
def test_streamed_or_whole_the_text_ends_with_the_first_stop(groups, stops, size):
    text = "".join(map("".join, groups))
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    expected, reason = (text[: ends[0]], "stop_sequence") if ends else (text, "length")
    data = vllm_stream(groups, "length")

    whole = json.loads(translate(data, size, stops=tuple(stops))[0].whole_response()[0])
    *before, last = events = translate(data, size, stops=tuple(stops), stream=True)[1]
    tokens = [each["token"] for each in events]
    assert (
        whole["generated_text"]
        == last["generated_text"]
        == "".join(each["text"] for each in tokens)
        == expected
    )
    assert whole["details"]["tokens"] == tokens
    assert (
        [each["id"] for each in tokens] == [each["index"] for each in events] == [*range(1, len(events) + 1)]
    )
    assert last["details"] == {
        "finish_reason": reason,
        "generated_tokens": len(tokens),
        "seed": None,
        "input_length": 4,
    }
    assert not any(each["generated_text"] or each["details"] for each in before)


@given(GROUPS, st.data())
def test_a_stream_cut_anywhere_ends_in_an_error(groups, data):
    stream = vllm_stream(groups, "length")
    cut = stream[: data.draw(st.integers(0, len(stream) - len("]\n\n")))]
    *tokens, last = translate(cut, stream=True)[1]
    assert last["error_type"] == "incomplete_generation_stream"
    assert not any(each["generated_text"] for each in tokens)
    assert translate(cut)[0].failure.code == "incomplete_generation"


@pytest.mark.parametrize(
    "data",
    [
        vllm_stream([["a", ""]], "stop"),
        event(choices=[{"text": "a"}]) + event(choices=[{"text": "", "finish_reason": "stop"}]) + DONE,
    ],
    ids=["with its token", "without"],
)
def test_the_end_of_sequence_is_a_special_token(data):
    first, last = translate(data, 7, stream=True, prefix="Q: ")[1]
    assert (first["token"]["special"], last["token"]["special"]) == (False, True)
    assert (last["generated_text"], last["details"]["finish_reason"]) == ("Q: a", "eos_token")


def test_best_of_picks_the_likeliest():
    choices = [
        {
            "index": index,
            "text": text,
            "finish_reason": "length",
            "logprobs": {"tokens": [text], "token_logprobs": [score]},
        }
        for index, (text, score) in enumerate([("worse", -3), ("better", -1)])
    ]
    response = json.loads(translate(event(choices=choices) + DONE, best_of=2, seed=1)[0].whole_response()[0])
    assert response["generated_text"] == "better"
    assert [each["generated_text"] for each in response["details"]["best_of_sequences"]] == ["worse"]
