"""Writing YAML."""

import pytest

from roundhouse.api.documents import dump_documents


@pytest.mark.parametrize("text", ["1e5", "12345e6789", "y", "N", "0o17"])
def test_text_that_kubectl_would_take_for_something_else_is_quoted(text):
    assert dump_documents([[text]]) == f"- '{text}'\n"
