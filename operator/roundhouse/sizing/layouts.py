"""Lists the ways in which an engine can use some machines, the preferred ones first.

ggml is llama.cpp's tensor library. Engines built on it give each device whole layers, and do not shard them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from roundhouse.engines.memory import GGML_MAX_DEVICES
from roundhouse.sizing.device_memory import DeviceLayout, Scenario, can_shard
from roundhouse.sizing.machines import MAX_MACHINES, Machine


def layouts_using_most(scenario: Scenario, machines: Sequence[Machine]) -> list[DeviceLayout]:
    """Return the layouts for devices that the user named. Those that use the most devices come first."""
    if scenario.uses_ggml and scenario.has_multi_node:
        return [_within_ggml_limit(machines)]
    return sorted(
        _valid_layouts(scenario, machines), key=lambda each: (-len(each.devices), -each.tensor_parallel)
    )


def layouts_using_fewest(scenario: Scenario, machines: Sequence[Machine]) -> list[DeviceLayout]:
    """Return the layouts for a cluster: the fewest machines first, then the fewest and smallest devices."""
    largest_first = sorted(machines, key=lambda machine: -machine.count * machine.memory)
    return sorted(
        _valid_layouts(scenario, largest_first),
        key=lambda each: (
            len(each.machines),
            # Stages in one machine wait for each other, where tensor parallelism would not.
            each.pipeline_parallel > len(each.machines),
            len(each.devices),
            each.machines[0].memory,
            -each.tensor_parallel,
        ),
    )


def _valid_layouts(scenario: Scenario, machines: Sequence[Machine]) -> Iterator[DeviceLayout]:
    """Yield each group of machines with each tensor-parallel size that the engine and the model allow."""
    for group in dict.fromkeys(_machine_groups(scenario, machines)):
        if scenario.uses_ggml:
            yield _within_ggml_limit(group)
            continue
        count = group[0].count
        max_shards = count if scenario.memory.tensor_parallel else 1
        max_stages = len(scenario.shape.layers) if scenario.memory.pipeline_parallel else 1
        for shards in range(1, max_shards + 1):
            layout = DeviceLayout(group, shards)
            divides = count % shards == 0 and can_shard(scenario.shape, shards)
            if divides and layout.pipeline_parallel <= max_stages:
                yield layout


def _within_ggml_limit(machines: Sequence[Machine]) -> DeviceLayout:
    """Return a layout of the first devices of `machines`, up to the most devices that ggml supports."""
    used = []
    left = GGML_MAX_DEVICES
    for machine in machines:
        if left:
            used.append(replace(machine, count=min(machine.count, left)))
            left -= 0 if machine.accelerator == "cpu" else used[-1].count
    return DeviceLayout(tuple(used))


def _machine_groups(scenario: Scenario, machines: Sequence[Machine]) -> Iterator[tuple[Machine, ...]]:
    """Yield the sets of machines worth trying for one replica.

    Each distinct kind of machine is tried alone, with each number of its devices. If the engine can use
    several machines, sets of two or more with the same accelerator are tried too. Each machine's `count` is
    the number of its devices to use. A set may be yielded more than once.
    """
    kinds = {(each.accelerator, each.count, each.memory): each for each in reversed(machines)}
    for kind in reversed(kinds.values()):
        alike = [each for each in machines if each.accelerator == kind.accelerator]
        has_workers = scenario.has_multi_node and kind.accelerator != "cpu"
        for count in range(1, kind.count + 1):
            yield (replace(kind, count=count),)
            if has_workers and not scenario.uses_ggml:
                # Sharding gives every device an equal share, and every machine as many devices.
                large_enough = [each for each in alike if each.count >= count and each.memory >= kind.memory]
                yield from _prefixes([replace(each, count=count) for each in large_enough[:MAX_MACHINES]])
        if has_workers and scenario.uses_ggml:
            yield from _prefixes(alike[:MAX_MACHINES])


def _prefixes(machines: list[Machine]) -> Iterator[tuple[Machine, ...]]:
    """Yield the first two machines, the first three, and so on."""
    return (tuple(machines[:end]) for end in range(2, len(machines) + 1))
