"""Refuses arguments and variables that are too long for Linux to start a program with."""

import re

from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.status import Reason
from roundhouse.settings.environment import MAX_EXPANDED_LENGTH, expand

_MAX_BYTES = MAX_EXPANDED_LENGTH - 1  # Linux counts the closing NUL byte too.
_FLAG_NAME = re.compile(r"--?[\w.-]{1,64}(?==|$)")


def check_lengths(template: Object) -> None:
    """Raise a SpecError if a container of the pod template has an argument or variable that is too long.

    Each is measured as the kubelet will expand it. The values of Secrets are unknown, and do not count.
    """
    spec = template["spec"]
    for container in _objects([*_listed(spec, "containers"), *_listed(spec, "initContainers")]):
        place = f"in the container {container.get('name')}"
        values: dict[str, str] = {}
        for variable in _objects(_listed(container, "env")):
            name = str(variable.get("name"))
            if "valueFrom" not in variable:
                values[name] = expand(str(variable.get("value", "")), values)
                _check(f"{name}={values[name]}", f"the variable {name} {place}")
        previous = ""
        for word in map(str, [*_listed(container, "command"), *_listed(container, "args")]):
            flag = _FLAG_NAME.match(word) or _FLAG_NAME.fullmatch(previous)
            subject = f"the value of {flag[0]}" if flag else "an argument"
            _check(expand(word, values), f"{subject} {place}")
            previous = word


def _check(text: str, subject: str) -> None:
    """Raise a SpecError about `subject` if the text is too long. The text is never quoted."""
    size = len(text.encode(errors="replace"))
    if size > _MAX_BYTES:
        message = (
            f"{subject} takes {size:,} bytes, but Linux allows {_MAX_BYTES:,} for one argument or variable; "
            "shorten it, or pass it in a file"
        )
        raise SpecError(Reason.INVALID_SETTING, message)


def _listed(item: Object, field: str) -> list[object]:
    """Return the field's list. `podTemplate` may give any type, which the API server will refuse."""
    value = item.get(field)
    return value if isinstance(value, list) else []


def _objects(entries: list[object]) -> list[Object]:
    return [entry for entry in entries if isinstance(entry, dict)]
