"""Reads users' YAML within stated limits, and says in plain words what is wrong with it."""

import math
import re
import sys
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from roundhouse.api.base import did_you_mean
from roundhouse.api.errors import InputError
from roundhouse.api.redaction import shorten

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000
MAX_NUMBER_LENGTH = 100
MAX_PROBLEMS = 10
"""The most problems that one message lists."""
MAX_QUOTE_LENGTH = 100
"""The most characters of a name from the file that a message repeats."""


def display_name(path: str | Path) -> str:
    """Return the file's name for messages: its path, or "standard input" for `-`."""
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: str | Path) -> str:
    """Return the text of a UTF-8 file, or of standard input for `-`."""
    name = display_name(path)
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{name}: larger than the limit of {MAX_BYTES // 2**20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from None


def read_documents(path: str | Path) -> list[Any]:
    """Return the YAML (or JSON) documents of a file, without the empty ones."""
    return parse_documents(read_text(path), display_name(path))


def parse_documents(text: str, name: str) -> list[Any]:
    """Return the YAML documents in the text that are not empty, or raise an InputError.

    `name` is the file's name in the error's message.
    """
    try:
        _check_limits(text, name)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        # Without the snippet that PyYAML would quote: the line may hold a token.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}{_hint(text, error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None


def _hint(text: str, error: yaml.MarkedYAMLError) -> str:
    """Return a remark such as " (near a tab; indent with spaces)" to append to a YAML error, or else "".

    The remark names a character near the error that is a likely cause and is easy to overlook.
    """
    number = error.problem_mark.line if error.problem_mark else 0
    nearby = "\n".join(text.splitlines()[max(number - 1, 0) : number + 1])
    causes = {"\t": "a tab; indent with spaces", "\xa0": "a non-breaking space", "```": "a Markdown fence"}
    return next((f" (near {cause})" for mark, cause in causes.items() if mark in nearby), "")


def dump_documents(documents: Iterable[Any]) -> str:
    """Return the documents as YAML that Kubernetes reads back unchanged."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def describe_validation_error(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    """Return one message that lists pydantic's first problems, each with the path of its field.

    Values are left out, because they may be secrets. If `model` is given, an unknown field that looks
    misspelt gets a suggestion from the model's fields.
    """
    problems = []
    for problem in error.errors()[:MAX_PROBLEMS]:
        path = "".join(map(_path_step, problem["loc"]))
        message = _PLAIN_MESSAGES.get(problem["type"], problem["msg"].removeprefix("Value error, "))
        if model and problem["type"] == "extra_forbidden":
            message += did_you_mean(str(problem["loc"][-1]), _fields_at(model, problem["loc"][:-1]))
        problems.append(f"{path.lstrip('.')}: {message}" if path else message)
    if (more := error.error_count() - MAX_PROBLEMS) > 0:
        problems.append(f"and {more:,} more")
    return "; ".join(problems)


def _path_step(step: int | str) -> str:
    """Return one step of a field's path as it is written: `[0]` for an index, or `.name` for a key."""
    return f"[{step}]" if isinstance(step, int) else f".{shorten(step, MAX_QUOTE_LENGTH)}"


def _fields_at(annotation: Any, path: tuple[int | str, ...]) -> list[str]:
    """Return the names of the fields that the type `annotation` allows at `path`.

    `path` is a location as pydantic reports it, such as ("spec", "env", 0).
    """
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        inner = path[1:] if get_origin(annotation) in (list, dict) else path
        return [name for member in get_args(annotation) for name in _fields_at(member, inner)]
    fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return _fields_at(fields.get(str(path[0])), path[1:]) if path else list(fields)


_PLAIN_MESSAGES = {
    "extra_forbidden": "unknown field",
    "missing": "required",
    "model_type": "must be a mapping",
    "string_type": "must be a string; put it in quotes",
}


class _Loader(yaml.CSafeLoader):
    """Keeps dates as text, as kubectl does, and makes a repeated key an error rather than a lost value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Build a mapping, and refuse a repeated key. PyYAML would silently keep the last value."""
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in keys:
                    raise yaml.MarkedYAMLError(
                        problem=f"{shorten(key.value, MAX_QUOTE_LENGTH)} appears twice",
                        problem_mark=key.start_mark,
                    )
                keys.add(key.value)
        return super().construct_mapping(node, deep)


def _construct_number(loader: _Loader, node: yaml.ScalarNode) -> int | float:
    """Build a number, and refuse one that JSON cannot hold, or that is too long to convert in linear time."""
    if len(node.value) > MAX_NUMBER_LENGTH:
        problem = f"a number is longer than the limit of {MAX_NUMBER_LENGTH} characters"
    elif node.tag.endswith(":int"):
        return loader.construct_yaml_int(node)
    elif math.isfinite(number := loader.construct_yaml_float(node)):
        return number
    else:
        problem = "a number is not finite"
    raise yaml.MarkedYAMLError(problem=f"{problem}; if it is text, quote it", problem_mark=node.start_mark)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _construct_number)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Make PyYAML write a repeated value out in full, and never as an alias."""
        return True


# PyYAML takes these words for text, but Kubernetes' parser takes them for numbers or booleans. Giving them a
# tag of their own makes the dumper quote them.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:ambiguous", re.compile(r"^([yYnN]|[-+]?[0-9_.]+([eE][-+]?[0-9]+)?|0[oOxX]\w+)$"), None
)


def _check_limits(text: str, name: str) -> None:
    """Raise an InputError if the YAML has tags, or is too large or deep once its aliases are expanded.

    `name` is the file's name in the error's message.
    """
    size = _ExpandedSize(name)
    for event in yaml.parse(text, _Loader):
        if getattr(event, "tag", None) not in (None, "!", "tag:yaml.org,2002:str"):
            # The tag is not quoted: it may be a password that begins with !.
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(
                f"{name}, line {line}: YAML tags are not supported; quote a value that begins with !"
            )
        size.add(event)
        if size.depth > MAX_DEPTH:
            raise InputError(f"{name}: nested deeper than the limit of {MAX_DEPTH} levels")
        if size.values > MAX_VALUES:
            raise InputError(f"{name}: more than the limit of {MAX_VALUES:,} values, aliases written out")


@dataclass
class _OpenCollection:
    """A list or mapping whose end the parser has not reached."""

    anchor: str | None
    values_before: int
    """How many values had been counted when the collection began."""
    inner_depth: int = 0
    """How many levels its deepest finished item has."""


class _ExpandedSize:
    """Measures YAML from the parser's events as if its aliases were expanded, without building it."""

    def __init__(self, name: str) -> None:
        self.values = 0
        self._name = name
        # The first entry stands for the file itself.
        self._open = [_OpenCollection(anchor=None, values_before=0)]
        self._values_and_depth_by_anchor: dict[str, tuple[int, int]] = {}

    @property
    def depth(self) -> int:
        """The deepest level that is reached inside the innermost open collection."""
        return len(self._open) - 1 + self._open[-1].inner_depth

    def add(self, event: yaml.Event) -> None:
        """Count the values that one parser event adds. An alias counts as all that it stands for."""
        if isinstance(event, yaml.CollectionStartEvent):
            self._open.append(_OpenCollection(event.anchor, values_before=self.values))
            self.values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            self._finish_item(closed.anchor, self.values - closed.values_before, closed.inner_depth + 1)
        elif isinstance(event, yaml.AliasEvent):
            if any(each.anchor == event.anchor for each in self._open):
                alias = shorten(str(event.anchor), MAX_QUOTE_LENGTH)
                raise InputError(f"{self._name}: the alias *{alias} contains itself")
            values, depth = self._values_and_depth_by_anchor.get(event.anchor or "", (1, 0))
            self.values += values
            self._finish_item(None, values, depth)
        elif isinstance(event, yaml.ScalarEvent):
            # Each 256 characters count as one more value, or aliases could repeat a long text without limit.
            values = 1 + len(event.value) // 256
            self.values += values
            self._finish_item(event.anchor, values, depth=0)

    def _finish_item(self, anchor: str | None, values: int, depth: int) -> None:
        """Record that a scalar, alias or collection has ended, with `values` values on `depth` levels.

        The depth counts towards the enclosing collection. If the item has an `anchor`, both numbers are kept
        for the aliases that refer to that anchor.
        """
        self._open[-1].inner_depth = max(self._open[-1].inner_depth, depth)
        if anchor:
            self._values_and_depth_by_anchor[anchor] = (values, depth)
