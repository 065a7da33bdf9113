"""Where `roundhouse chat` takes its prompt from."""

import io

import pytest

from roundhouse.cli.commands.chat.prompts import read_prompt


@pytest.mark.parametrize(
    ("words", "piped", "prompt"),
    [
        (["sum", "up"], b"\xef\xbb\xbf  a\r\nb\r\n", "sum up\n\n  a\nb"),
        (["-"], b"a", "a"),
        (["a"], b"", "a"),
        ([], b" \n", ""),
    ],
)
def test_the_prompt_is_the_arguments_and_then_the_pipe(monkeypatch, words, piped, prompt):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert read_prompt(words) == prompt
