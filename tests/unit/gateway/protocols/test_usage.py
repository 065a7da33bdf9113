"""Token counts are read from each engine's responses, or else estimated."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.body.types import OpaqueBody
from roundhouse.gateway.protocols.dialects import ANTHROPIC, OPENAI
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.routes import ROUTES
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


USAGE = b'"usage": {"prompt_tokens": 7, "details": {"cached_tokens": 5}, "completion_tokens": 3}'
FALSE_USAGE = {"usage": {"prompt_tokens": 999, "completion_tokens": 999}}


def tokens_in(body, piece_bytes, content_type="application/json"):
    meter = TokenMeter()
    meter.read_headers({"Content-Type": content_type})
    for start in range(0, len(body), piece_bytes):
        meter.read_body(body[start : start + piece_bytes])
    return meter.tokens()


@pytest.mark.parametrize("piece_bytes", [1000, 65_537, 10**9])
@pytest.mark.parametrize("position", range(3))
def test_counts_are_read_wherever_they_stand_in_a_long_answer(position, piece_bytes):
    echoes = json.dumps([FALSE_USAGE, json.dumps(FALSE_USAGE), '}]"\\'] * 2000).encode()
    fields = [b'"before": ' + echoes, b'"after": ' + echoes]
    fields.insert(position, USAGE)
    assert tokens_in(b"{%b}" % b",".join(fields), piece_bytes) == (7, 3, False)


@pytest.mark.parametrize(
    "value", [b"NaN", rb'"\ud83d"', b'"\xff"', b"[" * 5000 + b"]" * 5000], ids=["NaN", "half", "byte", "deep"]
)
def test_what_the_decoder_refuses_hides_no_counts(value):
    body = b'{"echo": %b, %b}' % (value, USAGE)
    meter = TokenMeter()
    EventStream(OPENAI, meter).feed(b'data: {"response": %b}\n\n' % body)
    assert tokens_in(body, 10**9) == meter.tokens() == (7, 3, False)


def test_a_transcript_in_plain_text_is_not_taken_for_counts():
    assert tokens_in(json.dumps(FALSE_USAGE).encode(), 10**9, "text/plain") == (0, 0, False)


def test_a_long_answer_is_not_kept():
    body = b'{%b, "data": [%b0]}' % (USAGE, b'{"embedding": [%b0]},' % (b"-0.0123456789," * 768) * 800)
    tracemalloc.start()
    try:
        assert tokens_in(body, 65_536) == (7, 3, False)
        assert tracemalloc.get_traced_memory()[1] < len(body) / 10
    finally:
        tracemalloc.stop()


def streamed(*chunks, dialect=OPENAI):
    """Return the counts of a stream of these chunks, whose request had 160 bytes."""
    meter = TokenMeter()
    meter.record_sent(ROUTES["/v1/completions"], OpaqueBody(b" " * 160))
    stream = EventStream(dialect, meter)
    for chunk in chunks:
        stream.feed(chunk)
    return meter.tokens()


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_that_gives_no_counts_is_estimated(newline):
    events = token("a") + b": ping\n\n" + token("a") + token("a", "stop") + DONE
    assert streamed(events.replace(b"\n", newline)) == (40, 3, True)


@pytest.mark.parametrize(
    ("chunks", "completion_tokens"),
    [
        ([token("tok " * 8)] * 100, 800),
        ([token("tok " * 8) * 100], 800),
        ([token(text) for text in (" the", " implementation", ",") * 100], 300),
        ([event(choices=[{"text": " a", "logprobs": {"tokens": ["tok " * 8] * 20}}])] * 100, 100),
        ([*[token(" a")] * 1000, token("call" * 200)], 1001),
        ([token("data:" * 4)], 5),
        ([event(id="data:" * 50)], 1),
    ],
    ids=[
        "batched",
        "one chunk",
        "long words",
        "logprobs",
        "one long event",
        "data in text",
        "data in a field",
    ],
)
def test_a_cut_stream_is_estimated_from_its_events_and_their_text(chunks, completion_tokens):
    assert streamed(*chunks) == (40, completion_tokens, True)


@pytest.mark.parametrize("is_one_chunk", [False, True])
def test_a_report_at_the_start_of_a_stream_is_not_taken_for_the_total(is_one_chunk):
    start = event(type="message_start", message={"usage": {"input_tokens": 7, "output_tokens": 1}})
    chunks = [start, *[event(type="content_block_delta", delta={"text": "a"})] * 50]
    chunks = [b"".join(chunks)] if is_one_chunk else chunks
    assert streamed(*chunks, dialect=ANTHROPIC) == (7, 51, True)
    chunks.append(event(type="message_delta", usage={"output_tokens": 48}))
    assert streamed(*chunks, dialect=ANTHROPIC) == (7, 48, False)
    assert streamed(*chunks, event(type="message_stop"), dialect=ANTHROPIC) == (7, 48, False)
