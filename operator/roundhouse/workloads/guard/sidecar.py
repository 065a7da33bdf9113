"""Adds the guard to a pod template, and says why a pod cannot have it."""

from typing import NamedTuple

from roundhouse.api import names
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Spec
from roundhouse.api.guard import GUARDED_ANNOTATION
from roundhouse.api.names import Object
from roundhouse.api.status import Reason
from roundhouse.engines.scripts import load_script
from roundhouse.settings.environment import escape
from roundhouse.workloads.guard.proxy_config import proxy_config
from roundhouse.workloads.guard.routes import GuardRoutes
from roundhouse.workloads.pod.prestop import load_hook_script

ENGINE_ADDRESS = "127.0.0.1"
"""Where a guarded engine must listen. It keeps its port, which the guard takes on the pod's addresses."""
HASHES_SUFFIX = "guard"
"""Ends the name of the endpoint's ConfigMap of hashes."""
HASHES_FILE = "hashes"

_VOLUME = "roundhouse-guard"
_FOLDER = "/etc/roundhouse/guard"
_USER_ID = 65532  # the user of Roundhouse's image, whose processes the engine's user cannot signal
_START_SCRIPT = load_hook_script(__package__, "start.sh")
_TOKENS_SCRIPT = load_script(__package__, "tokens.lua")


class Unguarded(NamedTuple):
    """Why a pod cannot have the guard, as the reason and the message of the condition `Guarded`."""

    reason: Reason
    message: str


def why_unguarded(spec: Spec) -> Unguarded | None:
    """Return why the pods that serve this spec's requests cannot have the guard, or None if they can."""
    pod = spec.pod_template.spec
    if pod.get("hostNetwork"):
        return Unguarded(
            Reason.HOST_NETWORK,
            "With podTemplate.spec.hostNetwork the engine shares the node's network, so it has no guard. "
            "Remove hostNetwork to guard it.",
        )
    if _has_own_command(pod):
        return Unguarded(
            Reason.OWN_COMMAND,
            "podTemplate sets the engine's command, so Roundhouse cannot put the engine behind a guard. "
            "Use args in place of command to guard it.",
        )
    return None


def _has_own_command(pod: Object) -> bool:
    """Return whether the user's pod spec, which may be malformed, sets the engine container's `command`."""
    containers = pod.get("containers")
    return isinstance(containers, list) and any(
        isinstance(each, dict) and each.get("name") == names.ENGINE_CONTAINER and "command" in each
        for each in containers
    )


def with_guard(
    template: Object, endpoint: str, port: int, routes: GuardRoutes, config: ClusterConfig
) -> Object:
    """Return a copy of the pod template with the guard in front of the engine's `port`.

    `endpoint` is the endpoint's name. The port stays declared on the engine's container, because probes and
    some network plugins do not find a named port on an init container.
    """
    files = {"haproxy.cfg": proxy_config(routes), "tokens.lua": _TOKENS_SCRIPT}
    annotations = {_file_annotation(name): text for name, text in files.items()} | {
        GUARDED_ANNOTATION: "true"
    }
    metadata, spec = template["metadata"], template["spec"]
    return {
        "metadata": metadata | {"annotations": metadata.get("annotations", {}) | annotations},
        "spec": spec
        | {
            "initContainers": [*spec.get("initContainers", ()), _container(port, config)],
            "volumes": [*spec.get("volumes", ()), _volume(endpoint, list(files))],
        },
    }


def _container(port: int, config: ClusterConfig) -> Object:
    """Return the guard's container. As a restartable init container, it stops only after the engine has.

    It has no probes: the engine's probes pass through it, and a startup probe would delay the engine.
    """
    pod_ips = {"fieldRef": {"apiVersion": "v1", "fieldPath": "status.podIPs"}}
    return {
        "name": names.GUARD_CONTAINER,
        "image": config.image.reference,
        "imagePullPolicy": config.image.pull_policy,
        "restartPolicy": "Always",
        "command": ["/bin/sh", "-c", escape(_START_SCRIPT), names.GUARD_CONTAINER, _FOLDER, str(port)],
        "env": [{"name": "POD_IPS", "valueFrom": pod_ips}],
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"memory": "256Mi"}},
        "volumeMounts": [{"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _volume(endpoint: str, file_names: list[str]) -> Object:
    """Return the guard's volume: the named files from the pod's annotations, and the ConfigMap of hashes."""
    items = [
        {
            "path": name,
            "fieldRef": {
                "apiVersion": "v1",
                "fieldPath": f"metadata.annotations['{_file_annotation(name)}']",
            },
        }
        for name in file_names
    ]
    hashes = {"name": names.child_name(endpoint, HASHES_SUFFIX)}
    sources = [{"downwardAPI": {"items": items}}, {"configMap": hashes}]
    return {"name": _VOLUME, "projected": {"sources": sources}}


def _file_annotation(name: str) -> str:
    """Return the key of the pod's annotation that holds the text of one of the guard's files."""
    return f"{names.FILE_ANNOTATION_PREFIX}guard-{name}"
