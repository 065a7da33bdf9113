"""Reads one field of decoded JSON. A field that is missing, null or of another type reads as empty."""

from roundhouse.api.names import Object

_MAX_DIGITS = 20  # of a 64-bit number


def text(parent: Object, key: str) -> str:
    value = parent.get(key)
    return value if isinstance(value, str) else ""


def integer(parent: Object, key: str) -> int:
    value = parent.get(key)
    return value if type(value) is int else 0  # `isinstance` would admit a bool


def mapping(parent: Object, key: str) -> Object:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def mappings(parent: Object, key: str) -> list[Object]:
    """Return those entries of a list that are JSON objects."""
    value = parent.get(key)
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def text_mapping(parent: Object, key: str) -> dict[str, str]:
    """Return those entries of a JSON object whose values are text, as labels are."""
    return {name: value for name, value in mapping(parent, key).items() if isinstance(value, str)}


def decimal_or_none(value: str) -> int | None:
    """Return the number that a label or an annotation holds, or None if it is no number or is too long."""
    return int(value) if value.isdecimal() and len(value) <= _MAX_DIGITS else None
