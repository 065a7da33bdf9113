"""Reads the TGI servers in Deployments, StatefulSets and Pods, with the file's ConfigMaps and Services."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.importers.data import expect_type, mappings_at, value_at, whole_number, with_native_types
from roundhouse.importers.expansion import ShellScope, mark_unknown
from roundhouse.importers.server import Mount, Server, for_message, select_tgi_servers
from roundhouse.settings.environment import MAX_VARIABLES

_KINDS_WITH_PODS = ("Deployment", "StatefulSet", "DeploymentConfig", "Pod")
# The fields of a PodSpec that the endpoint keeps.
_KEPT_POD_FIELDS = (
    *("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints", "nodeName", "schedulerName"),
    *("priorityClassName", "runtimeClassName", "serviceAccountName", "imagePullSecrets", "hostAliases"),
)
_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")


def read_objects(documents: list[Any], scope: ShellScope) -> list[Server]:
    """Return the TGI servers among the containers of Kubernetes objects."""
    objects = list(_flatten(documents))
    candidates = []
    # The object and the container that each candidate was read from, by the candidate's id().
    origins: dict[int, tuple[Object, Object]] = {}
    for item in objects:
        # An object with an owner, such as a Deployment's Pod, would only repeat its owner.
        if item.get("kind") in _KINDS_WITH_PODS and not value_at(item, "metadata.ownerReferences", list):
            config_maps = {
                value_at(each, "metadata.name", str): value_at(each, "data", dict)
                for each in _in_same_namespace(item, objects, "ConfigMap", scope)
            }
            for container in mappings_at(_pod_template(item), "spec.containers"):
                candidate = _read_candidate(container, config_maps, scope)
                candidates.append(candidate)
                origins[id(candidate)] = item, container
    servers = select_tgi_servers(candidates)
    for server in servers:
        item, container = origins[id(server)]
        _read_pod(server, item, container)
        _read_mounts(server, item, container)
        _read_services(server, _in_same_namespace(item, objects, "Service", scope))
    return servers


def _flatten(documents: list[Any]) -> Iterator[Object]:
    """Yield the objects in the documents, including those inside arrays and List objects."""
    for document in documents:
        if isinstance(document, list):
            yield from _flatten(document)
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            yield from _flatten(value_at(document, "items", list))
        elif isinstance(document, dict):
            yield document


def _pod_template(item: Object) -> Object:
    """Return an object's pod template. A Pod is its own template."""
    return item if item["kind"] == "Pod" else value_at(item, "spec.template", dict)


def _in_same_namespace(item: Object, objects: list[Object], kind: str, scope: ShellScope) -> list[Object]:
    """Return the objects of this kind in the namespace of `item`. A missing namespace matches any."""
    scope.count_expansion(" " * len(objects))  # limits the work on a file with very many objects
    namespace = value_at(item, "metadata.namespace", str)
    return [
        each
        for each in objects
        if each.get("kind") == kind
        and (not namespace or value_at(each, "metadata.namespace", str) in ("", namespace))
    ]


def _read_candidate(container: Object, config_maps: Mapping[str, Object], scope: ShellScope) -> Server:
    """Return a Server with only the container's image, command and variables, which show whether it is TGI.

    `config_maps` holds the data of the file's ConfigMaps by name. Their values are copied into the variables,
    while references to any other ConfigMap or Secret stay references.
    """
    server = Server(image=value_at(container, "image", str), shell_secrets=scope.secret_values())
    inlined = set()
    for source in mappings_at(container, "envFrom"):
        name = value_at(source, "configMapRef.name", str)
        if name not in config_maps:
            server.env_from.append(with_native_types(source))
            continue
        inlined.add(name)
        for key, value in config_maps[name].items():
            text = scope.count_expansion(expect_type(value, str, "a ConfigMap's value"))
            server.variables[value_at(source, "prefix", str) + key] = text
    for entry in mappings_at(container, "env"):
        name = value_at(entry, "name", str)
        source_name = value_at(entry, "valueFrom.configMapKeyRef.name", str)
        key = value_at(entry, "valueFrom.configMapKeyRef.key", str)
        if key in config_maps.get(source_name, ()):
            inlined.add(source_name)
            server.variables[name] = expect_type(config_maps[source_name][key], str, "a ConfigMap's value")
        elif entry.get("valueFrom"):
            server.variables[name] = with_native_types(value_at(entry, "valueFrom", dict))
        else:
            server.variables[name] = _expand_references(value_at(entry, "value", str), server, scope)
        if len(server.variables) > MAX_VARIABLES:
            raise InputError(f"more than the limit of {MAX_VARIABLES:,} variables")
    words = value_at(container, "command", list) + value_at(container, "args", list)
    server.command = [
        _expand_references(expect_type(word, str, "each argument"), server, scope) for word in words
    ]
    for name in sorted(inlined):
        server.note(f"the values of ConfigMap {for_message(name)} are copied into env")
    return server


