"""Lays the user's `podTemplate` over the generated pod, as a strategic merge patch would."""

import copy
from typing import Any

from roundhouse.api.endpoint import PodTemplate
from roundhouse.api.errors import SpecError
from roundhouse.api.names import ENGINE_CONTAINER, GROUP, Object
from roundhouse.api.status import Reason

# Lists that the generated pod may have. Others have nothing to merge with.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "claims": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# Each entry is one of several alternatives, so two of them never mix.
_ENTRIES_REPLACED = ("env", "volumes", "volumeMounts", "resourceClaims")
USERS_MAPS = ("nodeSelector", "matchLabels", "labels", "annotations", "volumeAttributes", "options")
"""Their keys are the user's words, not fields."""
_HANDLERS = frozenset({"httpGet", "exec", "tcpSocket", "grpc", "sleep"})


def overlay(generated: Object, template: PodTemplate) -> Object:
    metadata = dict(generated["metadata"])
    for kind, entries in template.metadata:
        if reserved := [key for key in entries if _is_ours(key, generated["metadata"]["labels"])]:
            raise _refusal(f"podTemplate.metadata.{kind}", f"{reserved[0]} is Roundhouse's own")
        metadata[kind] = metadata[kind] | entries
    for index, container in enumerate(
        _merged_list([], template.spec.get("containers") or [], "podTemplate.spec.containers", "containers")
    ):
        if container["name"] == ENGINE_CONTAINER and "args" in container and "command" not in container:
            problem = "would replace the model and every setting; put flags in the endpoint's own args"
            raise _refusal(f"podTemplate.spec.containers[{index}].args", problem)
    spec = copy.deepcopy(_merged(generated["spec"], template.spec, "podTemplate.spec"))
    if "containers" not in spec:
        raise _refusal("podTemplate.spec.containers", "cannot be removed")
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        if "image" not in container:
            problem = f"{container['name']} has no image; the engine's container is named {ENGINE_CONTAINER}"
            raise _refusal("podTemplate.spec", problem)
        _reconcile_security(spec.get("securityContext", {}), container.get("securityContext", {}))
    if spec.get("hostPID") and "shareProcessNamespace" not in template.spec:
        spec.pop("shareProcessNamespace", None)  # the two exclude each other, and either serves our end
    return {"metadata": metadata, "spec": spec}


def _is_ours(key: str, labels: Object) -> bool:
    return key in labels or f".{key}".partition("/")[0].endswith(f".{GROUP}")


def _merged(base: Any, patch: Any, path: str) -> Any:
    field = path.rpartition(".")[2]
    if field in _MERGE_KEYS:
        return _merged_list(base or [], patch, path, field)
    if not isinstance(patch, dict):
        if isinstance(base, dict) or field == "securityContext":
            raise _refusal(path, "must be a mapping")
        return patch
    merged = dict(base) if isinstance(base, dict) else {}
    if field.endswith(("Probe", "preStop")) and _HANDLERS & patch.keys():
        merged = {key: value for key, value in merged.items() if key in patch or key not in _HANDLERS}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif key in USERS_MAPS and isinstance(value, dict):
            merged[key] = merged.get(key, {}) | value
        else:
            merged[key] = _merged(merged.get(key), value, f"{path}.{key}")
    return merged


def _merged_list(base: list[Object], patch: Any, path: str, field: str) -> list[Object]:
    key = _MERGE_KEYS[field]
    if not isinstance(patch, list):
        raise _refusal(path, "must be a list")
    entries = {entry[key]: entry for entry in base}
    for index, entry in enumerate(patch):
        if not isinstance(entry, dict) or not isinstance(entry.get(key), str | int):
            raise _refusal(f"{path}[{index}]", f"needs {key}")
        earlier = None if field in _ENTRIES_REPLACED else entries.get(entry[key])
        entries[entry[key]] = _merged(earlier, entry, f"{path}[{index}]")
    return list(entries.values())


def _reconcile_security(pod: Object, container: Object) -> None:
    """Drops those of our defaults that contradict what the user asked for."""
    if pod.get("runAsUser") == 0:
        pod.pop("runAsNonRoot", None)
    if container.get("runAsUser") == 0:
        container["runAsNonRoot"] = False
    if container.get("privileged"):
        container.pop("allowPrivilegeEscalation", None)


def _refusal(path: str, problem: str) -> SpecError:
    return SpecError(Reason.INVALID_SPEC, f"{path}: {problem}")
