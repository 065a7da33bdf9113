"""Finds the prompts in a completion's `prompt` or an embedding's `input`, without decoding them.

A value may have tens of megabytes, so it is scanned a window at a time, with a pause after each window.
"""

import re
from collections.abc import Generator, Iterator

from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.tgi.parameters import validation_error

MAX_PROMPTS = 2048
"""The most prompts in one list, as in OpenAI's API. Each may cost a request to the engine."""

WINDOW_BYTES = 64 * 1024

_SEPARATORS = re.compile(rb"[\s,]*+")
_STRING_CONTENT = re.compile(rb'(?:[^"\\]++|\\.)*+')
_TOKEN_IDS = re.compile(rb"[\d\s,]*+")
_QUOTE, _OPENING, _CLOSING = b'"[]'


def split_prompts(field: str, value: memoryview) -> Iterator[memoryview | int | None]:
    """Yield each prompt in `value`, the valid JSON of the request's `field`.

    A text is yielded as its JSON string, and a list of token ids as its length. None is a pause, at which the
    caller should let other tasks run. Raises a 422 unless `value` is a prompt or a list of prompts.
    """
    if value[0] == _QUOTE:
        yield value
        return
    if value[0] != _OPENING:
        raise _unknown_form_error(field)
    position = yield from _skip(_SEPARATORS, value, 1)
    if value[position] not in (_QUOTE, _OPENING, _CLOSING):
        yield from _token_ids(field, value, 0)
        return

    prompt_count = 0
    while value[position] != _CLOSING:
        prompt_count += 1
        if prompt_count > MAX_PROMPTS:
            raise validation_error(f"`{field}` may have at most {MAX_PROMPTS} prompts")
        if value[position] == _QUOTE:
            end = (yield from _skip(_STRING_CONTENT, value, position + 1)) + 1
            yield value[position:end]
        elif value[position] == _OPENING:
            end = yield from _token_ids(field, value, position)
        else:
            raise _unknown_form_error(field)
        position = yield from _skip(_SEPARATORS, value, end)


def _token_ids(field: str, value: memoryview, start: int) -> Generator[int | None, None, int]:
    """Yield the length of the list of token ids that opens at `start`, and return the offset after it."""
    end = yield from _skip(_TOKEN_IDS, value, start + 1)
    if value[end] != _CLOSING:
        raise _unknown_form_error(field)
    commas = 0
    for offset in range(start, end, WINDOW_BYTES):
        commas += bytes(value[offset : min(offset + WINDOW_BYTES, end)]).count(b",")
        yield None
    yield commas + 1
    return end + 1


def _skip(pattern: re.Pattern[bytes], value: memoryview, position: int) -> Generator[None, None, int]:
    """Return the offset at which the run of `pattern` that begins at `position` ends."""
    while True:
        window_end = position + WINDOW_BYTES
        run = pattern.match(value, position, window_end)
        assert run, "each pattern matches an empty run"
        position = run.end()
        # A run stops one byte early if the window ends between a backslash and the character that it escapes.
        if position < window_end - 1:
            return position
        yield None


def _unknown_form_error(field: str) -> GatewayError:
    return validation_error(
        f"`{field}` must be a text, a list of token ids or a list of those, as this model limits input tokens"
    )
