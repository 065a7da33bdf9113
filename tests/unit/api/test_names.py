import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from roundhouse.api.names import FullName, child_name, label_value

labels = st.from_regex(r"[a-z0-9]([-a-z0-9]{0,60}[a-z0-9])?", fullmatch=True)
object_names = st.lists(labels, min_size=1, max_size=4).map(".".join)


@given(object_names, st.sampled_from(["", "0123456789"]))
def test_every_name_gives_valid_child_names(name, suffix):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", child_name(name, suffix))
    assert re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,61}[a-z0-9])?", label_value(name))


@given(object_names, labels, labels)
def test_names_with_a_common_beginning_stay_apart(stem, one, other):
    assume(one != other)
    assert child_name(stem + one) != child_name(stem + other)
    assert label_value(stem + one) != label_value(stem + other)


def test_child_names_never_change():
    # Existing children are found by these.
    assert [child_name(name) for name in ("llama", "a.b", "7b")] == [
        "llama",
        "a-b-2e7336dc",
        "ie-7b-925a7bf1",
    ]


@pytest.mark.parametrize(
    ("text", "full_name"), [("llama@team", FullName("llama", "team")), ("llama", FullName("llama"))]
)
def test_a_full_name_is_parsed_and_written_back(text, full_name):
    assert FullName.parse(text) == full_name
    assert f"{full_name}" == text
