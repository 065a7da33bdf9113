"""How a pod gets its devices: from a device plugin, from DRA, or as plain files of one node."""

import re
from dataclasses import dataclass, field

from roundhouse.api.endpoint import Accelerator, Endpoint
from roundhouse.api.errors import SpecError
from roundhouse.api.names import DEVICE_LABEL_PREFIX, Object, child_name, digest
from roundhouse.api.status import Reason
from roundhouse.settings.values import Settings
from roundhouse.workloads.pod.accelerators import Hardware
from roundhouse.workloads.pod.storage import Volume

_CLAIM = "devices"
_FIRST_PORT = 64000
_NO_NODES_ADDRESS = "192.0.2.1"  # reserved for documentation, so nothing is published


@dataclass(frozen=True)
class Devices:
    limits: dict[str, str] = field(default_factory=dict)
    claims: list[Object] = field(default_factory=list)
    """For the container's `resources.claims`."""
    pod_fields: Object = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    volumes: list[Volume] = field(default_factory=list)
    ports: list[Object] = field(default_factory=list)
    templates: list[Object] = field(default_factory=list)
    """ResourceClaimTemplates for the endpoint to own."""

    @property
    def privileged(self) -> bool:
        """Mounting a device file does not give the right to open it."""
        return bool(self.volumes)


def devices_of(endpoint: Endpoint, hardware: Hardware, settings: Settings) -> Devices:
    count = settings.devices
    if endpoint.spec.accelerator.devices:
        if placing := sorted(endpoint.spec.pod_template.spec.keys() & {"affinity", "nodeName"}):
            problem = "would undo the rule that keeps two pods off one device; use accelerator.node"
            raise SpecError(Reason.INVALID_SPEC, f"podTemplate.spec.{placing[0]}: {problem}")
        return _files(endpoint.spec.accelerator, settings.device_ids)
    if count and hardware.device_class_name:
        return _claimed(endpoint.metadata.name, hardware.device_class_name, count)
    return Devices(limits={hardware.resource: str(count)} if count and hardware.resource else {})


def device_ids(accelerator: Accelerator, hardware: Hardware) -> tuple[int, ...]:
    """A privileged pod sees every device of the node, so the engine must be told which are its own."""
    if accelerator.devices and not hardware.device_files:
        message = f"accelerator.devices: {hardware.name} needs its device plugin; use accelerator.count"
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, message)
    ids = []
    for path in accelerator.devices:
        if not (match := re.fullmatch(rf"{hardware.device_files}(0|[1-9][0-9]{{0,2}})", path)):
            message = f"accelerator.devices: {path} is not of the form {hardware.device_files}N"
            raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, message)
        ids.append(int(match[1]))
    return tuple(ids)


def _files(accelerator: Accelerator, ids: tuple[int, ...]) -> Devices:
    names = {path: path.removeprefix("/dev/").replace("/", "-") for path in accelerator.devices}
    labels = {DEVICE_LABEL_PREFIX + name: "held" for name in names.values()}
    # The scheduler keeps two pods with one of these labels off the same node, in whatever namespaces.
    exclusive = [
        {
            "labelSelector": {"matchLabels": {key: value}},
            "namespaceSelector": {},
            "topologyKey": "kubernetes.io/hostname",
        }
        for key, value in labels.items()
    ]
    # Not nodeName, which would bypass the scheduler and with it that rule.
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [accelerator.node]}]}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}},
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": exclusive},
    }
    volumes = [
        Volume(name, path, {"hostPath": {"path": path, "type": "CharDevice"}}) for path, name in names.items()
    ]
    # When a holder goes, the scheduler retries a waiting pod at once only if the holder matched all of its
    # rules, else after five minutes. A shared host port always wakes it.
    ports = [
        {"containerPort": port, "hostPort": port, "hostIP": _NO_NODES_ADDRESS, "protocol": "UDP"}
        for port in (_FIRST_PORT + number for number in ids)
    ]
    return Devices(pod_fields={"affinity": affinity}, labels=labels, volumes=volumes, ports=ports)


def _claimed(endpoint: str, device_class: str, count: int) -> Devices:
    name = child_name(endpoint, digest(f"{device_class} {count}"))  # a template cannot be edited
    exactly = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": count}
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": {"devices": {"requests": [{"name": _CLAIM, "exactly": exactly}]}}},
    }
    pod_fields = {"resourceClaims": [{"name": _CLAIM, "resourceClaimTemplateName": name}]}
    return Devices(claims=[{"name": _CLAIM}], pod_fields=pod_fields, templates=[template])
