"""How a pod gets devices that it does not request, in a pool with sharing.

The operator writes the devices' UUIDs into the pod's annotations as it lifts the scheduling gate. The
downward API puts them in NVIDIA_VISIBLE_DEVICES, and NVIDIA's runtime adds those devices to the container.
"""

from dataclasses import dataclass

from roundhouse.api.names import (
    DEVICE_IDS_ANNOTATION,
    DEVICE_MEMORY_ANNOTATION,
    GROUP,
    SHARE_ANNOTATION,
    Object,
)
from roundhouse.settings.environment import DEVICE_MEMORY_VARIABLE, SHARE_VARIABLE

DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"

NO_DEVICES_ENV = {"name": DEVICES_VARIABLE, "value": "void"}
"""The `env` entry that keeps all devices from a container. CUDA images set the variable to `all`."""

_REQUESTED_DEVICES_ANNOTATION = f"{GROUP}/requested-devices"
_REQUESTED_SHARE_ANNOTATION = f"{GROUP}/requested-share"
_ANNOTATION_BY_VARIABLE = {
    DEVICES_VARIABLE: DEVICE_IDS_ANNOTATION,
    DEVICE_MEMORY_VARIABLE: DEVICE_MEMORY_ANNOTATION,
    SHARE_VARIABLE: SHARE_ANNOTATION,
}


@dataclass(frozen=True)
class DeviceRequest:
    """What a pod asks of its pool, in place of a resource request."""

    devices: int
    share: int | None
    """The bytes of one device, or None for whole devices."""


@dataclass(frozen=True)
class Binding:
    """The devices that a pool gives to one pod."""

    device_ids: tuple[str, ...]
    """The devices' UUIDs."""
    device_memory: int
    """The whole memory of one of the devices, in bytes, as the device reports it."""
    share: int
    """The bytes that the pod may use on each of the devices."""


def request_annotations(request: DeviceRequest) -> dict[str, str]:
    """Return the annotations with which a pod template states what it asks of its pool."""
    annotations = {_REQUESTED_DEVICES_ANNOTATION: str(request.devices)}
    if request.share is not None:
        annotations[_REQUESTED_SHARE_ANNOTATION] = str(request.share)
    return annotations


def device_request_of(pod: Object) -> DeviceRequest | None:
    """Return what a pod or pod template asks of its pool, or None if no pool binds the pod."""
    annotations = pod["metadata"].get("annotations") or {}
    devices = annotations.get(_REQUESTED_DEVICES_ANNOTATION, "")
    share = annotations.get(_REQUESTED_SHARE_ANNOTATION, "")
    if not devices.isdecimal():
        return None
    return DeviceRequest(int(devices), int(share) if share.isdecimal() else None)


def binding_annotations(binding: Binding) -> dict[str, str]:
    """Return the pod annotations that give the binding to each container that has `binding_env`."""
    return {
        DEVICE_IDS_ANNOTATION: ",".join(binding.device_ids),
        DEVICE_MEMORY_ANNOTATION: str(binding.device_memory),
        SHARE_ANNOTATION: str(binding.share),
    }


def binding_of(pod: Object) -> Binding | None:
    """Return the binding in a pod's annotations, or None if the pod has no complete binding."""
    annotations = pod["metadata"].get("annotations") or {}
    device_ids = annotations.get(DEVICE_IDS_ANNOTATION, "")
    device_memory = annotations.get(DEVICE_MEMORY_ANNOTATION, "")
    share = annotations.get(SHARE_ANNOTATION, "")
    if not (device_ids and device_memory.isdecimal() and share.isdecimal()):
        return None
    return Binding(tuple(device_ids.split(",")), int(device_memory), int(share))


def binding_env() -> list[Object]:
    """Return the `env` entries that give a container its pod's devices, their memory and the share.

    In a pod without a binding the variables are empty, and the runtime then adds no device.
    """
    return [
        {
            "name": variable,
            "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}']"}},
        }
        for variable, key in _ANNOTATION_BY_VARIABLE.items()
    ]
