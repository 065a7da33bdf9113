"""Accelerator profiles: the built-in ones, with the chart's `accelerators` merged over them."""

from dataclasses import dataclass, field, replace
from typing import Any

from roundhouse.api.base import EnvVar, did_you_mean
from roundhouse.api.config import ClusterConfig, Family, Profile
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.status import Reason


@dataclass(frozen=True)
class Hardware:
    """An accelerator profile with every field resolved: a built-in one, plus what the admin changed."""

    name: str
    family: Family
    resource: str | None = None
    """The extended resource that counts its devices."""
    device_class_name: str | None = None
    device_files: str | None = None
    """The path of a device file without its number, if the devices can be used without a device plugin."""
    sdk: tuple[int, ...] = ()
    needs_root: bool = False
    """Whether pods run as root, because the device files' group has another number on each node."""
    runtime_class_name: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Object] = field(default_factory=list)
    env: list[EnvVar] = field(default_factory=list)


def _built_in(family: Family, resource: str, **more: Any) -> Hardware:
    """Return a built-in profile that is named after its family and tolerates its devices' taint.

    `resource` is the extended resource that counts the devices, and `more` sets other fields of `Hardware`.
    """
    return Hardware(family, family, resource, tolerations=[_toleration(resource)], **more)


def _toleration(resource: str) -> Object:
    """Return the toleration for the taint that nodes with this extended resource usually have."""
    return {"key": resource, "operator": "Exists", "effect": "NoSchedule"}


BUILT_IN = {
    hardware.name: hardware
    for hardware in (
        # Without this, a CUDA image that asks for no GPU may be given all of the node's.
        Hardware("cpu", "cpu", env=[EnvVar(name="NVIDIA_VISIBLE_DEVICES", value="void")]),
        _built_in("nvidia", "nvidia.com/gpu"),
        _built_in("amd", "amd.com/gpu", needs_root=True),
        _built_in("gaudi", "habana.ai/gaudi", needs_root=True),
        _built_in("qaic", "qualcomm.com/qaic", needs_root=True, device_files="/dev/accel/accel"),
    )
}


def hardware_named(name: str, config: ClusterConfig) -> Hardware:
    """Return the accelerator profile of this name: a built-in profile, with the chart's changes applied.

    Raises a SpecError if the name is unknown, or if the profile has devices but is based on `cpu`.
    """
    profile = config.accelerators.get(name, Profile())
    base = BUILT_IN.get(profile.base or name)
    if base is None:
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"accelerator.type: {_why_unknown(name, config)}")
    if base.family == "cpu" and (profile.resource or profile.device_class_name):
        problem = f"the profile {name} has devices, so its base cannot be cpu"
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"accelerator.type: {problem}")
    if base.name != name:
        # What the admin changed in a built-in profile also holds for the profiles that are based on it.
        base = _apply_profile(base, config.accelerators.get(base.name, Profile()), base.name)
    return _apply_profile(base, profile, name)


def _why_unknown(name: str, config: ClusterConfig) -> str:
    """Return the message for an accelerator name that is unknown, or whose profile has no valid base."""
    if name in config.accelerators:
        return f"the profile {name} needs a base; set the chart's accelerators.{name}.base"
    names = sorted(BUILT_IN.keys() | config.accelerators.keys())
    suggestion = did_you_mean(name, names)
    return f"{name} is none of {', '.join(names)} (the chart's accelerators adds more){suggestion}"


def device_resources(config: ClusterConfig) -> set[str]:
    """Return the extended resources of all accelerator profiles, such as `nvidia.com/gpu`."""
    profiles: list[Hardware | Profile] = [*BUILT_IN.values(), *config.accelerators.values()]
    return {profile.resource for profile in profiles if profile.resource}


def _apply_profile(base: Hardware, profile: Profile, name: str) -> Hardware:
    """Return `base` with the fields that the admin's profile sets, under the given name."""
    tolerations = list(base.tolerations)
    if profile.resource and profile.resource != base.resource:
        tolerations.append(_toleration(profile.resource))
    tolerations += [toleration.dump() for toleration in profile.tolerations]
    return replace(
        base,
        name=name,
        resource=profile.resource or base.resource,
        device_class_name=profile.device_class_name or (None if profile.resource else base.device_class_name),
        sdk=tuple(map(int, profile.sdk.split("."))) if profile.sdk else base.sdk,
        runtime_class_name=profile.runtime_class_name or base.runtime_class_name,
        node_selector=base.node_selector | profile.node_selector,
        tolerations=tolerations,
        env=base.env + profile.env,
    )
