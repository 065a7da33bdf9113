"""How a pod gets its devices: from a device plugin, from DRA, as plain files of one node, or from a pool."""

import re
from dataclasses import dataclass, field

from roundhouse.api.endpoint import Accelerator, Endpoint
from roundhouse.api.errors import SpecError
from roundhouse.api.names import DEVICE_LABEL_PREFIX, Object, child_name, digest
from roundhouse.api.status import Reason
from roundhouse.settings.values import Settings
from roundhouse.workloads.pod.accelerators import Hardware
from roundhouse.workloads.pod.storage import Volume

_CLAIM_NAME = "devices"
_FIRST_HOST_PORT = 64000  # a pod that uses device file N reserves this port plus N; see _device_files
_UNUSED_ADDRESS = "192.0.2.1"  # reserved for documentation, so nothing is published


@dataclass(frozen=True)
class Devices:
    """What must be added to a pod for it to get its devices."""

    limits: dict[str, str] = field(default_factory=dict)
    """For the container's `resources.limits`."""
    claims: list[Object] = field(default_factory=list)
    """For the container's `resources.claims`."""
    pod_fields: Object = field(default_factory=dict)
    """For the pod's spec."""
    labels: dict[str, str] = field(default_factory=dict)
    volumes: list[Volume] = field(default_factory=list)
    ports: list[Object] = field(default_factory=list)
    claim_templates: list[Object] = field(default_factory=list)
    """The ResourceClaimTemplates that are made for the endpoint."""

    @property
    def privileged(self) -> bool:
        """Whether the container must be privileged: mounting a device file gives no right to open it."""
        return bool(self.volumes)


def build_devices(endpoint: Endpoint, hardware: Hardware, settings: Settings) -> Devices:
    """Return what must be added to a pod for it to get its devices.

    If `accelerator.devices` names device files, those are mounted. Otherwise the pod gets a Dynamic Resource
    Allocation claim if the profile has a device class, or else a resource limit for the device plugin. A pod
    that a pool with sharing binds requests nothing.
    """
    if settings.is_bound:
        return Devices()
    count = settings.devices
    if endpoint.spec.accelerator.devices:
        if placement_fields := sorted(endpoint.spec.pod_template.spec.keys() & {"affinity", "nodeName"}):
            problem = "would undo the rule that keeps two pods off one device; use accelerator.node"
            raise SpecError(Reason.INVALID_SPEC, f"podTemplate.spec.{placement_fields[0]}: {problem}")
        return _device_files(endpoint.spec.accelerator, settings.device_ids)
    if count and hardware.device_class_name:
        return _dra_claim(endpoint.metadata.name, hardware.device_class_name, count)
    return Devices(limits={hardware.resource: str(count)} if count and hardware.resource else {})


def device_ids(accelerator: Accelerator, hardware: Hardware) -> tuple[int, ...]:
    """Return the numbers of the device files that `accelerator.devices` names.

    A privileged pod sees every device of the node, so the engine must be told which are its own.
    """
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


def _device_files(accelerator: Accelerator, ids: tuple[int, ...]) -> Devices:
    """Return the mounts and scheduling rules of a pod that uses `accelerator.devices` on `accelerator.node`.

    The rules keep two pods that name the same device file off the same node. `ids` are the devices' numbers.
    """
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
    # Use affinity and not nodeName, which would bypass the scheduler and so the rule above.
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [accelerator.node]}]}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}},
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": exclusive},
    }
    volumes = [
        Volume(name, path, {"hostPath": {"path": path, "type": "CharDevice"}}) for path, name in names.items()
    ]
    # When a pod frees a device, the scheduler retries a waiting pod at once only if the first pod matched all
    # of the waiting pod's rules, and otherwise after five minutes. Freeing a host port always makes it retry.
    ports = [
        {"containerPort": port, "hostPort": port, "hostIP": _UNUSED_ADDRESS, "protocol": "UDP"}
        for port in (_FIRST_HOST_PORT + number for number in ids)
    ]
    return Devices(pod_fields={"affinity": affinity}, labels=labels, volumes=volumes, ports=ports)


def _dra_claim(endpoint: str, device_class: str, count: int) -> Devices:
    """Return a Dynamic Resource Allocation claim for `count` devices, with its ResourceClaimTemplate.

    `endpoint` is the endpoint's name.
    """
    # A ResourceClaimTemplate cannot be edited, so each content gets a name of its own.
    name = child_name(endpoint, digest(f"{device_class} {count}"))
    exactly = {"deviceClassName": device_class, "allocationMode": "ExactCount", "count": count}
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": {"devices": {"requests": [{"name": _CLAIM_NAME, "exactly": exactly}]}}},
    }
    pod_fields = {"resourceClaims": [{"name": _CLAIM_NAME, "resourceClaimTemplateName": name}]}
    return Devices(claims=[{"name": _CLAIM_NAME}], pod_fields=pod_fields, claim_templates=[template])
