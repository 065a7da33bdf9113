"""Recognizes the requests of one conversation, so that they can go to the backend that has cached its prefix.

A conversation is identified by its start, up to the first user message. That part stays the same from
one turn to the next, and differs between conversations that share a system prompt.
"""

import re
import zlib

import msgspec
from msgspec import Raw, Struct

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


class _Item(Struct):
    """A message, or one block of a message's content."""

    role: str = ""
    content: Raw = _ABSENT
    text: Raw = _ABSENT


class _FirstItems(Struct, array_like=True):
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
    cache_key = body.view("prompt_cache_key")
    if cache_key and cache_key[0] == ord('"'):
        return _hash_texts([cache_key])
    turns = body.view("messages") or body.view("input") or body.view("prompt") or body.view("inputs")
    if not turns:
        return None
    try:
        texts = _texts_of(body.view("system") or body.view("instructions"))
        if turns[0] != ord("["):
            return _hash_texts([*texts, _start_of_prompt(turns)])
        for message in _first_items(turns):
            texts += _texts_of(memoryview(message.content))
            if message.role == "user":
                break
    except DECODE_ERRORS:
        return None  # If the body is really invalid, the engine will say why.
    return _hash_texts(texts)


def _start_of_prompt(prompt_json: memoryview) -> memoryview:
    """Return the part of a prompt (a JSON string) that stays the same throughout a conversation.

    That part ends at the assistant's first turn. Without such a turn, it is the first `_SAMPLE_BYTES`, and
    never includes the closing quote.
    """
    if assistant_turn := _ASSISTANT_TURN.search(prompt_json, 0, _MAX_SEARCHED_BYTES):
        return prompt_json[: assistant_turn.start()]
    return prompt_json[: min(len(prompt_json) - 1, _SAMPLE_BYTES)]


def _first_items(array_json: memoryview) -> list[_Item]:
    """Decode and return at most the first four items of a JSON array of messages or content blocks."""
    return [item for item in msgspec.structs.astuple(_FIRST_ITEMS_DECODER.decode(array_json)) if item]


def _texts_of(content_json: memoryview | None) -> list[memoryview]:
    """Return the texts in a message's content, as JSON strings without their closing quotes.

    A string and a list of one text block give the same result, because clients rewrite a string as such a
    list to mark the text for caching.
    """
    if content_json and content_json[0] == ord("["):
        return [memoryview(block.text)[:-1] for block in _first_items(content_json)]
    return [content_json[:-1]] if content_json else []


def _hash_texts(texts: list[memoryview]) -> int:
    """Return one hash of all the texts, made from each text's length and its first and last bytes.

    Hashing whole prompts would be slow. A collision only sends two conversations to the same backend.
    """
    digest = 0
    for text in texts:
        digest = zlib.crc32(text[:_SAMPLE_BYTES], digest ^ len(text))
        digest = zlib.crc32(text[-_SAMPLE_BYTES:], digest)
    return digest
