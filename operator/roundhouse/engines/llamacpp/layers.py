"""Where llama.cpp put a model's layers and weights, read from the log of a head."""

import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from roundhouse.engines.placement import DeviceShare, LayerPlacement, LayerShare

# To see what fits, llama.cpp first does a dry run of the load, which a high verbosity logs like the real one.
_DRY_RUN_START = "getting device memory data"
_DRY_RUN_END = "fitting params to free memory took"
# head.sh logs these two lines.
_WORKER = re.compile(r"^roundhouse: worker (\S+) is at (\S+)$", re.MULTILINE)
_GIVEN_SPLIT = re.compile(r"^roundhouse: the split is (.*)$", re.MULTILINE)

_NUMBER = re.compile(r"\d*\.?\d+(?:e[-+]?\d{1,2})?")
_DEVICE = re.compile(r"using device (\w+) \((.{0,200}?)\) \(.{0,200}?\) - (\d+) MiB free")
_FITTED = re.compile(r" - (\w+) \(.{0,200}?\) *: +(\d+) layers")
_OFFLOADED = re.compile(r"offloaded (\d{1,4})/(\d{1,4}) layers")
_BUFFER = re.compile(r" (\w+)(?:\[(\S+)\])? model buffer size = +(\d+\.\d+) MiB")

_CPU = ""  # stands for the CPU among the names of devices


class _Device(NamedTuple):
    """A device as llama.cpp lists it before it loads a model."""

    name: str
    description: str
    """For a worker's device, this is the worker's address."""
    free_mebibytes: str


def parse_placement(log: str) -> LayerPlacement | None:
    """Return how many layers and MiB of weights llama.cpp put on each device and on the CPU.

    `log` is the start of a head pod's log. Returns None if the log does not say, as when the log is cut short
    or the verbosity is too low.
    """
    start = log.find(_DRY_RUN_END) if _DRY_RUN_START in log else 0
    offloaded = _OFFLOADED.search(log, start) if start >= 0 else None
    if not offloaded:
        return None
    devices = [_Device(*groups) for groups in _DEVICE.findall(log, start, offloaded.start())]
    if not devices:
        return None
    before_load = log[: offloaded.start()]
    on_devices, total = map(int, offloaded.groups())

    # Only the verbosity that also logs prompts names each layer's device, so this repeats llama.cpp's choice.
    layers = _layers_by_device(on_devices, _device_shares(before_load, devices))
    weights = _weights_by_device(log[offloaded.end() :], devices)
    hosts = {address: host for host, address in _WORKER.findall(before_load)}
    return LayerPlacement(
        layers=total,
        cpu=LayerShare(total - on_devices, round(weights.get(_CPU, 0))),
        devices=[
            DeviceShare(
                layers=layers[index],
                mebibytes=round(weights.get(device.name, 0)),
                device=device.name,
                host=hosts.get(device.description, ""),
            )
            for index, device in enumerate(devices)
        ],
    )


def _device_shares(log: str, devices: Sequence[_Device]) -> list[float]:
    """Return the proportions in which llama.cpp divided the layers among `devices`, one number per device.

    If llama.cpp fitted the model to the memory itself, these are the layer counts that it logged. Otherwise
    they are the split that it was given, or else each device's free memory.
    """
    if fitted := dict(_FITTED.findall(log)):
        return [float(fitted.get(device.name, 0)) for device in devices]
    if given := _GIVEN_SPLIT.search(log):
        shares = [float(number) for number in _NUMBER.findall(given[1])]
        if any(shares):
            return (shares + [0.0] * len(devices))[: len(devices)]
    return [float(device.free_mebibytes) for device in devices]


def _layers_by_device(count: int, shares: Sequence[float]) -> Counter[int]:
    """Divide `count` layers among devices in proportion to `shares`, rounding exactly as llama.cpp does.

    Returns each device's number of layers, keyed by the device's index in `shares`.
    """
    if not any(shares):
        return Counter()
    sums = list(accumulate(map(_to_float32, shares), lambda a, b: _to_float32(a + b)))
    ends = [_to_float32(each / sums[-1]) for each in sums]
    return Counter(bisect_right(ends, _to_float32(layer / count)) for layer in range(count))


def _to_float32(number: float) -> float:
    """Round to single precision, which llama.cpp computes in.

    The rounding decides which device gets a layer on the boundary between two shares. The number is capped so
    that it cannot overflow.
    """
    return float(struct.unpack("f", struct.pack("f", min(number, 1e30)))[0])


def _weights_by_device(log: str, devices: Sequence[_Device]) -> dict[str, float]:
    """Return the MiB of weights by device name. The CPU's are under the key `_CPU`.

    `log` is the text after the line "offloaded N/M layers". A second such line begins the buffers of a draft
    model, which are left out.
    """
    # A worker's buffers are numbered within that worker, and its devices across all workers.
    device_of_buffer = {(device.name, ""): device.name for device in devices}
    for index, device in enumerate(devices):
        number_in_worker = sum(other.description == device.description for other in devices[:index])
        device_of_buffer[f"RPC{number_in_worker}", device.description] = device.name
    weights: dict[str, float] = {}
    for buffer, address, size in _BUFFER.findall(_OFFLOADED.split(log, 1)[0]):
        name = device_of_buffer.get((buffer, address), _CPU)
        weights[name] = weights.get(name, 0) + float(size)
    return weights
