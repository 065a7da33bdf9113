"""Builds the body of a chat request."""

import math
from dataclasses import dataclass

from roundhouse.api.errors import InputError
from roundhouse.api.names import Object


@dataclass(frozen=True)
class ChatOptions:
    """The flags that apply to every request of a chat. None leaves the choice to the server."""

    system: str | None
    max_tokens: int | None
    temperature: float | None

    def __post_init__(self) -> None:
        if self.temperature is not None and not math.isfinite(self.temperature):
            raise InputError("--temperature takes a number such as 0.7")

    def request_body(self, model: str, messages: list[Object]) -> Object:
        """Build the JSON of a chat request, with the system prompt before `messages`."""
        if self.system:
            messages = [chat_message("system", self.system), *messages]
        body: Object = {"model": model, "messages": messages}
        if self.max_tokens is not None:
            body["max_tokens"] = self.max_tokens
        if self.temperature is not None:
            body["temperature"] = self.temperature
        return body


def chat_message(role: str, text: str) -> Object:
    """Build one entry of a request's `messages`. A character that UTF-8 cannot encode becomes `?`."""
    # Python reads input that is not valid text as surrogates, which JSON cannot carry.
    return {"role": role, "content": text.encode(errors="replace").decode()}
