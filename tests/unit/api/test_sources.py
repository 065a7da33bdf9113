import pytest

from roundhouse.api.sources import Hub, InImage, OnClaim, parse_source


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
