import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.body.json_body import MAX_FIELDS, MAX_VALUE_BYTES, parse_body
from roundhouse.gateway.errors import GatewayError
from tests.support.gateway.work import python_calls

TEXT = st.text('model"\\:,{}[] \né😀', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.just("model"), inner, max_size=3),
    max_leaves=6,
)


def rewritten(data, name="new"):
    return b"".join(parse_body(data).with_model(name))


@pytest.mark.parametrize(
    ("sent", "forwarded"),
    [
        (b'{"model":"a"}', b'{"model":"new"}'),
        (b' {\r\n\t"n" : 1.10 , "model" : "a" }\r\n', b' {\r\n\t"n" : 1.10 , "model" : "new" }\r\n'),
        (b'{"x":{"model":"a"},"model":"a"}', b'{"x":{"model":"a"},"model":"new"}'),
        (b'{"seed":1e999,"mod\\u0065l":"a"}', b'{"seed":1e999,"mod\\u0065l":"new"}'),
        (b'{"n":1,"n":2,"model":null}', b'{"n":1,"n":2,"model":"new"}'),
        (b'\xef\xbb\xbf{"model":"a"}', b'{"model":"new"}'),
        (b'{"n":1}', b'{"model":"new","n":1}'),
        (b"{ }", b'{"model":"new" }'),
    ],
)
def test_only_the_model_changes(sent, forwarded):
    assert rewritten(sent) == forwarded


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(TEXT.filter(lambda name: name != "model"), VALUES), max_size=4),
    st.integers(0, 4),
    TEXT,
    TEXT,
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_any_body_keeps_its_meaning(fields, position, old, new, indent, ensure_ascii):
    body = dict([*fields[:position], ("model", old), *fields[position:]])
    data = json.dumps(body, indent=indent, ensure_ascii=ensure_ascii).encode()
    assert parse_body(data).model == old
    assert json.loads(rewritten(data, new)) == {**body, "model": new}


@pytest.mark.parametrize("value", [b"null", b"7", b'["a"]', b'"' + b"a" * 5000 + b'"', b'"\xff"'])
def test_a_model_that_cannot_be_a_name_counts_as_absent(value):
    assert parse_body(b'{"model":' + value + b"}").model is None


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"prompt":"half a pair: \\ud83d"}', r"JSON object: \\ud83d is half of a surrogate pair.*byte 24"),
        (b'{"prompt":"\\uD83D and much more text"}', "uD83D is half"),
        (b'{"prompt":"\\ud83d\\ude00\\ude00"}', "ude00 is half.*byte 23"),
        (b'{"prompt":"\\\\ud83d", ', "truncated"),
        (b'{"prompt":"\\ud83d\\ude', "truncated"),
        (b'{"model":"a"', "JSON object"),
        (b'{"model":"a"} {}', "JSON object"),
        (b'{"\xff":1}', "JSON object"),
        ('{"model":"a"}'.encode("utf-16"), "JSON object"),
        (b'{"model":"a","model":"b"}', "only once"),
        (b'{"model":"a","MODEL":"b"}', "only once"),
        (b'{"model":"a","mod\\u0065l":"b"}', "only once"),
        (b'{"Model":"a"}', "lower case"),
        (b"{" + b",".join(b'"%d":1' % n for n in range(MAX_FIELDS + 1)) + b"}", "top-level fields"),
        (b'{"x":' + b"[" * 100_000, "nested too deeply"),
        (b"{" + b'"a":1,' * MAX_FIELDS + b'"b":1}', "top-level fields"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_body_is_refused_with_the_cause(data, cause):
    with pytest.raises(GatewayError, match=cause) as refusal:
        parse_body(data)
    assert refusal.value.status == 400


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(TEXT, VALUES, max_size=4), st.dictionaries(TEXT, VALUES, max_size=3), st.booleans())
def test_fields_are_added_or_replaced(body, fields, overlap):
    body = body | dict.fromkeys(fields if overlap else (), "old")
    values = {name: json.dumps(value).encode() for name, value in fields.items()}
    assert json.loads(b"".join(parse_body(json.dumps(body).encode()).with_fields(values))) == body | fields


def test_a_field_that_is_set_is_set_wherever_it_repeats():
    body = parse_body(b'{"lora":1, "n":1.10, "lora":2}')
    assert b"".join(body.with_fields({"lora": b"[]"})) == b'{"lora":[], "n":1.10, "lora":[]}'


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "é", '"', "model", "Model"]), VALUES), max_size=4),
    st.sampled_from([",", ", "]),
    st.sampled_from([":", ": "]),
    st.booleans(),
)
def test_every_value_is_located_however_the_body_is_spaced(fields, comma, colon, ensure_ascii):
    def encode(value):
        return json.dumps(value, ensure_ascii=ensure_ascii, separators=(comma, colon))

    data = ("{" + comma.join(encode(name) + colon + encode(value) for name, value in fields) + "}").encode()
    names = [name for name, _ in fields]
    if "Model" in names or names.count("model") > 1:
        with pytest.raises(GatewayError, match="only once"):
            parse_body(data)
        return
    body = parse_body(data)
    for name in names:
        assert body.values(name) == {encode(value).encode() for each, value in fields if each == name}


def test_a_compact_body_takes_no_call_for_each_field():
    def parse(fields):
        data = json.dumps({f"field{n}": n for n in range(fields)}, separators=(",", ":")).encode()
        return python_calls(lambda: parse_body(data))

    assert parse(50) == parse(5)


def test_a_large_name_or_value_is_not_copied():
    large = b"a" * 100_000
    body = parse_body(b'{"%b":1,"stream":"%b"}' % (large, large))
    assert max(map(len, body.spans)) < 1000
    assert [len(value) for value in body.values("stream")] == [MAX_VALUE_BYTES]
