"""The commands of a shell script, with its own variables filled in. Nothing is executed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from roundhouse.api.documents import MAX_VALUES
from roundhouse.api.errors import InputError
from roundhouse.importers.expansion import COMPUTED, PLACEHOLDER, Scope, unknown, unknowns

# More lenient than a shell: a comment or an empty line in the middle of a command is passed over, and
# the line may end as in PowerShell or cmd.
_CONTINUATION = (
    r"\\\n(?![ \t]*[#\n])|(?:\\|(?<=\s)[`^])[ \t]*(?:(?<=\s)\#[^\n]*)?\n(?:[ \t]*(?:\#[^\n]*)?\n)*"
)
_GAP = re.compile(rf"(?:[ \t\xa0]+|{_CONTINUATION}|\\\Z|`\#[^`]*`|\#[^\n]*)++")
_JOIN = re.compile(_CONTINUATION)
_END = re.compile(r"[\n;|()]|&(?!>)")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]{0,80}(?<! )>")
_HEREDOC = re.compile(r"""<<-?[ \t]*["']?(\w+)["']?""")
_REDIRECTION = re.compile(r"[0-9&]?[<>]+&?[ \t]*")
_PLAIN = re.compile(r"""[^ \t\xa0\n;|&()<>'"`$\\]+""")
_IN_QUOTES = re.compile(r"""[^"`$\\]+""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=", re.ASCII)
_WHOLE_ARRAY = re.compile(r'"\$\{\w+\[@\]\}"')

_DECLARATIONS = ("export", "local", "declare", "readonly", "env")
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_PREFIXES = ("$", "!", "{", "then", "else", "do", "sudo", "exec", "nohup", "time")


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    exported: dict[str, str]
    """The variables that the script hands to it."""


def commands(text: str, scope: Scope) -> Iterator[Command]:
    """`scope` follows the script, so at each command it holds what was assigned before."""
    return _Reader(text, scope).commands()


class _Reader:
    def __init__(self, text: str, scope: Scope) -> None:
        self.text, self.scope = text, scope
        self.position = self.pieces = self.open_blocks = 0
        self.is_guarded = False
        self.exported: dict[str, None] = {}
        self.heredoc: str | None = None

    def commands(self) -> Iterator[Command]:
        line, counted = 1, 0
        while self.position < len(self.text):
            line, counted = line + self.text.count("\n", counted, self.position), self.position
            try:
                words, assigned = self._command()
            except InputError as error:
                raise InputError(f"line {line}: {error}") from None
            if "export" in words[:1]:
                self.exported |= dict.fromkeys([*assigned, *words[1:]])
            if all(word in _DECLARATIONS for word in words[:1]) and "env" not in words[:1]:
                self._assign(assigned)
            else:
                exported = {name: self.scope.value(name) for name in self.exported}
                yield Command(line, words, exported | assigned)
            self._end()

    def _assign(self, assigned: dict[str, str]) -> None:
        for name, value in assigned.items():
            # Which branch would run is not known, nor what a command would print.
            is_open = self.open_blocks or self.is_guarded or {COMPUTED, PLACEHOLDER} & set(unknowns(value))
            self.scope.values[name] = unknown(name) if is_open else value

    def _command(self) -> tuple[list[str], dict[str, str]]:
        words: list[str] = []
        assigned: dict[str, str] = {}
        while self._has_word():
            if not self._at(_PLACEHOLDER) and self._skipped_redirection():
                continue
            may_assign = not words or (
                words[0] in _DECLARATIONS and (len(words) == 1 or words[-1][:1] == "-")
            )
            if may_assign and (assignment := self._take(_ASSIGNMENT)):
                name = assignment[1]
                assigned[name] = (self.scope.get(name) or "" if assignment[2] else "") + self._value()
                continue
            for word in self._word(split=True):
                if not words and word in (*_OPENERS, *_CLOSERS):
                    self.open_blocks = max(self.open_blocks + (1 if word in _OPENERS else -1), 0)
                if words or word not in _PREFIXES:
                    words.append(word)
        return words, assigned

    def _has_word(self) -> bool:
        self._take(_GAP)
        return self.position < len(self.text) and not self._at(_END)

    def _end(self) -> None:
        self._count()
        self.is_guarded = self.text.startswith("||", self.position) or self.text.endswith(
            ("] &&", "||"), 0, self.position + 1
        )
        self.position += 1
        if self.heredoc and self.text[self.position - 1 : self.position] == "\n":
            end = re.compile(rf"^[ \t]*{self.heredoc}$", re.M).search(self.text, self.position)
            self.position, self.heredoc = end.end() if end else len(self.text), None

    def _skipped_redirection(self) -> bool:
        if heredoc := self._take(_HEREDOC):
            self.heredoc = heredoc[1]
        elif self._take(_REDIRECTION):
            self._word(split=False)
        else:
            return False
        return True

    def _value(self) -> str:
        """An array is kept as its words with a space before each."""
        if not self.text.startswith("(", self.position):
            return "".join(self._word(split=False))
        words: list[str] = []
        while self.position < len(self.text) and self.text[self.position] != ")":
            self.position += 1
            self._count()
            while self._has_word() and not self._skipped_redirection():
                words += self._word(split=True)
        return "".join(f" {word}" for word in words)

    def _word(self, split: bool) -> list[str]:
        """What one written word becomes: none, one or several."""
        if split and self._at(_WHOLE_ARRAY):
            value, end = self.scope.read(self.text, self.position + 1)
            self.position = end + 1
            return value.split()
        words: list[list[str]] = [[]]
        while piece := self._piece():
            text, is_expansion = piece
            for index, part in enumerate(re.split(r"\s+", text) if split and is_expansion else [text]):
                self._count()
                words += [[]] if index else []
                words[-1] += [part] if part or not is_expansion else []
        return ["".join(parts) for parts in words if parts]

    def _piece(self) -> tuple[str, bool] | None:
        """The next part of a word, and whether it came from a variable outside quotes."""
        if plain := self._take(_PLAIN):
            return plain[0], False
        if self._take(_PLACEHOLDER):
            return unknown(PLACEHOLDER), False
        if join := self._take(_JOIN):
            return "" if join[0] == "\\\n" else " ", True
        match self.text[self.position : self.position + 1]:
            case "'":
                return self._until("'"), False
            case '"':
                return self._quoted(), False
            case "$" | "`":
                return self._expansion(), True
            case "\\":
                self.position += 2
                return self.text[self.position - 1 : self.position], self.position > len(self.text)
        return None

    def _quoted(self) -> str:
        self.position += 1
        parts = []
        while (mark := self.text[self.position : self.position + 1]) != '"':
            self._count()
            if not mark:
                raise InputError('a " is never closed')
            if plain := self._take(_IN_QUOTES):
                parts.append(plain[0])
            elif mark == "\\":
                escaped = self.text[self.position + 1 : self.position + 2]
                parts.append("" if escaped == "\n" else escaped if escaped in '"`$\\' else mark + escaped)
                self.position += 2
            else:
                parts.append(self._expansion())
        self.position += 1
        return "".join(parts)

    def _expansion(self) -> str:
        if self.text[self.position] == "`":
            return self.scope.value("PWD") if self._until("`") == "pwd" else unknown(COMPUTED)
        value, self.position = self.scope.read(self.text, self.position)
        return value

    def _until(self, quote: str) -> str:
        start, end = self.position + 1, self.text.find(quote, self.position + 1)
        if end < 0:
            raise InputError(f"a {quote} is never closed")
        self.position = end + 1
        return self.text[start:end]

    def _at(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := self._at(pattern):
            self._count()
            self.position = found.end()
        return found

    def _count(self) -> None:
        self.pieces += 1
        if self.pieces > MAX_VALUES:
            raise InputError(f"more than the limit of {MAX_VALUES:,} words and separators")
