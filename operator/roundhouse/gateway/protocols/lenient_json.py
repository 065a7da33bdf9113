"""Decodes JSON from clients and engines, where invalid input is expected and must not raise."""

from typing import Any

import msgspec

DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What msgspec raises for bad JSON: wrong syntax or types, invalid UTF-8, and nesting that is too deep."""


def decode_object(data: bytes | bytearray) -> dict[str, Any] | None:
    """Return the fields of a JSON object, or None if `data` is invalid or is another kind of JSON value."""
    try:
        value = msgspec.json.decode(data)
    except DECODE_ERRORS:
        return None
    return value if isinstance(value, dict) else None
