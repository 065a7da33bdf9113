"""Where an engine put a model's layers and weights, as `Engine.parse_placement` reports it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerShare:
    """The part of a model that one processor holds."""

    layers: int
    mebibytes: int
    """The size of the weights."""


@dataclass(frozen=True)
class DeviceShare(LayerShare):
    """The part of a model that one device holds."""

    device: str
    """The engine's name for the device, such as `CUDA0`."""
    host: str
    """The name of the worker pod that has the device. Empty for a device of the head."""


@dataclass(frozen=True)
class LayerPlacement:
    """How one replica's model is divided between the head's CPU and the devices."""

    layers: int
    """The total. The output layer counts as one."""
    cpu: LayerShare
    """What stays on the head's CPU. The input embeddings always do."""
    devices: list[DeviceShare]
