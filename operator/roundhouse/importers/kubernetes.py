"""Deployments and StatefulSets, with the ConfigMaps and Services beside them."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.importers.data import at, expect, mappings, typed, whole_number
from roundhouse.importers.expansion import Scope, unknown
from roundhouse.importers.workload import Mount, Workload, quotable, servers_among
from roundhouse.settings.environment import MAX_VARIABLES

_KINDS = ("Deployment", "StatefulSet", "DeploymentConfig", "Pod")
_CARRIED = (
    *("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints", "nodeName", "schedulerName"),
    *("priorityClassName", "runtimeClassName", "serviceAccountName", "imagePullSecrets", "hostAliases"),
)
_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")


def read_objects(documents: list[Any], scope: Scope) -> list[Workload]:
    objects = list(_flattened(documents))
    read: dict[int, tuple[Object, Object]] = {}
    workloads = []
    for item in objects:
        if item.get("kind") in _KINDS and not at(item, "metadata.ownerReferences", list):
            config_maps = {
                at(each, "metadata.name", str): at(each, "data", dict)
                for each in _beside(item, objects, "ConfigMap", scope)
            }
            for container in mappings(_template(item), "spec.containers"):
                workloads.append(_identity(container, config_maps, scope))
                read[id(workloads[-1])] = item, container
    servers = servers_among(workloads)
    for server in servers:
        item, container = read[id(server)]
        _pod(server, item, container)
        _mounts(server, item, container)
        _services(server, _beside(item, objects, "Service", scope))
    return servers


def _flattened(documents: list[Any]) -> Iterator[Object]:
    for document in documents:
        if isinstance(document, list):
            yield from _flattened(document)
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            yield from _flattened(at(document, "items", list))
        elif isinstance(document, dict):
            yield document


def _template(item: Object) -> Object:
    return item if item["kind"] == "Pod" else at(item, "spec.template", dict)


def _beside(item: Object, objects: list[Object], kind: str, scope: Scope) -> list[Object]:
    """An object without a namespace may be applied to any."""
    scope.counted(" " * len(objects))
    namespace = at(item, "metadata.namespace", str)
    return [
        each
        for each in objects
        if each.get("kind") == kind
        and (not namespace or at(each, "metadata.namespace", str) in ("", namespace))
    ]


def _identity(container: Object, config_maps: Mapping[str, Object], scope: Scope) -> Workload:
    workload = Workload(image=at(container, "image", str), secrets=scope.secrets())
    inlined = set()
    for source in mappings(container, "envFrom"):
        name = at(source, "configMapRef.name", str)
        if name not in config_maps:
            workload.env_from.append(typed(source))
            continue
        inlined.add(name)
        for key, value in config_maps[name].items():
            text = scope.counted(expect(value, str, "a ConfigMap's value"))
            workload.variables[at(source, "prefix", str) + key] = text
    for entry in mappings(container, "env"):
        name, source_name = at(entry, "name", str), at(entry, "valueFrom.configMapKeyRef.name", str)
        key = at(entry, "valueFrom.configMapKeyRef.key", str)
        if key in config_maps.get(source_name, ()):
            inlined.add(source_name)
            workload.variables[name] = expect(config_maps[source_name][key], str, "a ConfigMap's value")
        elif entry.get("valueFrom"):
            workload.variables[name] = typed(at(entry, "valueFrom", dict))
        else:
            workload.variables[name] = _expanded(at(entry, "value", str), workload, scope)
        if len(workload.variables) > MAX_VARIABLES:
            raise InputError(f"more than the limit of {MAX_VARIABLES:,} variables")
    words = at(container, "command", list) + at(container, "args", list)
    workload.command = [_expanded(expect(word, str, "each argument"), workload, scope) for word in words]
    for name in sorted(inlined):
        workload.note(f"the values of ConfigMap {quotable(name)} are copied into env")
    return workload


def _expanded(text: str, workload: Workload, scope: Scope) -> str:
    def value_of(reference: re.Match[str]) -> str:
        if (name := reference[1]) is None:
            return "$"
        value = workload.variables.get(name)
        if isinstance(value, str):
            return scope.counted(value)
        return unknown(name) if value else scope.value(name)

    return _REFERENCE.sub(value_of, text)


def _pod(workload: Workload, item: Object, container: Object) -> None:
    template = _template(item)
    pod = at(template, "spec", dict)
    workload.names = [at(item, "metadata.name", str)]
    workload.namespace = at(item, "metadata.namespace", str) or None
    workload.labels = at(template, "metadata.labels", dict)
    workload.replicas = whole_number(at(item, "spec.replicas", str) or "1", "replicas")
    workload.pod = {field: typed(pod[field]) for field in _CARRIED if pod.get(field)}
    if selector := at(pod, "nodeSelector", dict):
        workload.pod["nodeSelector"] = {
            key: expect(each, str, "nodeSelector") for key, each in selector.items()
        }
    for kind in ("requests", "limits"):
        amounts = at(container, f"resources.{kind}", dict)
        workload.resources[kind] = {name: expect(each, str, "a resource") for name, each in amounts.items()}

    left = {
        "probes": any(field.endswith("Probe") for field in container),
        "securityContext": pod.get("securityContext") or container.get("securityContext"),
        "the pod's annotations": at(template, "metadata.annotations", dict),
        "terminationGracePeriodSeconds": pod.get("terminationGracePeriodSeconds") not in (None, "30"),
        "lifecycle": container.get("lifecycle"),
        "hostNetwork": pod.get("hostNetwork"),
        "hostIPC": pod.get("hostIPC"),
    }
    if fields := [name for name, value in left.items() if value]:
        workload.note(f"not carried over: {', '.join(fields)}; podTemplate takes what you still need")
    others = [
        each for each in mappings(pod, "initContainers") + mappings(pod, "containers") if each != container
    ]
    if others:
        names = ", ".join(quotable(at(each, "name", str)) for each in others)
        workload.warn(f"its other containers are not carried over: {names}; podTemplate can add them")
    if pod.get("resourceClaims"):
        workload.states_devices = False
        workload.warn("resourceClaims are not carried over; use an accelerator profile with deviceClassName")


def _mounts(workload: Workload, item: Object, container: Object) -> None:
    volumes = {at(each, "name", str): each for each in mappings(_template(item), "spec.volumes")}
    templates = {at(each, "metadata.name", str): each for each in mappings(item, "spec.volumeClaimTemplates")}
    for mount in mappings(container, "volumeMounts"):
        name = at(mount, "name", str)
        volume = {key: value for key, value in typed(volumes.get(name, {})).items() if key != "name"}
        claim = at(volume, "ephemeral.volumeClaimTemplate.spec", dict) if volume.get("ephemeral") else None
        if name in templates:
            volume = {"persistentVolumeClaim": {"claimName": f"{name}-{workload.names[0]}-0"}}
            claim = typed(at(templates[name], "spec", dict))
        path = posixpath.normpath(at(mount, "mountPath", str))
        workload.mounts.append(Mount(path, volume, name, at(mount, "subPath", str), claim))


def _services(workload: Workload, services: list[Object]) -> None:
    for service in services:
        selector = at(service, "spec.selector", dict)
        if selector and all(workload.labels.get(key) == value for key, value in selector.items()):
            name = at(service, "metadata.name", str)
            workload.addresses.append(name)
            workload.ports += [at(port, "port", str) for port in mappings(service, "spec.ports")[:1]]
            if at(service, "spec.type", str) in ("LoadBalancer", "NodePort"):
                workload.warn(
                    f"Service {quotable(name)} is reached from outside the cluster; expose the gateway "
                    "for those clients before you replace it"
                )
