"""Converts the flags of TGI's launcher into the environment variables that they stand for."""

import posixpath
import re
from collections import deque

from roundhouse.api.base import did_you_mean
from roundhouse.api.errors import InputError
from roundhouse.importers import shell
from roundhouse.importers.expansion import (
    ShellScope,
    mark_unknown,
    require_known,
    strip_quotes,
    unknown_names,
)
from roundhouse.importers.server import LAUNCHER, Server, for_message
from roundhouse.settings.tgi.variables import VARIABLES

_PROGRAMS = (LAUNCHER, "tgi-entrypoint.sh", "entrypoint.sh", "sagemaker-entrypoint.sh")
_LONG_FLAGS = {"-p": "--port", "-g": "--graceful-termination-timeout"}
# The launcher's switch for printing its environment.
_IGNORED_FLAGS = ("-e", "--env")
_VALUE_IS_OPTIONAL = ("QUANTIZE", "SHARDED")  # in early releases these took no value
_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false"}
# For each variable, the SageMaker name that would override it. A flag therefore removes that name.
_SAGEMAKER_NAMES = {
    "MODEL_ID": "HF_MODEL_ID",
    "REVISION": "HF_MODEL_REVISION",
    "NUM_SHARD": "SM_NUM_GPUS",
    "QUANTIZE": "HF_MODEL_QUANTIZE",
    "TRUST_REMOTE_CODE": "HF_MODEL_TRUST_REMOTE_CODE",
}
# These variables describe the old machine, not the model.
_MACHINE_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "CUDA_HOME")


def _flag_kind(name: str) -> str | None:
    """Return how the launcher takes the TGI variable `name` as a flag.

    The result is "value" for a flag with a value, "switch" for a flag without, or None if there is no flag.
    """
    return VARIABLES[name].flag_kind if name in VARIABLES else None


def is_flag(word: str) -> bool:
    """Return whether a word is one of the launcher's long flags, with or without `=VALUE`."""
    return word.startswith("--") and _flag_kind(_variable_of(word.partition("=")[0])) is not None


def _words_after_launcher(words: list[str]) -> list[str] | None:
    """Return the words after the launcher or its entrypoint script, or None if no word names either."""
    for index, word in enumerate(words):
        if posixpath.basename(word) in _PROGRAMS:
            return words[index + 1 :]
    return None


def exported_variables(command: shell.Command) -> dict[str, str]:
    """Return the variables that a script passes to a command, except those about the old machine."""
    return {name: value for name, value in command.exported.items() if name not in _MACHINE_VARIABLES}


def apply_flags(server: Server, scope: ShellScope) -> None:
    """Turn the launcher flags in the server's command into entries of `server.variables`.

    A flag overrides the variable for the same setting. Afterwards, every on/off setting that was written as
    1, 0, True or the like is rewritten as "true" or "false".
    """
    for name, value in _parse_flags(_launcher_arguments(server, scope), server).items():
        is_reference = isinstance(server.variables.get(name), dict) or bool(server.env_from)
        # A flag such as --model-id $(MODEL_ID) only repeats its own variable, and so changes nothing.
        if value == mark_unknown(name) and is_reference:
            continue
        sagemaker_name = _SAGEMAKER_NAMES.get(name, "")
        if sagemaker_name not in unknown_names(value):  # it must stay if the flag's value refers to it
            server.variables.pop(sagemaker_name, None)
        server.variables.pop(name, None)  # moves it to the end, since it may refer to any other variable
        server.variables[name] = value
    for name, written in server.variables.items():
        if isinstance(written, str) and (_flag_kind(name) == "switch" or name == "SHARDED"):
            server.variables[name] = _BOOLEANS.get(written.strip().lower(), written)


