"""Removes the stop sequence from generated text, for engines that leave it in although OpenAI does not."""

from typing import Any

import msgspec

from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.protocols.lenient_json import DECODE_ERRORS, decode_object

# Stop sequences are kept in memory outside the body budget, and are searched for in each event.
MAX_STOP_BYTES = 4096


def stop_sequences(body: JsonBody) -> tuple[str, ...]:
    """Return the stop sequences to trim from the response to an OpenAI request.

    The result is empty if `stop` is absent, ambiguous, too large or invalid, or if the request has `echo`.
    """
    values = body.values("stop")
    if len(values) != 1:
        return ()
    (value,) = values
    # An echoed prompt may hold a stop sequence that stopped nothing.
    if len(value) > MAX_STOP_BYTES or b"true" in body.values("echo"):
        return ()
    try:
        stops = msgspec.json.decode(value, type=str | list[str])
    except DECODE_ERRORS:
        return ()
    return tuple(filter(None, [stops] if isinstance(stops, str) else stops))


class StopTrimmer:
    """Cuts the text of each choice at its first stop sequence, in a whole response or in a stream.

    In a stream, text that may be the start of a stop sequence is held back until later text decides.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held_text_by_choice: dict[str, str] = {}
        self._stopped_choices: set[str] = set()

    def trim(self, data: bytes) -> bytes:
        """Return a response, or one event's data, with its choices trimmed. Other data is returned as is."""
        response = decode_object(data)
        match response:
            case {"choices": [*choices]}:
                for choice in choices:
                    self._trim_choice(choice)
                return msgspec.json.encode(response)
        return data

    def _trim_choice(self, choice: Any) -> None:
        """Trim, in place, the text of one choice of a chat, a streamed chat or a completion."""
        match choice:
            case {"delta": dict(container)} | {"message": dict(container)}:
                field = "content"
            case dict(container):
                field = "text"
            case _:
                return
        text = container.get(field) or ""
        if not isinstance(text, str):
            return
        is_last = bool(choice.get("finish_reason"))
        released = self._release_text(str(choice.get("index")), text, is_last=is_last)
        if released != text:
            container[field] = released

    def _release_text(self, choice_index: str, new_text: str, *, is_last: bool) -> str:
        """Take a choice's next text, and return the text that the client may be sent now.

        Everything from a stop sequence on is dropped. An ending that may be the start of a stop sequence is
        held back for the next call, unless `is_last` says that the choice has finished.
        """
        if choice_index in self._stopped_choices:
            return ""
        text = self._held_text_by_choice.pop(choice_index, "") + new_text
        stop_positions = [position for stop in self._stops if (position := text.find(stop)) >= 0]
        if stop_positions:
            self._stopped_choices.add(choice_index)
            return text[: min(stop_positions)]
        if is_last:
            return text
        # Hold back the longest suffix with which a stop sequence begins.
        for start in range(max(0, len(text) - MAX_STOP_BYTES), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held_text_by_choice[choice_index] = text[start:]
                return text[:start]
        return text
