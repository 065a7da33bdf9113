"""Responses are normalized as an engine's traits require."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.engines.traits import CHAT
from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.discovery.table import Backend, EndpointView
from roundhouse.gateway.protocols.normalize import NormalizedStream, Normalizer, normalizer_for
from roundhouse.gateway.protocols.sse import MAX_EVENT_BYTES
from roundhouse.gateway.routes import FORWARDED, ROUTES
from tests.support.engines.scripted_engine import DONE, token

BACKEND = Backend("a", "http://a", "any", "served")


def relayed(*chunks, json_lines=False):
    stream = NormalizedStream(
        ROUTES[CHAT], Normalizer(None, {}, json_lines, adds_done=True), json_lines=json_lines
    )
    return b"".join(map(stream.feed, chunks)) + stream.finish(cut=False)


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_nothing_is_normalized_for(engine):
    endpoint = EndpointView("chat", "team", engine, "Ready")
    body = parse_body(b"{}")
    assert {normalizer_for(route, body, endpoint, BACKEND, traits_of(engine)) for route in FORWARDED} == {
        None
    }


@pytest.mark.parametrize(
    ("response", "renamed"),
    [
        (b'{"model": "x","n":1.10e400}', b'{"model":"new","n":1.10e400}'),
        (
            b'{"response":{"model":"x","metadata":{"model":"x"}}}',
            b'{"response":{"model":"new","metadata":{"model":"x"}}}',
        ),
        (b'{"message":{"model":"x"}}', b'{"message":{"model":"new"}}'),
        (b'{"content":[{"input":{"model":"x"}}], "n": 1}', None),
        (b'{"message":"model"}', None),
        (b'{"model":"x"', None),
        (b"Spoken words", None),
    ],
)
def test_only_the_responses_own_model_is_renamed(response, renamed):
    assert Normalizer("new", {}, False, False).rewrite(response) == (renamed or response)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.integers(0, 500), max_size=8).map(sorted),
    st.sampled_from([b"\n", b"\r\n", b"\n\n"]),
    st.booleans(),
)
def test_lines_become_events_however_they_are_split(cuts, newline, ends_in_newline):
    events = [token("a \n"), token(" "), token("", finish_reason="stop")]
    data = (
        newline.join(event.removeprefix(b"data: ").rstrip() for event in events) + newline * ends_in_newline
    )
    chunks = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert relayed(*chunks, json_lines=True) == b"".join(events) + DONE


def test_an_endless_line_is_not_collected():
    assert b"more than" in relayed(b"a" * MAX_EVENT_BYTES, json_lines=True)


@pytest.mark.parametrize(
    ("events", "is_whole"),
    [
        ([token("a", "stop"), token("b", index=1)], False),
        ([token("a", "stop"), token("b", index=1), token("", "length", index=1)], True),
        ([token("a", finish_reason="")], False),
        ([token('"finish_reason":"stop"')], False),
        ([b": ping\n\n"], False),
        ([token("a", "stop"), DONE], True),
    ],
)
def test_done_is_added_once_every_choice_has_finished(events, is_whole):
    sent = relayed(*events)
    assert (sent.count(DONE), b"stream_broken" in sent) == (is_whole, not is_whole)