def _launcher_arguments(server: Server, scope: ShellScope) -> list[str]:
    """Return the launcher's arguments, whether the server's command is a script, a program or only flags."""
    words = server.command
    dash_c = next((index for index, word in enumerate(words) if re.fullmatch(r"-[a-z]*c", word)), None)
    if dash_c is not None and dash_c + 1 < len(words):
        # In `sh -c SCRIPT NAME ARGUMENT...`, NAME is the script's $0.
        return _arguments_in_script(words[dash_c + 1], words[dash_c + 3 :], server, scope)
    # The image's entrypoint splits its arguments again, so "--model-id org/name" may be written as one word.
    words = [part for word in words for part in (word.split() if _holds_several_arguments(word) else [word])]
    if (arguments := _words_after_launcher(words)) is not None:
        return arguments
    if words and not words[0].startswith("-") and not unknown_names(words[0]):
        server.warn("its own entrypoint is not carried over, nor any setting that this makes")
        first_flag = next((index for index, word in enumerate(words) if is_flag(word)), len(words))
        return words[first_flag:]
    return words


def _holds_several_arguments(word: str) -> bool:
    """Return whether one word is really several arguments: a flag or the launcher, a space, and more."""
    return bool(re.match(rf"\s*-[\w-]+(=\S*)?\s+(?(1)-)|\S*{LAUNCHER}\s", word))


def _arguments_in_script(
    script: str, script_arguments: list[str], server: Server, outer: ShellScope
) -> list[str]:
    """Return the launcher's arguments in a container's `sh -c` script, followed by `script_arguments`.

    The variables that the script passes to the launcher are added to `server`. `outer` is the imported file's
    scope, of which only the --set values are used. If the script does not run the launcher, the user is
    warned and the result is empty.
    """
    scope = ShellScope(outer.overrides)
    scope.values = {name: value for name, value in server.variables.items() if isinstance(value, str)}
    for command in shell.commands(script, scope):
        if (arguments := _words_after_launcher(command.words)) is not None:
            server.variables |= {
                name: value
                for name, value in exported_variables(command).items()
                if value != mark_unknown(name)
            }
            server.shell_secrets |= scope.secret_values()
            server.note("of its start script, only the launcher's flags and variables are carried over")
            return arguments + script_arguments
    server.warn(f"its start script does not name {LAUNCHER}, so no flag was read from it")
    return []


def _parse_flags(arguments: list[str], server: Server) -> dict[str, str]:
    """Return the launcher's flags as variables: `--model-id x` gives {"MODEL_ID": "x"}.

    An unknown flag is left out, and adds a warning to `server`.
    """
    variables: dict[str, str] = {}
    words = deque(arguments)
    # Messages name only the flag before a stray word, because the word itself may be a secret.
    last_flag = "the image"
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        require_known(flag, "the launcher's command line")
        if not word.strip() or word == "--" or flag in _IGNORED_FLAGS:
            continue
        if not re.fullmatch(r"--?[A-Za-z][\w-]*", flag):
            raise InputError(f"the word after {last_flag} is neither a flag of the launcher nor its value")
        name = _variable_of(_LONG_FLAGS.get(flag, flag))
        last_flag = for_message(flag)
        if not equals:
            value = _take_value(words, name, last_flag)
        if _flag_kind(name) is None:
            flags = [f"--{each.lower().replace('_', '-')}" for each in VARIABLES if _flag_kind(each)]
            server.warn(f"{last_flag} is left out: TGI has no such flag{did_you_mean(flag[:80], flags)}")
        elif name == "CORS_ALLOW_ORIGIN" and name in variables:  # the one flag that may be repeated
            variables[name] += f",{value}"
        else:
            variables[name] = strip_quotes(value)
    return variables


def _take_value(words: deque[str], variable: str, flag: str) -> str:
    """Return the value of a flag that was written without `=`.

    `words` are the words after the flag, and the value is removed from their start. `variable` is the flag's
    variable, and `flag` is its name in messages. If no value follows, an on/off flag gives "true", an unknown
    flag gives "", and a flag that needs a value raises an InputError.
    """
    kind = _flag_kind(variable)
    next_is_value = bool(words) and not re.match(r"--[A-Za-z]|-[a-z]$", words[0])
    if next_is_value and (kind != "switch" or words[0].lower() in _BOOLEANS):
        return words.popleft()
    if kind == "switch" or variable in _VALUE_IS_OPTIONAL:
        return "true"
    if kind:
        raise InputError(f"{flag} needs a value")
    return ""


def _variable_of(flag: str) -> str:
    """Return the variable for a flag: MODEL_ID for --model-id."""
    return flag.lstrip("-").upper().replace("-", "_")
