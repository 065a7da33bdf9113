"""Decodes the API server's JSON so that no single object can make a whole list or watch unreadable.

A free-form field, such as an endpoint's `podTemplate`, may hold what Python's decoders refuse. Kubernetes
accepts 10,000 levels of nesting, for example.
"""

import json
import re
from typing import Any

import msgspec

from roundhouse.api.names import Object

MAX_DEPTH = 64
"""The levels of nesting that `clean_object` keeps. A valid pod template has fewer than 20."""

_MAX_DECODED_DEPTH = 2 * MAX_DEPTH
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.?)*+"?|[\[\]{}]')
_VERSION = re.compile(r"[0-9]{1,100}")
_SECTION_TYPES = {"metadata": dict, "spec": dict, "status": dict}
_METADATA_TYPES = {
    "name": str,
    "namespace": str,
    "uid": str,
    "creationTimestamp": str,
    "deletionTimestamp": str,
    "labels": dict,
    "annotations": dict,
    "finalizers": list,
    "ownerReferences": list,
}


def decode_json(data: bytes | bytearray) -> Any:
    """Decode JSON, and replace the values that Python cannot hold. Raises a `DecodeError` if it is not JSON.

    Text that is not Unicode gets replacement characters. A number that is out of range, and a value that is
    nested too deeply to decode, become None.
    """
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(_repair(data))


def has_version(item: Any) -> bool:
    """Return whether `item` is an object or a list with a resourceVersion that can be compared."""
    match item:
        case {"metadata": {"resourceVersion": str(version)}}:
            return _VERSION.fullmatch(version) is not None
    return False


def clean_object(item: Object) -> None:
    """Remove from an object, in place, what is bulky, of the wrong type, or nested beyond `MAX_DEPTH`.

    Afterwards the object's sections and its standard metadata are either missing or of their proper types.
    """
    _drop_mistyped(item, _SECTION_TYPES)
    metadata = item.setdefault("metadata", {})
    _drop_mistyped(metadata, _METADATA_TYPES)
    for field in ("labels", "annotations"):
        if values := metadata.get(field):
            metadata[field] = {key: value for key, value in values.items() if isinstance(value, str)}
    metadata.pop("managedFields", None)
    metadata.get("annotations", {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
    _empty_deep_values(item)


def _drop_mistyped(fields: Object, types: dict[str, Any]) -> None:
    for name, expected in types.items():
        if name in fields and not isinstance(fields[name], expected):
            del fields[name]


def _empty_deep_values(item: Object) -> None:
    """Empty the dicts and lists at `MAX_DEPTH`, so that copying or comparing the object cannot overflow."""
    level: list[Any] = [item]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    for value in level:
        value.clear()


def _repair(data: bytes | bytearray) -> bytes:
    """Return the JSON with the replacements that `decode_json` describes."""
    text = _cut_nesting(data.decode(errors="replace"))
    try:
        # Unlike msgspec, the standard decoder accepts half a surrogate pair, and has hooks for numbers.
        value = json.loads(text, parse_int=_number_or_none, parse_float=_number_or_none)
    except ValueError as error:
        raise msgspec.DecodeError(f"JSON is malformed: {error}") from None
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _number_or_none(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return None


def _cut_nesting(text: str) -> str:
    """Return the JSON text with `null` in place of each value that is nested too deeply to decode."""
    parts = []
    depth = 0
    kept_from = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        first = text[token.start()]
        if first in "[{":
            depth += 1
            if depth == _MAX_DECODED_DEPTH + 1:
                parts += [text[kept_from : token.start()], "null"]
                kept_from = len(text)
        elif first in "]}":
            depth -= 1
            if depth == _MAX_DECODED_DEPTH:
                kept_from = token.end()
    return "".join([*parts, text[kept_from:]])
