import re
from string import ascii_lowercase, digits

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from roundhouse.api.names import (
    FullName,
    child_name,
    digest,
    head_hostname,
    label_value,
    worker_set_name,
    workers_service_name,
)

ALPHABET = f"{ascii_lowercase}{digits}-"
# Much quicker than drawing from a regular expression. Long labels are asked for, or there would be few.
labels = (st.text(ALPHABET, max_size=62) | st.text(ALPHABET, min_size=40, max_size=62)).map(
    lambda text: text.strip("-") or "a"
)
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


@given(object_names, labels, st.sampled_from(["0", "999"]))
def test_worker_sets_and_heads_get_valid_names(endpoint, worker, group):
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,50}[0-9]", worker_set_name(endpoint, worker, group))
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,61}[0-9]", head_hostname(endpoint, group))
    expanded = worker_set_name(endpoint, worker, "$(GROUP)").replace("$(GROUP)", group)
    assert expanded == worker_set_name(endpoint, worker, group)


@given(labels, labels, labels)
def test_the_names_of_worker_sets_and_heads_stay_apart(one, two, three):
    assert worker_set_name(f"{one}-{two}", three, "0") != worker_set_name(one, f"{two}-{three}", "0")
    assume(two != three)
    assert worker_set_name(one, two, "0") != worker_set_name(one, three, "0")
    assert head_hostname(one + two, "0") != head_hostname(one + three, "0")


def test_the_names_in_a_group_never_change():
    # Stored pod templates hold these.
    assert workers_service_name("big") == "big-workers"
    assert head_hostname("big", "1") == "big-g1"
    assert worker_set_name("big", "m40", "1") == "big-m40-g1"
    assert worker_set_name("big", "a-b", "1") == f"big-a-b-{digest('big.a-b')}-g1"


@pytest.mark.parametrize(
    ("text", "full_name"), [("llama@team", FullName("llama", "team")), ("llama", FullName("llama"))]
)
def test_a_full_name_is_parsed_and_written_back(text, full_name):
    assert FullName.parse(text) == full_name
    assert f"{full_name}" == text
