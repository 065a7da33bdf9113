"""`$NAME` and `${NAME:-default}`, as shells, compose files and .env files share them.

What the file does not define stays in the text as a mark, so that it is an error only where it matters.
"""

import re
from collections.abc import Mapping

from roundhouse.api.documents import MAX_BYTES, MAX_DEPTH
from roundhouse.api.errors import InputError
from roundhouse.api.redaction import is_secret_name, redact

COMPUTED = "$(...)"
PLACEHOLDER = "<...>"
MARK = re.compile("\0([^\0]*)\0")

_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*]", re.ASCII)
_BRACED = re.compile(r"(\w+|[@*])(?:\[[@*]\])?(?:(:?[-=+?])(.*))?", re.ASCII | re.S)
_BRACKETS = {"{": re.compile(r"[{}]"), "(": re.compile(r"[()]")}


def unknown(name: str) -> str:
    return f"\0{name}\0"


def unknowns(text: str) -> list[str]:
    return MARK.findall(text)


def readable(text: str) -> str:
    return MARK.sub(lambda mark: mark[1] if mark[1] in (COMPUTED, PLACEHOLDER) else f"${mark[1]}", text)


def missing(text: str) -> str:
    """Why the text is not known, and the fix."""
    name = unknowns(text)[0]
    if name == COMPUTED:
        return "depends on a command or an expression, and nothing is executed; write its value in the file"
    if name == PLACEHOLDER:
        return "holds a <placeholder>; write its value in the file"
    name = redact(name)
    return f"depends on ${name}, which the file gives no fixed value; add --set {name}=VALUE"


def known(text: str, setting: str) -> str:
    if unknowns(text):
        raise InputError(f"{setting} {missing(text)}")
    return text


class Scope:
    """The variables of one file. Those that the user gave beat the file's own."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given
        self.values: dict[str, str] = {}
        self._room = MAX_BYTES

    def get(self, name: str) -> str | None:
        return self.given.get(name, self.values.get(name))

    def value(self, name: str) -> str:
        value = self.get(name)
        return unknown(name) if value is None else self.counted(value)

    def counted(self, text: str) -> str:
        """A few lines that each double a variable would otherwise fill the memory."""
        self._room -= len(text) + 16
        if self._room < 0:
            raise InputError(f"its variables expand past the limit of {MAX_BYTES // 2**20} MiB")
        return text

    def secrets(self) -> set[str]:
        return {value for name, value in {**self.values, **self.given}.items() if is_secret_name(name)}

    def interpolate(self, text: str, depth: int = 0) -> str:
        """As in a compose file, where `$$` is a dollar sign."""
        parts, position = [], 0
        while (start := text.find("$", position)) >= 0:
            value, end = ("$", start + 2) if text.startswith("$$", start) else self.read(text, start, depth)
            parts += [text[position:start], value]
            position = end
        return "".join(parts) + text[position:]

    def read(self, text: str, start: int, depth: int = 0) -> tuple[str, int]:
        """The value of the reference whose `$` is at `start`, and where it ends."""
        if depth > MAX_DEPTH:
            raise InputError(f"${{...}} is nested deeper than the limit of {MAX_DEPTH} levels")
        self.counted("")
        if name := _NAME.match(text, start + 1):
            return self._parameter(name[0], None, "", depth), name.end()
        if text[start + 1 : start + 2] not in _BRACKETS:
            return "$", start + 1
        end = _closing(text, start + 1)
        inside = text[start + 2 : end - 1]
        if text[start + 1] == "(":
            return (self.value("PWD") if inside.strip() == "pwd" else unknown(COMPUTED)), end
        if braced := _BRACED.fullmatch(inside):
            return self._parameter(braced[1], braced[2], braced[3], depth), end
        return unknown(COMPUTED), end

    def _parameter(self, name: str, operator: str | None, other: str, depth: int) -> str:
        value = self.get(name)
        if name in "@*":  # the script's own arguments
            value = ""
        elif operator is None or operator.endswith("?"):
            return self.value(name)
        if operator is None:
            return ""
        is_set = bool(value) if operator.startswith(":") else value is not None
        if is_set != operator.endswith("+"):
            return self.counted(value or "")
        if value and unknowns(value):
            return value
        other = self.interpolate(re.sub(r"""^(["'])(.*)\1$""", r"\2", other), depth + 1)
        if operator.endswith("="):
            self.values[name] = other
        return other


def _closing(text: str, start: int) -> int:
    depth = 0
    for bracket in _BRACKETS[text[start]].finditer(text, start):
        depth += 1 if bracket[0] == text[start] else -1
        if depth == 0:
            return bracket.end()
        if depth > MAX_DEPTH:
            raise InputError(f"${text[start]} is nested deeper than the limit of {MAX_DEPTH} levels")
    raise InputError(f"a ${text[start]} is never closed")
