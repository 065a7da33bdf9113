"""The scanner finds what a real JSON parser would, however the text is split."""

import json
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.protocols import json_scanner
from roundhouse.gateway.protocols.json_scanner import FieldScanner, field_pattern, max_depth

PATTERN = field_pattern(["usage"], ["count"])
TEXTS = st.lists(st.sampled_from(['"', "\\", "{", "}]", '"usage":{"count":9}', "a" * 150]), max_size=4).map(
    "".join
)
NAMES = st.sampled_from(["usage", "usage", "count", "other", 'a"usage', "count\\"])
VALUES = st.recursive(
    st.integers(0, 10**9 - 1) | TEXTS | st.just(0.5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(NAMES, values, max_size=4),
    max_leaves=12,
)


def reduced(fields, depth=0):
    kept = {"count": fields["count"]} if isinstance(fields.get("count"), int) else {}
    if depth < 2 and isinstance(fields.get("usage"), dict):
        kept["usage"] = reduced(fields["usage"], depth + 1)
    return kept


def scanned(text, piece_bytes):
    scanner = FieldScanner(PATTERN)
    for start in range(0, len(text), piece_bytes):
        scanner.feed(text[start : start + piece_bytes])
    return scanner.finish()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.dictionaries(NAMES, VALUES, min_size=2), st.integers(1, 600), st.sampled_from([None, 1]), st.booleans()
)
def test_the_same_fields_are_found_as_by_decoding(fields, piece_bytes, indent, is_in_list):
    text = json.dumps([fields] if is_in_list else fields, indent=indent).encode()
    assert scanned(text, piece_bytes) == reduced(fields)


def test_a_field_is_found_at_every_offset_from_the_end_of_a_block():
    for padding in range(8150, 8200):
        text = json.dumps({"a": "a" * padding, "usage": {"count": 12345}, "b": "b" * 300}).encode()
        assert scanned(text, len(text)) == {"usage": {"count": 12345}}


def test_echoed_fields_are_skipped_by_the_block_and_not_one_by_one():
    text = json.dumps({"tools": [{"usage": {}}] * 100_000, "usage": {"count": 1}}).encode()
    with patch.object(json_scanner, "_depths", wraps=json_scanner._depths) as steps:
        assert scanned(text, 2**18) == {"usage": {"count": 1}}
    assert steps.call_count < 3000


def test_brackets_in_strings_are_no_nesting():
    assert max_depth(rb'{"a": ["\"[[[[", "\\", [{}]], "b": [') == 4
