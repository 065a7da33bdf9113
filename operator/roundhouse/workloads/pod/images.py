"""Which image an engine runs in."""

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import EngineName
from roundhouse.api.errors import SpecError
from roundhouse.api.status import Reason
from roundhouse.engines.registry import ENGINES
from roundhouse.workloads.pod.accelerators import BUILT_IN, Hardware, hardware_named


def check_pair(name: EngineName, hardware: Hardware) -> None:
    """Whatever the image: an engine's flags are only known for the families that it lists."""
    if hardware.family not in ENGINES[name].images:
        others = ", ".join(other for other, engine in ENGINES.items() if hardware.family in engine.images)
        raise SpecError(
            Reason.UNSUPPORTED_ACCELERATOR,
            f"accelerator.type: {name} runs on {', '.join(ENGINES[name].images)}, not on {hardware.name}; "
            f"{hardware.name} runs {others}",
        )


def default_image(name: EngineName, variant: str | None, hardware: Hardware, config: ClusterConfig) -> str:
    if image := _chosen(name, variant, hardware, config):
        return image
    message = f"image: there is no default for this use of {name} on {hardware.name}; name one"
    raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, message)


def default_images(config: ClusterConfig) -> list[dict[str, str]]:
    profiles = [hardware_named(name, config) for name in dict.fromkeys([*BUILT_IN, *config.accelerators])]
    return [
        {"engine": name, "accelerator": hardware.name, "variant": variant or "", "image": image}
        for name, engine in ENGINES.items()
        for hardware in profiles
        for variant in (None, *engine.image_variants)
        if hardware.family in engine.images and (image := _chosen(name, variant, hardware, config))
    ]


def _chosen(name: EngineName, variant: str | None, hardware: Hardware, config: ClusterConfig) -> str | None:
    overrides, suffix = config.images.get(name, {}), f"-{variant}" if variant else ""
    # A profile that states its SDK has one image, so its own name is enough.
    keys = [hardware.name + suffix, *([hardware.name] if hardware.sdk else []), hardware.family + suffix]
    if override := next(filter(None, map(overrides.get, keys)), None):
        return override
    engine = ENGINES[name]
    image = (engine.image_variants[variant] if variant else engine.images).get(hardware.family)
    if image and config.image_registry:
        return f"{config.image_registry.rstrip('/')}/{image.partition('/')[2]}"
    return image
