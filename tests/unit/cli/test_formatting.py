"""Durations, and text that is safe for a terminal."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.cli.formatting import format_duration, sanitize_text


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.9, "0s"), (59, "59s"), (60, "1m"), (303, "5m3s"), (3605, "1h"), (90061, "1d1h")]
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_no_control_character_reaches_the_terminal(text):
    assert {each for each in sanitize_text(text) if unicodedata.category(each) == "Cc"} <= {"\n", "\t"}
