"""A server's variables as the endpoint's `env`, with each secret replaced by a reference."""

import re

from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.api.redaction import is_secret_name, redact
from roundhouse.importers.expansion import COMPUTED, MARK, PLACEHOLDER, missing, unknowns
from roundhouse.importers.workload import MODEL_VARIABLES, Workload, quotable
from roundhouse.settings.environment import MAX_EXPANDED_LENGTH, MAX_VARIABLES, escape
from roundhouse.settings.tgi.reader import is_tgi_name
from roundhouse.settings.tgi.variables import VARIABLES

_HUB_TOKENS = ("HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN", "HF_API_TOKEN")
_OF_THE_IMAGE = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")
_SHORTEST_SECRET = 6  # a shorter one is found in other values by chance


def secrets_of(workload: Workload) -> set[str]:
    return _telling({workload.text(name) for name in workload.variables if is_secret_name(name)})


def _telling(secrets: set[str]) -> set[str]:
    return {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET and not unknowns(secret)}


def check_size(workload: Workload) -> None:
    if len(workload.variables) > MAX_VARIABLES:
        raise InputError(f"more than the limit of {MAX_VARIABLES:,} variables")
    for name in workload.variables:
        if len(workload.text(name)) > MAX_EXPANDED_LENGTH:
            raise InputError(
                f"{quotable(name)} is longer than the limit of {MAX_EXPANDED_LENGTH:,} characters"
            )


def env_of(workload: Workload, secret_name: str) -> list[Object]:
    entries: dict[str, Object] = {}
    hidden = {}
    secrets = secrets_of(workload)
    # A script may well keep its model in $MODEL_KEY, so such a name counts only for variables not TGI's.
    suspects = secrets | _telling(workload.secrets)
    for name, value in workload.variables.items():
        if not re.fullmatch(r"[A-Za-z_][\w.-]{0,200}", name, re.ASCII) or redact(name) != name:
            workload.warn("a variable is left out, as its name is not a variable's name")
        elif name in _OF_THE_IMAGE:
            workload.note(f"{name} is left out: it names folders of the old image")
        elif not isinstance(value, str):
            entries[name] = {"valueFrom": value}
        elif not value.strip():
            entries |= {name: {"value": ""}} if workload.env_from else {}  # it may hide a ConfigMap's value
        elif (alias := MARK.fullmatch(value)) and isinstance(
            source := workload.variables.get(alias[1]), dict
        ):
            entries[name] = {"valueFrom": source}
        elif _is_secret(name, value, secrets if is_tgi_name(name) else suspects):
            key = "HF_TOKEN" if name in _HUB_TOKENS else name
            hidden[key] = {"valueFrom": {"secretKeyRef": {"name": secret_name, "key": key}}}
        elif (written := _written(name, value, workload)) is not None:
            entries[name] = {"value": written}
    if hidden := {key: entry for key, entry in hidden.items() if key not in entries}:
        namespace = f" -n {workload.namespace}" if workload.namespace else ""
        literals = " ".join(f"--from-literal={key}=..." for key in hidden)
        workload.warn(
            f"{', '.join(hidden)}: not printed, but read from a Secret, which you must create: "
            f"kubectl{namespace} create secret generic {secret_name} {literals}"
        )
    return [{"name": name} | entry for name, entry in (hidden | entries).items()]


def _is_secret(name: str, value: str, secrets: set[str]) -> bool:
    if is_secret_name(name):
        # Such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1, or MAX_TOTAL_TOKEN=4096 for want of an S.
        is_switch = value.lower() in ("0", "1", "true", "false")
        return not is_switch and not (value.isdigit() and f"{name}S" in VARIABLES)
    holds_one = redact(value) != value or any(secret in value for secret in secrets)
    if holds_one and name in MODEL_VARIABLES:
        raise InputError(f"{name} seems to hold a token; name the model there, and put the token in HF_TOKEN")
    return holds_one


def _written(name: str, value: str, workload: Workload) -> str | None:
    """In a Pod's syntax, where a variable that only the cluster knows stays a `$(NAME)`."""
    for other in unknowns(value):
        is_in_cluster = isinstance(workload.variables.get(other), dict) or workload.env_from
        if not is_in_cluster or other in (COMPUTED, PLACEHOLDER):
            problem = missing(value[value.index(f"\0{other}\0") :])
            if name in VARIABLES and not VARIABLES[name].is_needless:
                raise InputError(f"{name} {problem}")
            workload.note(f"{name} is left out: it {problem}")
            return None
    parts = MARK.split(value.strip() if is_tgi_name(name) else value)
    return "".join(f"$({part})" if index % 2 else escape(part) for index, part in enumerate(parts))
