"""The soak's requests, and the test of whether an answer is whole."""

from dataclasses import dataclass
from typing import Any

import msgspec

_DONE = b"[DONE]"
_ERROR_BYTES = 400


@dataclass(frozen=True)
class Question:
    """One chat request."""

    model: str
    prompt: str
    tokens: int
    is_stream: bool
    asks_for_usage: bool = False
    is_echoed: bool = False
    """Whether a scripted engine answers. It repeats the prompt's words, one word for each token."""

    def body(self) -> dict[str, Any]:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": self.prompt}],
            "stream": self.is_stream,
            "max_tokens": self.tokens,
            "temperature": 0,
            "ignore_eos": True,
            # llama.cpp's log leaves cached tokens out of its count.
            "cache_prompt": False,
        }
        if self.is_stream and self.asks_for_usage:
            body["stream_options"] = {"include_usage": True}
        return body

    def echo(self) -> str:
        """Return the scripted engine's answer."""
        words = self.prompt.split()
        return "".join(f" {words[index % len(words)]}" for index in range(self.tokens))


def find_problem(question: Question, status: int, body: bytes) -> str | None:
    """Return why a response is not a whole answer to the question, or None if it is whole."""
    if status != 200:
        return f"status {status}: {body[:_ERROR_BYTES]!r}"
    documents = [body]
    if question.is_stream:
        documents = [line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data: ")]
        if documents[-1:] != [_DONE]:
            return f"the stream ended without [DONE]: {body[-_ERROR_BYTES:].splitlines()[-2:]!r}"
        documents.pop()
    try:
        choices = [choice for each in documents for choice in msgspec.json.decode(each)["choices"]]
        parts = [choice["delta" if question.is_stream else "message"] for choice in choices]
    except (msgspec.DecodeError, KeyError):
        return f"the answer is malformed: {body[-_ERROR_BYTES:]!r}"

    text = "".join(part.get("content") or "" for part in parts)
    reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
    if reasons != ["length"]:
        return f"the finish reasons are {reasons}"
    if not text or (question.is_echoed and text != question.echo()):
        return f"the text is wrong: {text!r}"
    return None
