import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from roundhouse.api.names import child_name, label_value
from roundhouse.api.sources import Hub, InImage, OnClaim, parse_source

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
    ("text", "source"),
    [
        ("gpt2", Hub("gpt2")),
        (" org/repo@refs/pr/4\n", Hub("org/repo", "refs/pr/4")),
        ("org/repo-GGUF:Q4_K_M", Hub("org/repo-GGUF", quant="Q4_K_M")),
        ("hf://org/repo@v1/sub/a.gguf", Hub("org/repo", "v1", "sub/a.gguf")),
        ("HF://org/repo@refs/pr/4/a.gguf", Hub("org/repo", "refs/pr/4", "a.gguf")),
        ("hf://org/repo/", Hub("org/repo")),
        ("pvc://claim", OnClaim("claim", "")),
        ("pvc://claim//a/./b/", OnClaim("claim", "a/b")),
        ("file:///models/a", InImage("/models/a")),
        ("/opt/ml/model", InImage("/opt/ml/model")),
    ],
)
def test_sources(text, source):
    assert parse_source(text) == source


@pytest.mark.parametrize(
    "text",
    [
        "--flag",
        "a b",
        "a/b/c",
        "ftp://user:hunter2@x/y",
        "pvc://",
        "pvc://c/../x",
        "hf://org",
        "file://",
        "a\nb",
    ],
)
def test_bad_sources_are_refused_without_being_quoted(text):
    with pytest.raises(ValueError, match=r"must be|cannot") as error:
        parse_source(text)
    assert "hunter2" not in str(error.value)
