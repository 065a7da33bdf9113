"""Reads a .env file: on its own, or where `--env-file` or `env_file` names it."""

import io
import re
from collections.abc import Callable

from dotenv.parser import parse_stream

from roundhouse.api.errors import InputError
from roundhouse.api.redaction import is_secret_name
from roundhouse.importers.expansion import ShellScope, mark_unknown, require_known
from roundhouse.importers.server import Server, for_message

MAX_ENV_FILE_LENGTH = 2**18
_MAX_SPACE_RUN = 1000

FileReader = Callable[[str], str | None]
"""Returns the text of a file, or None unless that file lies in or below the imported file's folder."""


def read_env_file(text: str, scope: ShellScope) -> Server:
    """Return a Server that has the variables of this .env file, and nothing else."""
    variables = _parse_variables(text, scope)
    return Server(variables={**variables}, shell_secrets=scope.secret_values(), format_names_gpus=False)


def include_env_file(path: str, server: Server, scope: ShellScope, read_file: FileReader) -> None:
    """Add the variables of the env file at `path` to `server`, or warn that the file could not be read."""
    text = read_file(require_known(path, "the env file's name"))
    if text is None:
        server.warn(
            f"the env file {for_message(path)} was not read: put it beside this file, under that name"
        )
        return
    try:
        server.variables |= _parse_variables(text, ShellScope(scope.overrides))
    except InputError as error:
        raise InputError(f"{for_message(path)}: {error}") from None


def _parse_variables(text: str, scope: ShellScope) -> dict[str, str]:
    """Return the variables that a .env file sets, with references expanded, and add them to `scope`."""
    if len(text) > MAX_ENV_FILE_LENGTH:
        raise InputError(f"larger than the limit of {MAX_ENV_FILE_LENGTH // 2**10} KiB for a .env file")
    # python-dotenv would take quadratic time on a long run of spaces.
    if re.search(rf"(?<![^\S\n])[^\S\n]{{{_MAX_SPACE_RUN}}}", text):
        raise InputError(f"has {_MAX_SPACE_RUN} spaces in a row; remove them")
    variables = {}
    for binding in parse_stream(io.StringIO(re.sub(r"\\\n[ \t]*", "", text))):
        written = binding.original.string
        name = binding.key
        if re.fullmatch(r"set [-+]\w+", written.strip()):  # such as `set -a`, in a file that is sourced
            continue
        if binding.error or (name and not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII)):
            line = binding.original.line + written[: -len(written.lstrip())].count("\n")
            raise InputError(f"line {line} is not NAME=VALUE")
        if name is None:
            continue
        if binding.value is None:
            value = scope.value_or_mark(name)
        elif written.partition("=")[2].lstrip().startswith("'"):  # single quotes prevent expansion
            value = binding.value
        elif is_secret_name(name) and "$" in binding.value:
            # If it were expanded, the secret's text after $ could appear in a message as a variable's name.
            value = mark_unknown(name)
        else:
            value = scope.interpolate(binding.value)
        variables[name] = scope.values[name] = value
    return variables
