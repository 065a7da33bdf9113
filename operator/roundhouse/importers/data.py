"""YAML and JSON with each value as it was written, and checked steps into it."""

import re
from typing import Any, TypeVar, cast

import yaml

from roundhouse.api.documents import parse_documents
from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.importers.expansion import known

_T = TypeVar("_T", dict[str, Any], list[Any], str)
_KINDS = {dict: "a mapping", list: "a list", str: "a single value"}


class _Bare(str):
    """A number or a boolean. As a variable's value, `off` must stay `off`, and `1.10` must stay `1.10`."""


class _Loader(yaml.CSafeLoader):
    pass


for _tag in ("bool", "int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: _Bare(node.value))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def load(text: str, name: str) -> list[Any]:
    parse_documents(text, name)  # for its limits and its errors
    return [document for document in yaml.load_all(text, _Loader) if document is not None]


def typed(data: Any) -> Any:
    """With numbers and booleans, as Kubernetes reads it."""
    if isinstance(data, dict):
        return {str(key): typed(value) for key, value in data.items()}
    if isinstance(data, list):
        return [typed(value) for value in data]
    return yaml.load(str(data), yaml.CSafeLoader) if isinstance(data, _Bare) else data


def expect(value: Any, kind: type[_T], place: str) -> _T:
    """Absent counts as empty."""
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{place} must be {_KINDS[kind]}")
    if isinstance(value, dict):
        return cast(_T, {str(key): each for key, each in value.items()})
    if isinstance(value, _Bare) and value.lower() in ("true", "false"):
        value = value.lower()
    return kind() if value is None else kind(value)


def at(data: Object, path: str, kind: type[_T]) -> _T:
    *steps, last = path.split(".")
    for step in steps:
        data = expect(data.get(step), dict, step)
    return expect(data.get(last), kind, path)


def mappings(data: Object, path: str) -> list[Object]:
    return [expect(entry, dict, f"each entry of {path}") for entry in at(data, path, list)]


def whole_number(text: str, setting: str) -> int:
    if not (number := re.fullmatch(r"([0-9]{1,9})(\.0)?", known(text, setting).strip())):
        raise InputError(f"{setting} must be a whole number")
    return int(number[1])
