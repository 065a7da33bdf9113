"""The launcher's flags, as the variables that they stand for."""

import posixpath
import re
from collections import deque

from roundhouse.api.base import did_you_mean
from roundhouse.api.errors import InputError
from roundhouse.importers import shell
from roundhouse.importers.expansion import Scope, known, unknown, unknowns
from roundhouse.importers.workload import LAUNCHER, Workload, quotable
from roundhouse.settings.tgi.variables import VARIABLES

_PROGRAMS = (LAUNCHER, "tgi-entrypoint.sh", "entrypoint.sh", "sagemaker-entrypoint.sh")
_SHORT = {"-p": "--port", "-g": "--graceful-termination-timeout"}
_DIAGNOSTICS = ("-e", "--env")
_MAY_BE_BARE = ("QUANTIZE", "SHARDED")  # switches in early releases
_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false"}
# These would overwrite the variable that a flag becomes.
_SAGEMAKER_NAMES = {
    "MODEL_ID": "HF_MODEL_ID",
    "REVISION": "HF_MODEL_REVISION",
    "NUM_SHARD": "SM_NUM_GPUS",
    "QUANTIZE": "HF_MODEL_QUANTIZE",
    "TRUST_REMOTE_CODE": "HF_MODEL_TRUST_REMOTE_CODE",
}
_OF_THE_MACHINE = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "CUDA_HOME")


def flag_kind(name: str) -> str | None:
    return VARIABLES[name].flag_kind if name in VARIABLES else None


def is_flag(word: str) -> bool:
    return word.startswith("--") and flag_kind(_variable_of(word.partition("=")[0])) is not None


def arguments_in(words: list[str]) -> list[str] | None:
    """What follows the launcher, if these words start it."""
    for index, word in enumerate(words):
        if posixpath.basename(word) in _PROGRAMS:
            return words[index + 1 :]
    return None


def handed_over(command: shell.Command) -> dict[str, str]:
    return {name: value for name, value in command.exported.items() if name not in _OF_THE_MACHINE}


def apply_flags(workload: Workload, scope: Scope) -> None:
    """A flag beats its variable."""
    for name, value in _flags(_arguments(workload, scope), workload).items():
        is_reference = isinstance(workload.variables.get(name), dict) or bool(workload.env_from)
        if value == unknown(name) and is_reference:
            continue
        if (rival := _SAGEMAKER_NAMES.get(name, "")) not in unknowns(value):
            workload.variables.pop(rival, None)
        workload.variables.pop(name, None)  # last, as its value may refer to any other
        workload.variables[name] = value
    for name, written in workload.variables.items():
        if isinstance(written, str) and (flag_kind(name) == "switch" or name == "SHARDED"):
            workload.variables[name] = _BOOLEANS.get(written.strip().lower(), written)


def _arguments(workload: Workload, scope: Scope) -> list[str]:
    words = workload.command
    script = next((index + 1 for index, word in enumerate(words) if re.fullmatch(r"-[a-z]*c", word)), None)
    if script and script < len(words):
        return _in_script(words[script], words[script + 2 :], workload, scope)
    # The image's entrypoint splits its arguments again, so "--model-id org/name" may be one.
    words = [part for word in words for part in (word.split() if _holds_flag(word) else [word])]
    if (arguments := arguments_in(words)) is not None:
        return arguments
    if words and not words[0].startswith("-") and not unknowns(words[0]):
        workload.warn("its own entrypoint is not carried over, nor any setting that this makes")
        first_flag = next((index for index, word in enumerate(words) if is_flag(word)), len(words))
        return words[first_flag:]
    return words


def _holds_flag(word: str) -> bool:
    return bool(re.match(rf"\s*-[\w-]+(=\S*)?\s+(?(1)-)|\S*{LAUNCHER}\s", word))


def _in_script(script: str, more: list[str], workload: Workload, outer: Scope) -> list[str]:
    scope = Scope(outer.given)
    scope.values = {name: value for name, value in workload.variables.items() if isinstance(value, str)}
    for command in shell.commands(script, scope):
        if (arguments := arguments_in(command.words)) is not None:
            workload.variables |= {
                name: value for name, value in handed_over(command).items() if value != unknown(name)
            }
            workload.secrets |= scope.secrets()
            workload.note("of its start script, only the launcher's flags and variables are carried over")
            return arguments + more
    workload.warn(f"its start script does not name {LAUNCHER}, so no flag was read from it")
    return []


def _flags(arguments: list[str], workload: Workload) -> dict[str, str]:
    found: dict[str, str] = {}
    words, previous = deque(arguments), "the image"
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        known(flag, "the launcher's command line")
        if not word.strip() or word == "--" or flag in _DIAGNOSTICS:
            continue
        if not re.fullmatch(r"--?[A-Za-z][\w-]*", flag):
            raise InputError(f"the word after {previous} is neither a flag of the launcher nor its value")
        name, previous = _variable_of(_SHORT.get(flag, flag)), quotable(flag)
        kind = flag_kind(name)
        has_value = bool(words) and not re.match(r"--[A-Za-z]|-[a-z]$", words[0])
        if not equals and has_value and (kind != "switch" or words[0].lower() in _BOOLEANS):
            value = words.popleft()
        elif not equals and (kind == "switch" or name in _MAY_BE_BARE):
            value = "true"
        elif not equals and kind:
            raise InputError(f"{previous} needs a value")
        if kind is None:
            flags = [f"--{each.lower().replace('_', '-')}" for each in VARIABLES if flag_kind(each)]
            workload.warn(f"{previous} is left out: TGI has no such flag{did_you_mean(flag[:80], flags)}")
        elif name == "CORS_ALLOW_ORIGIN" and name in found:
            found[name] += f",{value}"
        else:
            found[name] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    return found


def _variable_of(flag: str) -> str:
    return flag.lstrip("-").upper().replace("-", "_")
