"""Accelerator profiles: the built-in ones, with the admin's laid over them."""

from dataclasses import dataclass, field, replace
from typing import Any

from roundhouse.api.base import EnvVar, did_you_mean
from roundhouse.api.config import ClusterConfig, Family, Profile
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.status import Reason


@dataclass(frozen=True)
class Hardware:
    name: str
    family: Family
    resource: str | None = None
    """The extended resource that counts its devices."""
    device_class_name: str | None = None
    device_files: str | None = None
    """How its device files begin, where they can be used without a device plugin."""
    sdk: tuple[int, ...] = ()
    needs_root: bool = False
    """Its device files belong to root and a group whose number differs between nodes."""
    runtime_class_name: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Object] = field(default_factory=list)
    env: list[EnvVar] = field(default_factory=list)


def _devices(family: Family, resource: str, **more: Any) -> Hardware:
    return Hardware(family, family, resource, tolerations=[_toleration(resource)], **more)


def _toleration(resource: str) -> Object:
    return {"key": resource, "operator": "Exists", "effect": "NoSchedule"}


BUILT_IN = {
    hardware.name: hardware
    for hardware in (
        # Without this, a CUDA image that asks for no GPU may be given all of the node's.
        Hardware("cpu", "cpu", env=[EnvVar(name="NVIDIA_VISIBLE_DEVICES", value="void")]),
        _devices("nvidia", "nvidia.com/gpu"),
        _devices("amd", "amd.com/gpu", needs_root=True),
        _devices("gaudi", "habana.ai/gaudi", needs_root=True),
        _devices("qaic", "qualcomm.com/qaic", needs_root=True, device_files="/dev/accel/accel"),
    )
}


def hardware_named(name: str, config: ClusterConfig) -> Hardware:
    profile = config.accelerators.get(name, Profile())
    base = BUILT_IN.get(profile.base or name)
    if base is None:
        names = sorted(BUILT_IN.keys() | config.accelerators.keys())
        problem = (
            f"the profile {name} needs a base; set the chart's accelerators.{name}.base"
            if name in config.accelerators
            else f"{name} is none of {', '.join(names)} (the chart's accelerators adds more)"
            + did_you_mean(name, names)
        )
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"accelerator.type: {problem}")
    if base.family == "cpu" and (profile.resource or profile.device_class_name):
        problem = f"the profile {name} has devices, so its base cannot be cpu"
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"accelerator.type: {problem}")
    if base.name != name:
        base = _with(base, config.accelerators.get(base.name, Profile()), base.name)
    return _with(base, profile, name)


def device_resources(config: ClusterConfig) -> set[str]:
    profiles: list[Hardware | Profile] = [*BUILT_IN.values(), *config.accelerators.values()]
    return {profile.resource for profile in profiles if profile.resource}


def _with(base: Hardware, profile: Profile, name: str) -> Hardware:
    own = [_toleration(profile.resource)] if profile.resource and profile.resource != base.resource else []
    return replace(
        base,
        name=name,
        resource=profile.resource or base.resource,
        device_class_name=profile.device_class_name or (None if profile.resource else base.device_class_name),
        sdk=tuple(map(int, profile.sdk.split("."))) if profile.sdk else base.sdk,
        runtime_class_name=profile.runtime_class_name or base.runtime_class_name,
        node_selector=base.node_selector | profile.node_selector,
        tolerations=[*base.tolerations, *own, *(toleration.dump() for toleration in profile.tolerations)],
        env=base.env + profile.env,
    )
