"""A .env file, which is also what `--env-file` and `env_file` name."""

import io
import re
from collections.abc import Callable

from dotenv.parser import parse_stream

from roundhouse.api.errors import InputError
from roundhouse.api.redaction import is_secret_name
from roundhouse.importers.expansion import Scope, known, unknown
from roundhouse.importers.workload import Workload, quotable

MAX_LENGTH = 2**18
_LONGEST_GAP = 1000

ReadBeside = Callable[[str], str | None]
"""The text of a file in the imported file's folder or below it, if there is one."""


def read_env_file(text: str, scope: Scope) -> Workload:
    variables = _variables(text, scope)
    return Workload(variables={**variables}, secrets=scope.secrets(), states_devices=False)


def include(path: str, workload: Workload, scope: Scope, read_beside: ReadBeside) -> None:
    text = read_beside(known(path, "the env file's name"))
    if text is None:
        workload.warn(f"the env file {quotable(path)} was not read: put it beside this file, under that name")
        return
    try:
        workload.variables |= _variables(text, Scope(scope.given))
    except InputError as error:
        raise InputError(f"{quotable(path)}: {error}") from None


def _variables(text: str, scope: Scope) -> dict[str, str]:
    if len(text) > MAX_LENGTH:
        raise InputError(f"larger than the limit of {MAX_LENGTH // 2**10} KiB for a .env file")
    if re.search(rf"(?<![^\S\n])[^\S\n]{{{_LONGEST_GAP}}}", text):  # python-dotenv takes quadratic time
        raise InputError(f"has {_LONGEST_GAP} spaces in a row; remove them")
    variables = {}
    for binding in parse_stream(io.StringIO(re.sub(r"\\\n[ \t]*", "", text))):
        written, name = binding.original.string, binding.key
        if re.fullmatch(r"set [-+]\w+", written.strip()):
            continue
        if binding.error or (name and not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII)):
            line = binding.original.line + written[: -len(written.lstrip())].count("\n")
            raise InputError(f"line {line} is not NAME=VALUE")
        if name is None:
            continue
        if binding.value is None:
            value = scope.value(name)
        elif written.partition("=")[2].lstrip().startswith("'"):
            value = binding.value
        elif is_secret_name(name) and "$" in binding.value:
            value = unknown(name)  # read as a reference, part of it could appear in a message
        else:
            value = scope.interpolate(binding.value)
        variables[name] = scope.values[name] = value
    return variables
