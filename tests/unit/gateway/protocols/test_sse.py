import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.protocols.dialects import ANTHROPIC, OPENAI, OPENAI_RESPONSES
from roundhouse.gateway.protocols.sse import MAX_EVENT_BYTES, EventStream, expects_event_stream
from roundhouse.gateway.routes import parse_path
from tests.support.engines.scripted_engine import DONE, token

TOKENS = token("a") + b": ping\n\n" + token("b")
CUTS = st.lists(st.integers(0, 500), max_size=8).map(sorted)
seeded = settings(derandomize=True, max_examples=150, deadline=None)


def relayed(data, cuts=()):
    """Return what the client is sent when the engine's `data` arrives split at the offsets `cuts`."""
    stream, sent = EventStream(OPENAI), b""
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        if data[start:end] and not stream.failure:
            sent += stream.feed(data[start:end])
    return sent + stream.finish(cut=False)


def last_error(sent):
    return json.loads(sent.rstrip().rpartition(b"\n")[2].removeprefix(b"data: "))["error"]


@seeded
@given(CUTS, st.sampled_from([b"\n", b"\r\n"]))
def test_a_whole_stream_passes_unchanged_however_it_is_split(cuts, newline):
    data = (TOKENS + DONE).replace(b"\n", newline)
    assert relayed(data, cuts) == data


def test_a_stream_cut_at_any_byte_ends_in_an_error_after_whole_events():
    data = TOKENS + DONE
    for length in range(len(data.rstrip())):
        sent = relayed(data[:length])
        assert b"[DONE" not in sent
        assert last_error(sent)["code"] == "stream_broken"
        whole = [event for event in TOKENS.split(b"\n\n")[:-1] if event in data[:length]]
        assert [event for event in sent.split(b"\n\n")[:-2] if event.startswith(b"data")] == [
            event for event in whole if event.startswith(b"data")
        ]


@seeded
@given(
    CUTS,
    st.sampled_from(
        [
            b'data: {"error": {"message": "out of memory", "code": 500}}\n\n',
            b'data:{"error":"out of memory"}\n\n',
            b'data: {"object": "error", "message": "out of memory"}\n\n',
            b'error: {"code": 500, "message": "out of memory"}\n\n',
        ]
    ),
)
def test_an_engines_error_is_the_last_event_even_if_done_follows(cuts, failure):
    sent = relayed(TOKENS + failure + DONE, cuts)
    assert sent.startswith(TOKENS)
    assert b"[DONE]" not in sent
    assert last_error(sent)["message"] == "out of memory"


@pytest.mark.parametrize("text", ["\n\ndata: [DONE]\n\n", '\ndata: {"error": {}}', "\nerror: no"])
def test_a_models_own_words_neither_end_nor_fail_a_stream(text):
    assert relayed(token(text) + DONE) == token(text) + DONE
    assert last_error(relayed(token(text)))["code"] == "stream_broken"


def test_a_null_error_field_is_no_failure():
    data = b'data: {"error": null, "choices": []}\n\n' + DONE
    assert relayed(data) == data


def test_done_without_its_blank_line_is_completed():
    assert relayed(TOKENS + b"data: [DONE]\n") == TOKENS + DONE


def test_an_endless_event_is_not_collected():
    assert "more than" in last_error(relayed(b"data: " + b"a" * MAX_EVENT_BYTES))["message"]


@pytest.mark.parametrize("kind", ["error", "response.completed"])
def test_what_a_response_echoes_neither_ends_nor_fails_its_stream(kind):
    data = b'data: {"type":"response.created","response":{"metadata":{"type":"%b"}}}\n\n' % kind.encode()
    stream = EventStream(OPENAI_RESPONSES)
    assert (stream.feed(data), stream.complete, stream.failure) == (data, False, None)


@pytest.mark.parametrize(
    ("dialect", "kind"), [(ANTHROPIC, b"message_stop"), (OPENAI_RESPONSES, b"response.completed")]
)
def test_only_a_whole_closing_event_ends_a_stream(dialect, kind):
    data = b'event: %b\ndata: {"type":"%b","response":{}}' % (kind, kind)
    for length in range(len(data) + 1):
        stream = EventStream(dialect)
        sent = stream.feed(data[:length]) + stream.finish(cut=False)
        assert sent == data + b"\n\n" if length == len(data) else sent.startswith(b"event: error\n")


@pytest.mark.parametrize(
    ("path", "body", "streams"),
    [
        ("/v1/chat/completions", b'{"stream" : true }', True),
        ("/v1/chat/completions", b'{"stream": false}', False),
        ("/v1/chat/completions", b'{"stream": true, "stream": false}', False),
        ("/v1/chat/completions", b'{"extra": {"stream": true}}', False),
        ("/v1/embeddings", b'{"stream": true}', False),
        ("/v1/messages/count_tokens", b'{"stream": true}', False),
        ("/", b'{"stream": true}', True),
        ("/generate", b'{"stream": true}', False),
        ("/generate_stream", b"{}", True),
        ("/models/m/v2/models/m/generate_stream", b"{}", True),
    ],
)
def test_which_held_requests_may_be_sent_comments(path, body, streams):
    assert expects_event_stream(parse_path(path, "POST").route, parse_body(body)) == streams