def _expand_references(text: str, server: Server, scope: ShellScope) -> str:
    """Expand `$(NAME)` and `$$` as Kubernetes does, from the variables that the server has so far."""

    def value_of(reference: re.Match[str]) -> str:
        """Return the text that replaces one `$(NAME)` or `$$`."""
        if (name := reference[1]) is None:
            return "$"
        value = server.variables.get(name)
        if isinstance(value, str):
            return scope.count_expansion(value)
        # A variable with a valueFrom is known only in the cluster.
        return mark_unknown(name) if value else scope.value_or_mark(name)

    return _REFERENCE.sub(value_of, text)


def _read_pod(server: Server, item: Object, container: Object) -> None:
    """Copy the name, replicas, placement and resources into `server`.

    `item` is the Deployment, StatefulSet or Pod, and `container` is its TGI container.
    """
    template = _pod_template(item)
    pod = value_at(template, "spec", dict)
    server.names = [value_at(item, "metadata.name", str)]
    server.namespace = value_at(item, "metadata.namespace", str) or None
    server.labels = value_at(template, "metadata.labels", dict)
    server.replicas = whole_number(value_at(item, "spec.replicas", str) or "1", "replicas")
    server.pod_spec = {field: with_native_types(pod[field]) for field in _KEPT_POD_FIELDS if pod.get(field)}
    if selector := value_at(pod, "nodeSelector", dict):  # its values must stay strings, even unquoted
        server.pod_spec["nodeSelector"] = {
            key: expect_type(each, str, "nodeSelector") for key, each in selector.items()
        }
    for kind in ("requests", "limits"):
        amounts = value_at(container, f"resources.{kind}", dict)
        server.resources[kind] = {
            name: expect_type(each, str, "a resource") for name, each in amounts.items()
        }
    _report_dropped_fields(server, template, container)


def _report_dropped_fields(server: Server, template: Object, container: Object) -> None:
    """Tell the user which parts of the old pod the endpoint does not keep."""
    pod = value_at(template, "spec", dict)
    dropped = {
        "probes": any(field.endswith("Probe") for field in container),
        "securityContext": pod.get("securityContext") or container.get("securityContext"),
        "the pod's annotations": value_at(template, "metadata.annotations", dict),
        "terminationGracePeriodSeconds": pod.get("terminationGracePeriodSeconds") not in (None, "30"),
        "lifecycle": container.get("lifecycle"),
        "hostNetwork": pod.get("hostNetwork"),
        "hostIPC": pod.get("hostIPC"),
    }
    if fields := [name for name, value in dropped.items() if value]:
        server.note(f"not carried over: {', '.join(fields)}; podTemplate takes what you still need")
    others = [
        each
        for each in mappings_at(pod, "initContainers") + mappings_at(pod, "containers")
        if each != container
    ]
    if others:
        names = ", ".join(for_message(value_at(each, "name", str)) for each in others)
        server.warn(f"its other containers are not carried over: {names}; podTemplate can add them")
    if pod.get("resourceClaims"):
        server.format_names_gpus = False
        server.warn("resourceClaims are not carried over; use an accelerator profile with deviceClassName")


def _read_mounts(server: Server, item: Object, container: Object) -> None:
    """Add the container's volume mounts to `server`, each with its volume.

    `item` is the Deployment, StatefulSet or Pod that holds the container and defines the volumes.
    """
    volumes = {value_at(each, "name", str): each for each in mappings_at(_pod_template(item), "spec.volumes")}
    claim_templates = {
        value_at(each, "metadata.name", str): each for each in mappings_at(item, "spec.volumeClaimTemplates")
    }
    for mount in mappings_at(container, "volumeMounts"):
        name = value_at(mount, "name", str)
        volume = {
            key: value for key, value in with_native_types(volumes.get(name, {})).items() if key != "name"
        }
        claim = (
            value_at(volume, "ephemeral.volumeClaimTemplate.spec", dict) if volume.get("ephemeral") else None
        )
        if name in claim_templates:  # name the claim that the StatefulSet made for its first pod
            volume = {"persistentVolumeClaim": {"claimName": f"{name}-{server.names[0]}-0"}}
            claim = with_native_types(value_at(claim_templates[name], "spec", dict))
        path = posixpath.normpath(value_at(mount, "mountPath", str))
        server.mounts.append(
            Mount(path, volume, origin=name, sub_path=value_at(mount, "subPath", str), claim=claim)
        )


def _read_services(server: Server, services: list[Object]) -> None:
    """Record the names and ports of the Services that select the server's pods."""
    for service in services:
        selector = value_at(service, "spec.selector", dict)
        if selector and all(server.labels.get(key) == value for key, value in selector.items()):
            name = value_at(service, "metadata.name", str)
            server.service_names.append(name)
            server.ports += [value_at(port, "port", str) for port in mappings_at(service, "spec.ports")[:1]]
            if value_at(service, "spec.type", str) in ("LoadBalancer", "NodePort"):
                server.warn(
                    f"Service {for_message(name)} is reached from outside the cluster; expose the gateway "
                    "for those clients before you replace it"
                )
