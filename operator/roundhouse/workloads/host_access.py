"""Host access is off until the chart's `hostAccess` grants it to a namespace."""

import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from roundhouse.api.config import ClusterConfig, HostAccess
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.status import Reason
from roundhouse.workloads.pod.overlay import USERS_MAPS
from roundhouse.workloads.revisions import Revision

_SWITCHES = ("hostNetwork", "hostPID", "hostIPC", "hostPort", "hostProcess", "privileged", "sysctls")
_PROFILES = ("seccompProfile", "appArmorProfile")
_APP_ARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"


def check_revision(revision: Revision, namespace: str, config: ClusterConfig) -> None:
    """Head and workers together, so that one message names all that is needed."""
    _check(revision.pods, namespace, config)


def check_host_access(pod: Object, namespace: str, config: ClusterConfig) -> None:
    _check([pod], namespace, config)


def _check(pods: list[Object], namespace: str, config: ClusterConfig) -> None:
    grants = [grant for grant in config.host_access if grant.namespace == namespace]
    privileges = list(dict.fromkeys(each for pod in pods for each in _privileges(pod)))
    missing: dict[str, list[str]] = {"paths": [], "writablePaths": []}
    # For a privileged pod, read-only would restrict nothing.
    uses = [
        (path, is_written and not any(_privileges(pod)))
        for pod in pods
        for path, is_written in _host_paths(pod)
    ]
    for path, is_written in dict.fromkeys(uses):
        if not any(_allows(grant, path, is_written) for grant in grants):
            missing["writablePaths" if is_written else "paths"].append(str(path))
    if any(grant.privileged for grant in grants):
        privileges = []

    needs = [f"the node's {path}" for paths in missing.values() for path in paths] + privileges
    if needs:
        fields = [f"{field}: [{', '.join(paths)}]" for field, paths in missing.items() if paths]
        entry = ", ".join([f"namespace: {namespace}", *fields, *(["privileged: true"] if privileges else [])])
        raise SpecError(
            Reason.HOST_ACCESS_DENIED,
            f"the pod needs {', '.join(needs)}; "
            f"an admin can allow that by adding {{{entry}}} to the chart's hostAccess",
        )


def _allows(grant: HostAccess, path: PurePosixPath, is_written: bool) -> bool:
    # Nothing under a writable path: a pod could leave a link to / there, and the next could mount that.
    if path in map(_normal, grant.writable_paths):
        return True
    return not is_written and any(path.is_relative_to(_normal(folder)) for folder in grant.paths)


def _normal(path: str) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(f"/{path.lstrip('/')}"))


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Every field at any depth, so that no kind of container is overlooked."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key, inner
            if key not in USERS_MAPS:
                yield from _fields(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner)


def _host_paths(pod: Object) -> Iterator[tuple[PurePosixPath, bool]]:
    """Each with whether some container mounts it writable."""
    mounts = [mount for key, mounts in _fields(pod["spec"]) if key == "volumeMounts" for mount in mounts]
    written = [mount.get("name") for mount in mounts if mount.get("readOnly") is not True]
    for volume in pod["spec"].get("volumes", ()):
        if isinstance(volume.get("hostPath"), dict):
            yield _normal(str(volume["hostPath"].get("path", ""))), volume["name"] in written


def _privileges(pod: Object) -> Iterator[str]:
    for key, value in _fields(pod["spec"]):
        inner = value if isinstance(value, dict) else {}
        if (
            (key in _SWITCHES and value)
            or (key == "procMount" and value != "Default")
            or (key == "seLinuxOptions" and inner.keys() - {"level"})
        ):
            yield key
        elif key == "capabilities" and inner.get("add"):
            yield "added capabilities"
        elif key in _PROFILES and inner.get("type") == "Unconfined":
            yield f"an unconfined {key}"
    for key, value in pod["metadata"].get("annotations", {}).items():
        if key.startswith(_APP_ARMOR_ANNOTATION) and value == "unconfined":
            yield "an unconfined appArmorProfile"
