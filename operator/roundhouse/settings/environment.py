"""Reads `env` and `envFrom` into one list of variables, and handles the kubelet's `$(NAME)` syntax."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from roundhouse.api.base import EnvVar, SourceReference
from roundhouse.api.endpoint import Spec
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.redaction import is_secret_name
from roundhouse.api.status import Reason
from roundhouse.settings.inputs import Level

ConfigMaps = Mapping[str, Mapping[str, str]]
"""The data of the ConfigMaps that exist, by name."""

MAX_VARIABLES = 1000
MAX_EXPANDED_LENGTH = 2**17  # Linux refuses a longer variable or argument

VISIBLE_DEVICES_VARIABLES = frozenset(
    f"{vendor}_VISIBLE_DEVICES" for vendor in ("CUDA", "NVIDIA", "HIP", "ROCR", "HABANA", "QAIC")
)

# The head and the workers of a group get these three from the downward API.
GROUP_VARIABLE = "ROUNDHOUSE_GROUP"
POD_NAME_VARIABLE = "ROUNDHOUSE_POD_NAME"
POD_IP_VARIABLE = "ROUNDHOUSE_POD_IP"

# The engine of a pod that a pool with sharing binds gets these from the downward API, at each start.
SHARE_VARIABLE = "ROUNDHOUSE_SHARE"
"""The bytes that the engine may use on each of its devices. It is set for whole devices too."""
DEVICE_MEMORY_VARIABLE = "ROUNDHOUSE_DEVICE_MEMORY"
"""The whole memory of one of the pod's devices, in bytes."""
ENGINE_STATE_VARIABLE = "ROUNDHOUSE_ENGINE_STATE"
"""The pod's `EngineState` when the container started. Only a pod that can go on standby has it."""

# Matches `$$` or `$(NAME)`. Group 1 is the name, and is None for `$$`.
_REFERENCE = re.compile(r"\$(?:\$|\(([^)]*)\))")


class Unescaped(str):
    """Generated text for a flag or variable, in which the kubelet is meant to expand `$(NAME)`."""


@dataclass(frozen=True)
class Variable:
    """One environment variable of the spec, from `env` or from a ConfigMap in `envFrom`."""

    name: str
    level: Level
    written: str = ""
    """Its value in a Pod's syntax, where `$(NAME)` is a reference and `$$` is `$`."""
    value_from: Object | None = None
    """The `valueFrom`, if only the kubelet can know the value: a Secret's key or a field of the pod."""


def config_map_names(spec: Spec) -> set[str]:
    """Return the names of the ConfigMaps that `env` and `envFrom` read."""
    whole_maps = (source.config_map_ref for source in spec.env_from)
    single_keys = (entry.value_from.config_map_key_ref for entry in spec.env if entry.value_from)
    return {reference.name for reference in (*whole_maps, *single_keys) if reference}


def resolve_variables(spec: Spec, config_maps: ConfigMaps) -> list[Variable]:
    """Return the variables of `envFrom` and `env`, with the values of ConfigMaps filled in.

    They are in a Pod's order: of two variables with one name, the later wins.
    """
    variables = []
    for index, source in enumerate(spec.env_from):
        if source.config_map_ref:
            data = _config_map_data(source.config_map_ref, config_maps, f"envFrom[{index}]")
            prefix = source.prefix or ""
            variables += [Variable(prefix + key, Level.ENV_FROM, escape(data[key])) for key in sorted(data)]
    for index, entry in enumerate(spec.env):
        if variable := _read_env_entry(entry, config_maps, f"env[{index}]"):
            variables.append(variable)
    if len(variables) > MAX_VARIABLES:
        message = f"env and envFrom give {len(variables)} variables; the limit is {MAX_VARIABLES}"
        raise SpecError(Reason.INVALID_SETTING, message)
    return _expand_self_references(variables)


def _expand_self_references(variables: list[Variable]) -> list[Variable]:
    """Return the variables with each reference to a variable's own name expanded, as in `A=$(A) more`.

    The kubelet could not expand these, because only the last variable of each name reaches the pod.
    """
    earlier: dict[str, str] = {}
    filled = []
    for variable in variables:
        previous = {variable.name: earlier[variable.name]} if variable.name in earlier else {}
        filled.append(replace(variable, written=_replace_references(variable.written, previous, dollar="$$")))
        earlier[variable.name] = filled[-1].written
    return filled


def plain_values(variables: list[Variable]) -> dict[str, str]:
    """Return by name the value that each variable will have in the pod.

    A variable is left out if only the kubelet knows its value, or if its name suggests a secret.
    """
    known: dict[str, str] = {}
    for variable in variables:
        if variable.value_from or is_secret_name(variable.name):
            known.pop(variable.name, None)
        else:
            known[variable.name] = expand(variable.written, known)
    return known


def escape(text: str) -> str:
    """Return the text written so that the kubelet passes it on without expanding anything."""
    return text.replace("$", "$$")


def expand(written: str, values: Mapping[str, str]) -> str:
    """Return the text as the kubelet would expand it: `$(NAME)` from `values`, and `$$` to `$`."""
    return _replace_references(written, values, dollar="$")


def substitute(written: str, values: Mapping[str, str]) -> str:
    """Expand each `$(NAME)` whose name is in `values`, and leave other references and `$$` to the kubelet."""
    return _replace_references(written, {name: escape(value) for name, value in values.items()}, dollar="$$")


def _replace_references(written: str, values: Mapping[str, str], dollar: str) -> str:
    """Replace each `$(NAME)` that `values` has with its value, and each `$$` with `dollar`."""
    if sum(len(values.get(name, "")) for name in _REFERENCE.findall(written)) > MAX_EXPANDED_LENGTH:
        message = f"a value grows past the limit of {MAX_EXPANDED_LENGTH:,} characters through $(NAME)"
        raise SpecError(Reason.INVALID_SETTING, message)
    return _REFERENCE.sub(
        lambda found: dollar if found[1] is None else values.get(found[1], found[0]), written
    )


def _read_env_entry(entry: EnvVar, config_maps: ConfigMaps, field_path: str) -> Variable | None:
    """Return the variable of one `env` entry, or None if the entry names a missing, optional ConfigMap key.

    Raises a SpecError that begins with `field_path` if a required ConfigMap or key is missing.
    """
    if entry.value_from is None:
        return Variable(entry.name, Level.ENV, entry.value or "")
    reference = entry.value_from.config_map_key_ref
    if reference is None:
        return Variable(entry.name, Level.ENV, value_from=entry.value_from.dump())
    data = _config_map_data(reference, config_maps, field_path)
    if reference.key in data:
        return Variable(entry.name, Level.ENV, escape(data[reference.key]))
    if reference.optional:
        return None
    message = (
        f"{field_path}: ConfigMap {reference.name} has no key {reference.key}; add it, or set optional: true"
    )
    raise SpecError(Reason.CONFIG_MAP_MISSING, message)


def _config_map_data(
    reference: SourceReference, config_maps: ConfigMaps, field_path: str
) -> Mapping[str, str]:
    """Return the ConfigMap's data, which is empty if the ConfigMap is optional and missing.

    Raises a SpecError that begins with `field_path` if a required ConfigMap is missing.
    """
    if reference.name not in config_maps and not reference.optional:
        message = f"{field_path}: ConfigMap {reference.name} does not exist; create it, or set optional: true"
        raise SpecError(Reason.CONFIG_MAP_MISSING, message)
    return config_maps.get(reference.name, {})
