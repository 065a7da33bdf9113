"""Reads the lists of models with which llama.cpp and Ollama report the progress of a suspend or resume."""

import msgspec

from roundhouse.api.names import Object
from roundhouse.engines.standby import StandbyError, succeeded


def parse_model_list(status: int, body: bytes, key: str) -> list[Object]:
    """Return the list under `key` in a JSON response. Raises a StandbyError for any other response."""
    succeeded(status, body)
    try:
        lists = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        return msgspec.json.decode(lists[key], type=list[Object])
    except (msgspec.DecodeError, KeyError, RecursionError):
        raise StandbyError("the engine's response is not a list of models") from None
