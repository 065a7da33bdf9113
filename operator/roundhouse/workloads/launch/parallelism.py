"""The number of devices and the parallel sizes imply and limit each other."""

import math
from collections.abc import Mapping
from typing import Any

from roundhouse.api.endpoint import Accelerator
from roundhouse.api.errors import SpecError
from roundhouse.api.status import Reason
from roundhouse.settings.values import Settings, Verdict, invalid
from roundhouse.workloads.pod.accelerators import Hardware

_SIZES = ("tensor_parallel", "pipeline_parallel", "data_parallel", "context_parallel")


def device_count(accelerator: Accelerator, hardware: Hardware, wanted: Mapping[str, Any]) -> int:
    asked = len(accelerator.devices) or accelerator.count
    if hardware.family != "cpu":
        return asked or _shards(wanted)
    if asked:
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"accelerator.count: {hardware.name} has no devices")
    return 0


def default_sizes(devices: int, wanted: Mapping[str, Any]) -> dict[str, int]:
    """Unless told otherwise, each layer is split over the devices that other settings leave."""
    share = devices // _shards(wanted)
    return {"tensor_parallel": share} if share > 1 else {}


def group_sizes(
    accelerator: Accelerator, hardware: Hardware, wanted: Mapping[str, Any], pods: int
) -> tuple[int, dict[str, int]]:
    """For pods that share the work equally: the devices of each, and the sizes that nobody gave.

    By default a layer is split within one pod, whose links are fast, and each pod is one stage.
    """
    stages = {"pipeline_parallel": wanted.get("pipeline_parallel") or pods}
    in_each = math.ceil(_shards({**wanted, **stages}) / pods)
    devices = device_count(accelerator, hardware, {"tensor_parallel": in_each})
    given = _shards(wanted)
    rest = max(1, (devices * pods or math.lcm(given, pods)) // given)
    if wanted.get("tensor_parallel"):
        return devices, {"pipeline_parallel": rest}
    if wanted.get("pipeline_parallel") or rest % pods:
        return devices, {"tensor_parallel": rest}
    return devices, {"tensor_parallel": rest // pods, "pipeline_parallel": pods}


def uneven_shards(settings: Settings, pods: int) -> dict[str, Verdict]:
    shards, devices = _shards(vars(settings)), settings.devices
    if shards == devices * pods or not (devices or shards % pods):
        return {}
    have = f"hold {devices * pods} devices" if devices else "cannot share them equally"
    note = (
        f"the parallel sizes multiply to {shards} shards, but the {pods} pods {have}; "
        f"leave them out, which gives tensorParallel {devices or 1} and pipelineParallel {pods}"
    )
    return dict.fromkeys(_SIZES, invalid(note))


def too_many_shards(settings: Settings) -> dict[str, Verdict]:
    shards = _shards(vars(settings))
    if not 0 < settings.devices < shards:
        return {}
    note = f"needs {shards} devices, but accelerator gives {settings.devices}; raise count, or leave it out"
    return {key: invalid(note) for key in _SIZES if (getattr(settings, key) or 1) > 1}


def idle_devices(settings: Settings) -> list[str]:
    shards = _shards(vars(settings))
    if shards >= settings.devices:
        return []
    return [f"accelerator: each pod holds {settings.devices} devices, but the settings ask for {shards}"]


def _shards(sizes: Mapping[str, Any]) -> int:
    return math.prod(sizes.get(key) or 1 for key in _SIZES)
