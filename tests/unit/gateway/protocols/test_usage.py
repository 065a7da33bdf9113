"""Token counts are read from each engine's responses, or else estimated."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.usage import TokenMeter
from tests.support.engines.scripted_engine import DONE, token


@pytest.mark.parametrize(
    "response",
    [
        {"usage": {"prompt_tokens": 7, "total_tokens": 10, "completion_tokens": 3}},
        {"usage": {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 3}},
        {"timings": {"cache_n": 5, "prompt_n": 2, "predicted_n": 3}},
        {"details": {"generated_tokens": 3, "input_length": 7}},
        {"text": '"usage": {"prompt_tokens": 99}', "usage": {"input_tokens": 7, "output_tokens": 3}},
        {"usage": {"input_tokens": 7, "output_tokens": 3}, "metadata": {"usage": {"output_tokens": 0}}},
        {"content": [{"details": {"total_tokens": 999}}], "usage": {"input_tokens": 7, "output_tokens": 3}},
        {"data": "a" * 300_000, "usage": {"prompt_tokens": 7, "more": {"a": 1}, "completion_tokens": 3}},
    ],
)
@given(cut=st.integers(0, 120))
def test_each_engines_report_is_read_wherever_it_is_cut(response, cut):
    meter, text = TokenMeter(), json.dumps(response).encode()
    meter.read_body(text[:cut])
    meter.read_body(text[cut:])
    assert meter.tokens() == (7, 3, False)


def test_a_stream_that_gives_no_counts_is_estimated():
    meter = TokenMeter()
    meter.estimated_prompt_tokens = 40
    EventStream(OPENAI, meter).feed(token("a") + token("a") + token("a", "stop") + DONE)
    assert meter.tokens() == (40, 3, True)
