"""Removes the stop sequence from generated text, for engines that leave it in although OpenAI does not."""

from bisect import bisect_right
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
        # Sorted, and without any that begins with another, because the shorter one always matches first.
        self._stops: list[str] = []
        for stop in sorted(stops):
            if not (self._stops and stop.startswith(self._stops[-1])):
                self._stops.append(stop)
        self._first_characters = {stop[0] for stop in stops}
        self._max_length = max(map(len, stops))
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
        stops = self._stops
        # Each position costs one binary search, however many stop sequences there are. Held text is searched
        # again, but every position of it that is passed is released for good.
        for start, character in enumerate(text):
            if character not in self._first_characters:
                continue
            rest = text[start : start + self._max_length]
            # Only the stop sequence sorted before `rest` can begin it, and the next one can continue it.
            after = bisect_right(stops, rest)
            if after and rest.startswith(stops[after - 1]):
                self._stopped_choices.add(choice_index)
                return text[:start]
            if not is_last and after < len(stops) and stops[after].startswith(rest):
                self._held_text_by_choice[choice_index] = text[start:]
                return text[:start]
        return text
