"""Builds the chat requests that the gateway's benchmarks send, and checks that responses are complete."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from hack.process import HackError

MODEL = "Meta-Llama-3.1-8B-Instruct"
"""No such model is loaded. The name has a realistic length because every chunk repeats it."""
KEY = "key-of-the-benchmarks"

_SAMPLE_TEXT = (
    "The night train leaves the yard after the crew has checked every wheel and brake . A driver reads "
    "the orders for each station along the river , and the guard counts coal , water and mail before dawn ."
)
_SCRIPTED_WORD = " token"


class BrokenResponseError(HackError):
    """A response failed, was cut short, or differs from what the engine should have sent."""


@dataclass(frozen=True)
class Completion:
    text: str
    usage: Mapping[str, Any] | None


def random_text(words: int, rng: random.Random) -> str:
    """Return that many random words. Each word is about one token."""
    return " ".join(rng.choices(_SAMPLE_TEXT.split(), k=words))


def chat_request(messages: Sequence[Mapping[str, str]], tokens: int, **fields: object) -> bytes:
    """Return the bytes of an HTTP request for a chat completion. `fields` are added to the body."""
    body = msgspec.json.encode({"model": MODEL, "messages": messages, "max_tokens": tokens, **fields})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\n"
        f"Accept: application/json\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def parse_completion(response: bytes | bytearray) -> Completion:
    """Parse the bytes of an HTTP response, streamed or not.

    Raises BrokenResponseError unless the status is 200 and the completion ran to `max_tokens`.
    """
    head, _, body = bytes(response).partition(b"\r\n\r\n")
    try:
        if not head.startswith(b"HTTP/1.1 200"):
            raise ValueError("its status is not 200")
        if b"transfer-encoding: chunked" in head.lower():
            body = _decode_chunked(body)
        parts = _parse_events(body) if b"text/event-stream" in head else [msgspec.json.decode(body)]
        choices = [choice for part in parts for choice in part["choices"]]
        if [choice["finish_reason"] for choice in choices if choice["finish_reason"]] != ["length"]:
            raise ValueError("it did not run to its length")
        text = "".join((choice.get("message") or choice["delta"]).get("content") or "" for choice in choices)
    except (ValueError, KeyError) as error:
        raise BrokenResponseError(f"a broken answer ({error}): {head[:40]!r} ... {body[-300:]!r}") from None
    return Completion(text, parts[-1].get("usage"))


def _decode_chunked(body: bytes) -> bytes:
    """Return a body without its chunked transfer encoding."""
    parts, position = [], 0
    while size := int(body[position : (end := body.index(b"\r\n", position))], 16):
        parts.append(body[end + 2 : end + 2 + size])
        position = end + size + 4
    return b"".join(parts)


def _parse_events(body: bytes) -> list[Any]:
    """Return the JSON of each server-sent event. Raises ValueError if the final [DONE] is missing."""
    data = [line[6:] for line in body.splitlines() if line.startswith(b"data: ")]
    if data[-1:] != [b"[DONE]"]:
        raise ValueError("it does not end with [DONE]")
    return [msgspec.json.decode(each) for each in data[:-1]]


@dataclass(frozen=True)
class ScriptedRequest:
    """A request to the scripted engine, and the only correct completion for that request."""

    request: bytes
    expected: Completion

    def check(self, response: bytes | bytearray) -> None:
        """Raise BrokenResponseError unless the response holds the expected completion."""
        if (completion := parse_completion(response)) != self.expected:
            raise BrokenResponseError(f"the engine's answer is {self.expected}, but {completion} arrived")


def scripted_requests(count: int, size: int, tokens: int, *, stream: bool) -> list[ScriptedRequest]:
    """Return `count` requests, each with a prompt of `size` bytes and asking for `tokens` tokens.

    A quarter of each prompt is a system prompt that all requests share. The rest is unique to the request.
    """
    system = random_text(size // 4, random.Random(0))[: size // 4]
    text = random_text(size // 2, random.Random(1)).replace(" . ", ".\n")
    usage = {"prompt_tokens": size // 4, "completion_tokens": tokens, "total_tokens": size // 4 + tokens}
    # The streams do not ask for usage, so a proxy that adds that option must strip the usage again.
    expected = Completion(_SCRIPTED_WORD * tokens, None if stream else usage)
    requests = []
    for _ in range(count):
        user = f"{random.randbytes(8).hex()} {text}"[: size - len(system)]
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        requests.append(ScriptedRequest(chat_request(messages, tokens, stream=stream), expected))
    return requests
