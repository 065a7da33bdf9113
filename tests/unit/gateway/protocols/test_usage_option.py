"""The gateway asks engines for a stream's token counts, and the client does not notice."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.protocols.sse import EventStream
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.protocols.usage_option import UsageHider, usage_request_fields


def events(*fields):
    data = [json.dumps(each, separators=(",", ":")).encode() for each in fields]
    return b"".join(b"data: %b\n\n" % each for each in (*data, b"[DONE]"))


WORD, LAST = ({"choices": [{"text": "a", "finish_reason": reason}]} for reason in (None, "stop"))
FINGERPRINT = {"system_fingerprint": "v1"}


@given(st.lists(st.integers(0, 400), max_size=6), st.sampled_from([b"\n", b"\r\n"]))
def test_the_client_gets_what_it_would_without_the_counts(cuts, newline):
    sent = events(
        WORD, WORD, LAST, {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}} | FINGERPRINT
    ).replace(b"\n", newline)
    meter, hider = TokenMeter(), UsageHider()
    stream, edges = EventStream(OPENAI, meter), [0, *sorted(cuts), len(sent)]
    shown = [hider.without_usage(stream.feed(sent[start:end])) for start, end in itertools.pairwise(edges)]
    wanted = events(WORD, WORD, LAST | FINGERPRINT).replace(b"\n", newline)
    assert b"".join(shown) + hider.finish(stream.finish(cut=False)) == wanted
    assert meter.tokens() == (7, 3, False)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({"stream": True}, {"include_usage": True}),
        (
            {"stream": True, "stream_options": {"include_usage": False, "x": 1}},
            {"include_usage": True, "x": 1},
        ),
        ({"stream": True, "stream_options": {"include_usage": True}}, None),
        ({"stream": True, "stream_options": "wrong"}, None),
        ({"stream": False}, None),
    ],
)
def test_counts_are_asked_for_only_where_the_client_did_not(body, options):
    fields = usage_request_fields(parse_body(json.dumps(body).encode()))
    assert json.loads(fields.get("stream_options", "null")) == options
