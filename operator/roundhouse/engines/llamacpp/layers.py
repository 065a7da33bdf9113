"""Where llama.cpp put a model's layers and weights, read from the log of a head."""

import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from roundhouse.engines.placement import DeviceShare, LayerPlacement, LayerShare

_REHEARSING, _REHEARSED = "getting device memory data", "fitting params to free memory took"
_WORKER = re.compile(r"^roundhouse: worker (\S+) is at (\S+)$", re.MULTILINE)
_GIVEN_SPLIT = re.compile(r"^roundhouse: the split is (.*)$", re.MULTILINE)
_NUMBER = re.compile(r"\d*\.?\d+(?:e[-+]?\d{1,2})?")
_DEVICE = re.compile(r"using device (\w+) \((.{0,200}?)\) \(.{0,200}?\) - (\d+) MiB free")
_FITTED = re.compile(r" - (\w+) \(.{0,200}?\) *: +(\d+) layers")
_OFFLOADED = re.compile(r"offloaded (\d{1,4})/(\d{1,4}) layers")
_BUFFER = re.compile(r" (\w+)(?:\[(\S+)\])? model buffer size = +(\d+\.\d+) MiB")


def parse_placement(log: str) -> LayerPlacement | None:
    """From the start of a head's log. None if that does not say, as under a lower verbosity."""
    # To see what fits, llama.cpp first rehearses the load, and a higher verbosity shows that too.
    start = log.find(_REHEARSED) if _REHEARSING in log else 0
    offloaded = _OFFLOADED.search(log, start) if start >= 0 else None
    if not offloaded or not (devices := _DEVICE.findall(log, start, offloaded.start())):
        return None
    before, after = log[: offloaded.start()], log[offloaded.end() :]
    on_devices, total = map(int, offloaded.groups())

    # Only the verbosity that also logs prompts names each layer's device, so this repeats llama.cpp's choice.
    if fitted := dict(_FITTED.findall(before)):
        shares = [float(fitted.get(name, 0)) for name, _, _ in devices]
    elif (given := _GIVEN_SPLIT.search(before)) and any(shares := [*map(float, _NUMBER.findall(given[1]))]):
        shares = (shares + [0.0] * len(devices))[: len(devices)]
    else:
        shares = [float(free) for _, _, free in devices]
    layers = _layers_by_device(on_devices, shares)

    weights = _weights(after, [(name, where) for name, where, _ in devices])
    hosts = {address: host for host, address in _WORKER.findall(before)}
    return LayerPlacement(
        layers=total,
        cpu=LayerShare(total - on_devices, round(weights.get("", 0))),
        devices=[
            DeviceShare(layers[index], round(weights.get(name, 0)), name, hosts.get(where, ""))
            for index, (name, where, _) in enumerate(devices)
        ],
    )


def _layers_by_device(count: int, shares: Sequence[float]) -> Counter[int]:
    if not any(shares):
        return Counter()
    sums = list(accumulate(map(_single, shares), lambda a, b: _single(a + b)))
    ends = [_single(each / sums[-1]) for each in sums]
    return Counter(bisect_right(ends, _single(layer / count)) for layer in range(count))


def _single(number: float) -> float:
    """llama.cpp computes in single precision, which decides where a layer on a boundary goes."""
    return float(struct.unpack("f", struct.pack("f", min(number, 1e30)))[0])


def _weights(log: str, devices: Sequence[tuple[str, str]]) -> dict[str, float]:
    """MiB by device, and under "" the CPU's. A draft model's buffers, which come later, are left out."""
    # A worker's buffers are numbered within that worker, and its devices across all workers.
    names = {(name, ""): name for name, _ in devices}
    for index, (name, where) in enumerate(devices):
        names[f"RPC{sum(where == other for _, other in devices[:index])}", where] = name
    weights: dict[str, float] = {}
    for buffer, where, size in _BUFFER.findall(_OFFLOADED.split(log, 1)[0]):
        device = names.get((buffer, where), "")
        weights[device] = weights.get(device, 0) + float(size)
    return weights
