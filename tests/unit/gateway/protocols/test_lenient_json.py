"""Wherever the gateway decodes JSON from a client or an engine, bad JSON raises nothing."""

import json

import pytest

from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.protocols.dialects import ANTHROPIC, OPENAI
from roundhouse.gateway.protocols.lenient_json import decode_object
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.stop_sequences import StopTrimmer
from roundhouse.gateway.protocols.usage_option import UsageHider, usage_request_fields

BAD_VALUES = {
    "deep nesting": b"[" * 100_000 + b"]" * 100_000,
    "huge integer": b"9" * 5000,
    "huge float": b"1e999",
    "not a number": b"NaN",
    "lone high surrogate": rb'"\ud83d"',
    "lone low surrogate": rb'"\udc00"',
    "invalid UTF-8": b'"\xff"',
}
each_bad_value = pytest.mark.parametrize("value", BAD_VALUES.values(), ids=BAD_VALUES)


def stream_options_for(value):
    """Return the `stream_options` that the gateway sets if the client's have `value`, or None."""
    body = parse_body(b'{"stream":true,"stream_options":{"x":%b}}' % value)
    return usage_request_fields(body).get("stream_options")


@pytest.mark.parametrize("data", [b"", b"[]", b"null", b'"a"', b"{", b"{} {}", b'{"\xff":1}'])
def test_only_a_valid_object_is_decoded(data):
    assert decode_object(data) is None
    assert decode_object(b" {} ") == {}


@each_bad_value
def test_a_bad_response_is_not_trimmed(value):
    data = b'{"choices":[{"text":"a.b"}],"x":%b}' % value
    assert StopTrimmer((".",)).trim(data) == data


@each_bad_value
def test_a_bad_usage_event_is_passed_on(value):
    event = b'data: {"choices":[],"usage":{"prompt_tokens":1},"x":%b}\n\n' % value
    assert UsageHider().finish(event) == event


@each_bad_value
def test_a_bad_event_neither_ends_nor_fails_a_stream(value):
    stream = EventStream(ANTHROPIC)
    for event_type in (b"message_stop", b"error"):
        event = b'data: {"type":"%b","x":%b}\n\n' % (event_type, value)
        assert (stream.feed(event), stream.complete, stream.failure) == (event, False, None)


@each_bad_value
def test_a_bad_unterminated_event_is_dropped(value):
    stream = EventStream(OPENAI)
    sent = stream.feed(b'data: {"x":%b}' % value) + stream.finish(cut=False)
    assert json.loads(sent.removeprefix(b"data: "))["error"]["code"] == "stream_broken"


@pytest.mark.parametrize("value", [b"1e999", b'"\xff"', b"9" * 5000], ids=["float", "UTF-8", "integer"])
def test_bad_stream_options_are_left_for_the_engine_to_refuse(value):
    assert stream_options_for(value) is None


def test_an_integer_beyond_64_bits_keeps_its_value():
    assert json.loads(stream_options_for(b"%d" % 10**30)) == {"x": 10**30, "include_usage": True}


def test_whatever_nesting_is_decoded_can_be_encoded_again():
    """The limit is Python's recursion limit, so it depends on the stack. The depths span it."""
    for depth in range(800, 1100):
        nested = b"[" * depth + b"]" * depth
        data = b'{"choices":[{"text":"a.b"}],"x":%b}' % nested
        assert StopTrimmer((".",)).trim(data) in (data, data.replace(b"a.b", b"a"))
        finished = b'data: {"choices":[{"finish_reason":"stop"}],"x":%b}\n\n' % nested
        usage = b'data: {"choices":[],"usage":{"prompt_tokens":1},"system_fingerprint":%b}\n\n' % nested
        assert nested in UsageHider().finish(finished + usage)
