"""Picks a few numbers out of JSON of any length as it passes, without keeping or validating the text.

Everything here works on whole runs of bytes, so that Python's cost does not grow with the number of values.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{}[]'))
# Turns each bracket into its change of the depth, as a signed byte.
_DEPTH_STEPS = bytes.maketrans(b"{[}]", b"\x01\x01\xff\xff")
_BLOCK_BYTES = 8192
# A match of `field_pattern` is shorter than this.
_LOOKAHEAD_BYTES = 256
_MAX_PATH_LENGTH = 2


def max_depth(text: bytes) -> int:
    """Return how deeply the arrays and objects in JSON text are nested. The text may be cut short."""
    brackets, _ = _brackets_outside_strings(_without_escapes(text), is_in_string=False)
    return max(_depths(brackets, 0))


def count_items(array: bytes) -> int:
    """Return the number of strings and arrays in a JSON array, at any depth. Numbers do not count."""
    text = _without_escapes(array)
    brackets, _ = _brackets_outside_strings(text, is_in_string=False)
    return text.count(b'"') // 2 + brackets.count(b"[") - 1


def field_pattern(object_names: Iterable[str], number_names: Iterable[str]) -> re.Pattern[bytes]:
    """Return the pattern for a `FieldScanner` that picks the objects and the counts with these names."""
    objects, numbers = ("|".join(names).encode() for names in (object_names, number_names))
    colon = rb"\s{0,64}:\s{0,64}"
    return re.compile(rb'"(?:(%b)"%b\{|(%b)"%b(\d{1,9})(?=[\s,}]))' % (objects, colon, numbers, colon))


class _Place(NamedTuple):
    """Where in the structure a run of JSON text has ended."""

    depth: int = 0
    is_in_string: bool = False
    # The lowest depth that the run reached on its way.
    lowest_depth: int = 0

    def after(self, text: bytes) -> "_Place":
        """Return the place after `text`, which follows this place and has no escapes."""
        brackets, is_in_string = _brackets_outside_strings(text, is_in_string=self.is_in_string)
        depths = list(_depths(brackets, self.depth))
        return _Place(depths[-1], is_in_string, min(depths))


class FieldScanner:
    """Reduces a JSON object, which arrives in pieces, to the fields that a `field_pattern` names.

    A field is kept only if all objects around it are kept too, to a depth of two. So nothing is taken from
    a string, an array or an object of another name. An array around the whole object is ignored.
    """

    __slots__ = ("_fields", "_has_begun", "_open_objects", "_pattern", "_place", "_unread")

    def __init__(self, pattern: re.Pattern[bytes]) -> None:
        self._pattern = pattern
        self._fields: dict[str, Any] = {}
        # The kept objects that have not ended yet, from the outermost to the innermost.
        self._open_objects = [self._fields]
        self._place = _Place()
        self._has_begun = False
        # The end of the text so far, in which a field may have begun that has not arrived whole.
        self._unread = b""

    def feed(self, piece: bytes) -> None:
        """Read the next piece of the text."""
        if not self._has_begun:
            piece = piece.lstrip(b"[ \t\r\n")
            self._has_begun = bool(piece)
        text = _without_escapes(self._unread + piece)
        position = 0
        end = len(text) - _LOOKAHEAD_BYTES
        while position < end:
            position = self._read_block(text, position, min(position + _BLOCK_BYTES, end))
        self._unread = text[position:]

    def finish(self) -> dict[str, Any]:
        """Read the rest of the text, and return the fields that were kept."""
        self.feed(b"_" * _LOOKAHEAD_BYTES)
        return self._fields

    def _read_block(self, text: bytes, start: int, stop: int) -> int:
        """Read the fields that begin between `start` and `stop`, and return the offset to go on from."""
        place = self._place.after(text[start:stop])
        if place.lowest_depth > len(self._open_objects):
            # The whole block is inside a value that is not kept, as nearly all of a long response is.
            self._place = place
            return stop
        for field in self._pattern.finditer(text, start, stop + _LOOKAHEAD_BYTES):
            if field.start() >= stop:
                break
            self._advance(text[start : field.start()])
            is_kept = self._place.depth == len(self._open_objects) and not self._place.is_in_string
            self._advance(field[0])
            start = field.end()
            if is_kept:
                self._keep(field)
        self._advance(text[start:stop])
        return max(start, stop)

    def _advance(self, text: bytes) -> None:
        """Move past `text`, and note which of the kept objects end in it."""
        self._place = self._place.after(text)
        del self._open_objects[max(1, self._place.lowest_depth) :]

    def _keep(self, field: re.Match[bytes]) -> None:
        """Add a matched field to the innermost open object."""
        object_name, number_name, number = field.groups()
        parent = self._open_objects[-1]
        if number_name:
            parent[number_name.decode()] = int(number)
        elif len(self._open_objects) <= _MAX_PATH_LENGTH:
            self._open_objects.append(parent.setdefault(object_name.decode(), {}))


def _without_escapes(text: bytes) -> bytes:
    """Overwrite escaped quotes and backslashes, so that each remaining quote begins or ends a string."""
    if b"\\" not in text:
        return text
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _brackets_outside_strings(text: bytes, *, is_in_string: bool) -> tuple[bytes, bool]:
    """Return the brackets of `text` that are outside strings, and whether `text` ends inside a string.

    `text` has no escapes. `is_in_string` says whether it begins inside a string.
    """
    # Most strings hold no bracket. Dropping those at once leaves little to split.
    parts = text.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
    has_odd_quotes = len(parts) % 2 == 0
    return b"".join(parts[is_in_string::2]), is_in_string != has_odd_quotes


def _depths(brackets: bytes, initial: int) -> Iterator[int]:
    """Yield the `initial` depth, and then the depth after each bracket."""
    return accumulate(memoryview(brackets.translate(_DEPTH_STEPS)).cast("b"), initial=initial)
