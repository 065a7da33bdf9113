"""Recognizes the requests of one conversation, so that they can go to the backend that has cached its prefix.

A conversation is identified by its start, up to the first user message. That part stays the same from
one turn to the next, and differs between conversations that share a system prompt.
"""

import re
import zlib

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import astuple

from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.protocols.lenient_json import DECODE_ERRORS

_SAMPLE_BYTES = 1024
_MAX_SEARCHED_BYTES = 256 * 1024
# Where the assistant's first turn begins, in a prompt that the client has put into a chat template.
_ASSISTANT_TURN = re.compile(
    rb"<\|(?:im_start\|>|start_header_id\|>)?assistant|<start_of_turn>model|\[/INST\]"
    rb"|\\n(?:### )?(?:Assistant|ASSISTANT|Response):"
)
_ABSENT = Raw(b"")
_QUOTE, _BRACKET = b'"['


class _Item(Struct, gc=False):
    """A message, or one block of a message's content."""

    role: str = ""
    content: Raw = _ABSENT
    text: Raw = _ABSENT


class _FirstItems(Struct, array_like=True, gc=False):
    """The first four items of a JSON array. The decoder skips the rest without building anything."""

    first: _Item | None = None
    second: _Item | None = None
    third: _Item | None = None
    fourth: _Item | None = None


_FIRST_ITEMS_DECODER = msgspec.json.Decoder(_FirstItems)


def conversation_hash(body: JsonBody) -> int | None:
    """Return a 32-bit hash of the request's conversation, which is the same in every gateway.

    A string in `prompt_cache_key` takes the place of the conversation's start. Returns None if the body
    has no prompt or messages, or if they cannot be read.
    """
    if body.conversation is not UNSET:
        return body.conversation
    cache_key = body.view("prompt_cache_key")
    if cache_key and cache_key[0] == _QUOTE:
        return _add_text(0, cache_key)
    turns = body.view("messages", "input", "prompt", "inputs")
    if not turns:
        return None
    try:
        system = body.view("system", "instructions")
        digest = _add_content(0, system) if system else 0
        if turns[0] != _BRACKET:
            return _add_text(digest, _start_of_prompt(turns))
        for message in astuple(_FIRST_ITEMS_DECODER.decode(turns)):
            if message is None:
                continue
            if message.content:
                digest = _add_content(digest, memoryview(message.content))
            if message.role == "user":
                break
    except DECODE_ERRORS:
        return None  # If the body is really invalid, the engine will say why.
    return digest


def _start_of_prompt(prompt_json: memoryview) -> memoryview:
    """Return the part of a prompt (a JSON string) that stays the same throughout a conversation.

    That part ends at the assistant's first turn. Without such a turn, it is the first `_SAMPLE_BYTES`, and
    never includes the closing quote.
    """
    if assistant_turn := _ASSISTANT_TURN.search(prompt_json, 0, _MAX_SEARCHED_BYTES):
        return prompt_json[: assistant_turn.start()]
    return prompt_json[: min(len(prompt_json) - 1, _SAMPLE_BYTES)]


def _add_content(digest: int, content_json: memoryview) -> int:
    """Return `digest` with the texts of a message's content added, without their closing quotes.

    A string and a list of one text block give the same result, because clients rewrite a string as such a
    list to mark the text for caching.
    """
    if content_json[0] != _BRACKET:
        return _add_text(digest, content_json[:-1])
    for block in astuple(_FIRST_ITEMS_DECODER.decode(content_json)):
        if block is not None:
            digest = _add_text(digest, memoryview(block.text)[:-1])
    return digest


def _add_text(digest: int, text: memoryview) -> int:
    """Return `digest` with a text's length and its first and last bytes added.

    Hashing whole prompts would be slow. A collision only sends two conversations to the same backend.
    """
    length = len(text)
    if length <= _SAMPLE_BYTES:  # The result is the same, and slicing costs as much as hashing.
        return zlib.crc32(text, zlib.crc32(text, digest ^ length))
    return zlib.crc32(text[-_SAMPLE_BYTES:], zlib.crc32(text[:_SAMPLE_BYTES], digest ^ length))
