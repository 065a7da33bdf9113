"""What stays the same through a conversation and differs between two: its start, up to the first question."""

import re
import zlib

import msgspec
from msgspec import Raw, Struct

from roundhouse.gateway.body.json_body import JsonBody

_SAMPLE_BYTES = 1024
_SEARCHED_BYTES = 256 * 1024
# Where the first answer begins, in a prompt that the client has put into a chat template.
_ANSWER = re.compile(
    rb"<\|(?:im_start\|>|start_header_id\|>)?assistant|<start_of_turn>model|\[/INST\]"
    rb"|\\n(?:### )?(?:Assistant|ASSISTANT|Response):"
)
_NOTHING = Raw(b"")


class _Part(Struct):
    """A message, or a block of one's content."""

    role: str = ""
    content: Raw = _NOTHING
    text: Raw = _NOTHING


class _Opening(Struct, array_like=True):
    """The decoder skips the rest of a list, so a long one builds nothing."""

    first: _Part | None = None
    second: _Part | None = None
    third: _Part | None = None
    fourth: _Part | None = None


_OPENING = msgspec.json.Decoder(_Opening)


def conversation_of(body: JsonBody) -> int | None:
    """The same number in every gateway. None for a request that continues nothing."""
    if (named := body.view("prompt_cache_key")) and named[0] == ord('"'):
        return _digest([named])
    turns = body.view("messages") or body.view("input") or body.view("prompt") or body.view("inputs")
    if not turns:
        return None
    try:
        texts = _texts(body.view("system") or body.view("instructions"))
        if turns[0] != ord("["):
            answer = _ANSWER.search(turns, 0, _SEARCHED_BYTES)
            return _digest(
                [*texts, turns[: answer.start() if answer else min(len(turns) - 1, _SAMPLE_BYTES)]]
            )
        for message in _parts(turns):
            texts += _texts(memoryview(message.content))
            if message.role == "user":
                break
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None  # the engine will say what is wrong, if anything is
    return _digest(texts)


def _parts(array: memoryview) -> list[_Part]:
    return [part for part in msgspec.structs.astuple(_OPENING.decode(array)) if part]


def _texts(content: memoryview | None) -> list[memoryview]:
    """Alike for a string and for one block, as clients turn one into the other to mark it for caching."""
    if content and content[0] == ord("["):
        return [memoryview(block.text)[:-1] for block in _parts(content)]
    return [content[:-1]] if content else []


def _digest(texts: list[memoryview]) -> int:
    """By each text's ends and length: a mistake costs a cache hit, and reading it all would cost more."""
    digest = 0
    for text in texts:
        digest = zlib.crc32(text[-_SAMPLE_BYTES:], zlib.crc32(text[:_SAMPLE_BYTES], digest ^ len(text)))
    return digest
