import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.kube.decoding import MAX_DEPTH, clean_object, decode_json

TOO_DEEP = b"[" * 9000 + b"]" * 9000
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text('[]{}"\\é\n', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('a]"\\', max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("data", "value"),
    [(b'"a\xffb"', "a\ufffdb"), (rb'"a\ud800b"', "a?b"), (rb'"\udc00\ud83d\ude00"', "?😀"), (b"1e999", None)],
)
def test_a_value_that_python_cannot_hold_is_replaced(data, value):
    assert decode_json(b'{"odd": %b, "next": 1}' % data) == {"odd": value, "next": 1}


@settings(max_examples=40)
@given(json_values, json_values)
def test_the_neighbours_of_a_value_that_is_too_deep_are_decoded_as_usual(before, after):
    data = b"[%b, %b, %b]" % (json.dumps(before).encode(), TOO_DEEP, json.dumps(after).encode())
    assert decode_json(data)[::2] == [before, after]


@pytest.mark.parametrize(
    "data",
    [b"", b"<html>", b'{"cut": "\\', b"\xff\x00", b"NaN", b"[" * 9000, b"]" * 9000 + TOO_DEEP],
    ids=lambda data: repr(data[:10]),
)
def test_what_is_not_json_is_a_decode_error(data):
    with pytest.raises(msgspec.DecodeError):
        decode_json(data)


@pytest.mark.parametrize("levels", [MAX_DEPTH, 500, 9000])
def test_a_deep_object_is_cut_alike_wherever_it_stands_in_a_response(levels):
    item = b'{"metadata": {}, "data": %b}' % (b"[" * levels + b"]" * levels)
    alone, listed = decode_json(item), decode_json(b'{"items": [%b]}' % item)["items"][0]
    clean_object(alone)
    clean_object(listed)
    assert alone == listed == {"metadata": {}, "data": nested(MAX_DEPTH)}


def test_fields_that_are_bulky_or_of_the_wrong_type_are_dropped():
    metadata = {
        "name": "a",
        "uid": [],
        "annotations": None,
        "labels": {"a": "b", "c": 1},
        "managedFields": [],
    }
    item = {"metadata": metadata, "spec": {"replicas": 1}, "status": None}
    clean_object(item)
    assert item == {"metadata": {"name": "a", "labels": {"a": "b"}}, "spec": {"replicas": 1}}
