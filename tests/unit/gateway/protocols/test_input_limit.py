"""What is counted against the limit on input tokens, and how the engine's counts are read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.input_limit import (
    CountReader,
    certainly_fits,
    fields_to_count,
    rendered_text,
    text_request,
)
from roundhouse.gateway.routes import ROUTES, TGI_ROUTES

COMPLETIONS = "/v1/completions"


@pytest.mark.parametrize(
    ("engine", "path", "body", "expected"),
    [
        ("vllm", COMPLETIONS, '{"prompt": "first", "prompt": "last"}', {"prompt": "last"}),
        ("vllm", COMPLETIONS, '{"prompt": null}', {}),
        ("vllm", COMPLETIONS, '{"prompt": "a", "truncate_prompt_tokens": 10}', {}),
        ("vllm", COMPLETIONS, '{"prompt": "a", "truncate_prompt_tokens": 11}', {"prompt": "a"}),
        ("vllm", COMPLETIONS, '{"prompt": "a", "truncate_prompt_tokens": -1}', {"prompt": "a"}),
        ("llamacpp", COMPLETIONS, '{"prompt": "a", "truncate_prompt_tokens": 10}', {"prompt": "a"}),
        ("vllm", "/v1/messages", '{"messages": [], "truncate_prompt_tokens": 10}', {"messages": []}),
        ("vllm", "/v1/messages/count_tokens", '{"messages": []}', {}),
        ("vllm", "/v1/embeddings", '{"messages": []}', {"messages": []}),
        ("llamacpp", "/v1/embeddings", '{"content": "a"}', {"content": "a"}),
        ("vllm", "/generate", '{"inputs": "a", "parameters": {"truncate": 10}}', {}),
        ("vllm", "/generate", '{"inputs": "a", "parameters": {"truncate": null}}', {"inputs": "a"}),
        ("vllm", "/", '{"inputs": "a", "parameters": null, "truncate_prompt_tokens": 1}', {"inputs": "a"}),
        ("ollama", COMPLETIONS, '{"prompt": "a"}', {}),
    ],
)
def test_what_the_engine_will_read_is_counted(engine, path, body, expected):
    fields = fields_to_count((ROUTES | TGI_ROUTES)[path], parse_body(body.encode()), traits_of(engine), 10)
    assert {name: json.loads(bytes(value)) for name, value, _ in fields} == expected


def test_only_short_ascii_text_needs_no_count():
    assert certainly_fits(memoryview(b'"Hello"'), 30)
    assert not certainly_fits(memoryview(b'"Hello!"'), 30)
    # Normalization turns this one character into 33 bytes.
    for ensure_ascii in (True, False):
        assert not certainly_fits(memoryview(json.dumps("\ufdfa", ensure_ascii=ensure_ascii).encode()), 32)


@pytest.mark.parametrize(("switch", "copied"), [("false", {"add_special_tokens": False}), ("null", {})])
def test_a_clients_switch_reaches_the_count(switch, copied):
    counter = traits_of("vllm").token_counters[COMPLETIONS]["prompt"]
    body = parse_body(f'{{"add_special_tokens": {switch}, "seed": 1}}'.encode())
    sent = json.loads(b"".join(text_request(counter, memoryview(b'"a"'), body, "served")))
    assert sent == {"model": "served", "prompt": "a", **copied}


@given(st.lists(st.integers(0, 999), max_size=12), st.sampled_from([None, 1]), st.integers(1, 40))
def test_a_count_is_read_from_any_split_of_the_response(ids, indent, size):
    data = json.dumps({"count": len(ids), "tokens": ids, "others": [1, 2]}, indent=indent).encode()
    for field in ("count", "tokens"):
        reader = CountReader(field)
        counts = (reader.feed(data[start : start + size]) for start in range(0, len(data), size))
        assert next(count for count in counts if count is not None) == len(ids)


@pytest.mark.parametrize("chunks", [[b"{}", b""], [b'{"tokens": [1, 2', b""], [b" " * 5000]])
def test_a_response_without_a_count_is_an_error(chunks):
    reader = CountReader("tokens")
    with pytest.raises(GatewayError, match="has no `tokens`"):
        list(map(reader.feed, chunks))


def test_a_rendered_chat_is_not_decoded():
    assert rendered_text(b'{"prompt": "a \\"b\\""}\n', "prompt") == b'"a \\"b\\""'
    with pytest.raises(GatewayError, match="has no `prompt`"):
        rendered_text(b'{"prompt": null}', "prompt")
