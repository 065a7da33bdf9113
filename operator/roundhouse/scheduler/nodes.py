"""What the planner needs from Kubernetes' nodes, pods and volumes. Each function takes them slim or whole."""

from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from math import ceil

from roundhouse.api.names import Object
from roundhouse.scheduler.inputs import Node

_BARRING_EFFECTS = ("NoSchedule", "NoExecute")
_SCALES = {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)} | {
    f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)
}


def slim_node(node: Object) -> Object:
    spec, status = node.get("spec", {}), node.get("status", {})
    return {
        "metadata": _only(node["metadata"], "name", "resourceVersion", "labels"),
        "spec": _only(spec, "unschedulable")
        | {"taints": [_only(taint, "key", "value", "effect") for taint in spec.get("taints") or ()]},
        "status": {
            "capacity": _extended(status.get("capacity")),
            "allocatable": _extended(status.get("allocatable")),
            "conditions": [
                _only(each, "type", "status")
                for each in status.get("conditions") or ()
                if each["type"] == "Ready"
            ],
        },
    }


def slim_pod(pod: Object) -> Object:
    """A pod that holds no device is its name alone, so that nothing it does is news."""
    metadata = _only(pod["metadata"], "name", "namespace", "resourceVersion")
    spec = pod.get("spec", {})
    containers = [*spec.get("containers", ()), *(spec.get("initContainers") or ())]
    resources = {name for container in containers for name in _extended(_asked(container))}
    held = {name: str(devices) for name in sorted(resources) if (devices := devices_held(pod, name))}
    if not held:
        return {"metadata": metadata}
    return {
        "metadata": metadata | _only(pod["metadata"], "labels"),
        "spec": _only(spec, "nodeName") | {"containers": [{"resources": {"requests": held}}]},
    }


def slim_volume(volume: Object) -> Object:
    spec = volume.get("spec", {})
    return {
        "metadata": _only(volume["metadata"], "name", "resourceVersion"),
        "spec": _only(spec, "nodeAffinity")
        | {"claimRef": _only(spec.get("claimRef") or {}, "name", "namespace")},
    }


def devices_held(pod: Object, resource: str) -> int:
    """The scheduler's sum: an init container runs beside only the sidecars that come before it."""
    if pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return 0
    spec = pod.get("spec", {})
    sidecars = peak = 0
    for container in spec.get("initContainers") or ():
        devices = _count(_asked(container).get(resource, 0))
        peak = max(peak, sidecars + devices)
        if container.get("restartPolicy") == "Always":
            sidecars += devices
    return max(
        peak, sidecars + sum(_count(_asked(each).get(resource, 0)) for each in spec.get("containers", ()))
    )


def nodes_of(
    pool_selector: Mapping[str, str], resource: str, nodes: Iterable[Object], foreign_pods: Iterable[Object]
) -> list[Node]:
    foreign: Counter[str] = Counter()
    for pod in foreign_pods:
        if name := pod.get("spec", {}).get("nodeName"):
            foreign[name] += devices_held(pod, resource)
    found = []
    for node in nodes:
        name, status = node["metadata"]["name"], node.get("status", {})
        healthy = _count(status.get("allocatable", {}).get(resource, 0))
        # While a device plugin restarts none is allocatable. That closes the node, and stops no model.
        devices = healthy or _count(status.get("capacity", {}).get(resource, 0))
        if devices and _has_labels(node, pool_selector):
            found.append(Node(name, devices, foreign[name], is_open=bool(healthy) and _is_open(node)))
    return sorted(found, key=lambda each: each.name)


def usable_nodes(pod_spec: Object, nodes: Iterable[Object], volumes: Iterable[Object]) -> frozenset[str]:
    """`volumes` are bound to claims in the pod's namespace. Those that it does not mount are ignored."""
    claims = {
        volume["persistentVolumeClaim"].get("claimName")
        for volume in pod_spec.get("volumes") or ()
        if volume.get("persistentVolumeClaim")
    }
    affinity = (pod_spec.get("affinity") or {}).get("nodeAffinity") or {}
    selectors = [affinity.get("requiredDuringSchedulingIgnoredDuringExecution")] + [
        volume["spec"].get("nodeAffinity", {}).get("required")
        for volume in volumes
        if volume["spec"].get("claimRef", {}).get("name") in claims
    ]
    return frozenset(
        node["metadata"]["name"]
        for node in nodes
        if _has_labels(node, pod_spec.get("nodeSelector") or {})
        and all(_is_selected(node, selector) for selector in selectors if selector is not None)
        and all(_is_tolerated(taint, pod_spec.get("tolerations") or ()) for taint in _taints(node))
    )


def _only(source: Object, *keys: str) -> Object:
    return {key: source[key] for key in keys if key in source}


def _extended(resources: Object | None) -> Object:
    """A device's resource always has a domain."""
    return {name: amount for name, amount in (resources or {}).items() if "/" in name}


def _asked(container: Object) -> Object:
    resources = container.get("resources") or {}
    return {**(resources.get("limits") or {}), **(resources.get("requests") or {})}


def _count(quantity: int | str) -> int:
    """The API server writes 1000 devices as `1k`."""
    text = str(quantity)
    number = text.rstrip("imkKMGTPE")
    unit = text[len(number) :]
    return ceil(Decimal(number) / 1000 if unit == "m" else Decimal(number) * _SCALES.get(unit, 1))


def _taints(node: Object) -> list[Object]:
    return [
        taint for taint in node.get("spec", {}).get("taints") or () if taint["effect"] in _BARRING_EFFECTS
    ]


def _is_open(node: Object) -> bool:
    conditions = node.get("status", {}).get("conditions") or ()
    return (
        any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
        and not node.get("spec", {}).get("unschedulable")
        and not any(_is_passing(taint) for taint in _taints(node))
    )


def _is_passing(taint: Object) -> bool:
    """Kubernetes' own taints tell of a node's state, such as disk pressure, and not of whom it is for."""
    return bool(taint["key"].startswith("node.kubernetes.io/"))


def _is_tolerated(taint: Object, tolerations: Iterable[Object]) -> bool:
    return _is_passing(taint) or any(
        each.get("effect") in (None, "", taint["effect"])
        and each.get("key") in (None, "", taint["key"])
        and (each.get("operator") == "Exists" or (each.get("value") or "") == (taint.get("value") or ""))
        for each in tolerations
    )


def _has_labels(node: Object, labels: Mapping[str, str]) -> bool:
    return bool(labels.items() <= node["metadata"].get("labels", {}).items())


def _is_selected(node: Object, selector: Object) -> bool:
    labels, fields = node["metadata"].get("labels", {}), {"metadata.name": node["metadata"]["name"]}
    for term in selector.get("nodeSelectorTerms") or ():
        met = [_meets(labels, each) for each in term.get("matchExpressions") or ()]
        met += [_meets(fields, each) for each in term.get("matchFields") or ()]
        # An empty term selects no node.
        if met and all(met):
            return True
    return False


def _meets(labels: Mapping[str, str], requirement: Object) -> bool:
    value, values = labels.get(requirement.get("key", "")), requirement.get("values") or []
    match requirement.get("operator"):
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator:
            try:
                (bound,) = values
                difference = int(value or "") - int(bound)
            except ValueError:
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False
