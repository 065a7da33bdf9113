import pytest

from roundhouse.api.redaction import redact


@pytest.mark.parametrize(
    "text",
    ["hf://org/repo@v1.0/a.gguf", "org/repo:Q4_0@v1.0", "max_tokens=100000", "--max-num-batched-tokens 8192"],
)
def test_plain_text_is_not_redacted(text):
    assert redact(text) == text
