"""Writing untrusted text."""

import io

from roundhouse.cli.formatting import sanitize_text
from roundhouse.cli.terminal import write_sanitized


def test_text_stays_text():
    text = "[red]a\tb\n👩\u200d🔬 می\u200cشود\xa0"
    assert sanitize_text(text) == text
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    write_sanitized("é\ud800a", stream)
    assert stream.buffer.getvalue() == b"??a"
