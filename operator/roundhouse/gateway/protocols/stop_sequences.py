"""Take the stop sequence out of an answer, for an engine that leaves it in."""

from typing import Any

import msgspec
import orjson

from roundhouse.gateway.body.json_body import JsonBody

# They are kept, outside the body budget, and searched for in each event.
MAX_STOP_BYTES = 4096


def stop_sequences(body: JsonBody) -> tuple[str, ...]:
    values = body.values("stop")
    # An echoed prompt may hold a stop sequence that stopped nothing.
    if len(values) != 1 or len(value := values.pop()) > MAX_STOP_BYTES or b"true" in body.values("echo"):
        return ()
    try:
        stops = msgspec.json.decode(value, type=str | list[str])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return ()
    return tuple(filter(None, [stops] if isinstance(stops, str) else stops))


class StopTrimmer:
    """For one answer, whole or event by event. It holds back text until that cannot be a stop sequence."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held: dict[str, str] = {}
        self._stopped: set[str] = set()

    def trimmed(self, data: bytes) -> bytes:
        try:
            answer = orjson.loads(data)
        except orjson.JSONDecodeError:
            return data
        match answer:
            case {"choices": [*choices]}:
                for choice in choices:
                    self._trim(choice)
                return orjson.dumps(answer)
        return data

    def _trim(self, choice: Any) -> None:
        match choice:
            case {"delta": dict(holder)} | {"message": dict(holder)}:
                field = "content"
            case dict(holder):
                field = "text"
            case _:
                return
        text = holder.get(field) or ""
        if isinstance(text, str):
            passed = self._passed(str(choice.get("index")), text, is_last=bool(choice.get("finish_reason")))
            if passed != text:
                holder[field] = passed

    def _passed(self, index: str, more: str, *, is_last: bool) -> str:
        if index in self._stopped:
            return ""
        text = self._held.pop(index, "") + more
        if found := [position for stop in self._stops if (position := text.find(stop)) >= 0]:
            self._stopped.add(index)
            return text[: min(found)]
        if not is_last:
            for start in range(max(0, len(text) - MAX_STOP_BYTES), len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stops):
                    self._held[index] = text[start:]
                    return text[:start]
        return text
