"""The ways in which an engine can use some machines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from roundhouse.engines.llamacpp.rpc import MOST_DEVICES
from roundhouse.sizing.device_memory import Job, Layout, can_shard
from roundhouse.sizing.machines import MAX_MACHINES, Machine

WITH_WORKERS = ("vllm", "llamacpp")
_WITHOUT_STAGES = ("tgi", "triton", "lmi")


def using_most(job: Job, machines: Sequence[Machine]) -> list[Layout]:
    """For devices that the user named: as many of them as the engine can use come first."""
    if job.is_layered and job.engine in WITH_WORKERS:
        return [_within_limit(machines)]
    return sorted(_layouts(job, machines), key=lambda each: (-len(each.devices), -each.tensor_parallel))


def using_fewest(job: Job, machines: Sequence[Machine]) -> list[Layout]:
    """For a cluster: the fewest machines, then the fewest and smallest devices."""
    largest_first = sorted(machines, key=lambda machine: -machine.count * machine.memory)
    return sorted(
        _layouts(job, largest_first),
        key=lambda each: (
            len(each.machines),
            # Stages in one machine wait for each other, where tensor parallelism would not.
            each.pipeline_parallel > len(each.machines),
            len(each.devices),
            each.machines[0].memory,
            -each.tensor_parallel,
        ),
    )


def _layouts(job: Job, machines: Sequence[Machine]) -> Iterator[Layout]:
    for group in dict.fromkeys(_groups(job, machines)):
        if job.is_layered:
            yield _within_limit(group)
            continue
        count = group[0].count
        for size in range(1, 2 if job.engine == "transformers" else count + 1):
            layout = Layout(group, size)
            most_stages = 1 if job.engine in _WITHOUT_STAGES else len(job.shape.layers)
            if count % size == 0 and can_shard(job.shape, size) and layout.pipeline_parallel <= most_stages:
                yield layout


def _within_limit(machines: Sequence[Machine]) -> Layout:
    """The first devices, up to as many as ggml takes."""
    used, left = [], MOST_DEVICES
    for machine in machines:
        if left:
            used.append(replace(machine, count=min(machine.count, left)))
            left -= 0 if machine.accelerator == "cpu" else used[-1].count
    return Layout(tuple(used))


def _groups(job: Job, machines: Sequence[Machine]) -> Iterator[tuple[Machine, ...]]:
    kinds = {(each.accelerator, each.count, each.memory): each for each in reversed(machines)}
    for kind in reversed(kinds.values()):
        alike = [each for each in machines if each.accelerator == kind.accelerator]
        has_workers = job.engine in WITH_WORKERS and kind.accelerator != "cpu"
        for count in range(1, kind.count + 1):
            yield (replace(kind, count=count),)
            if has_workers and not job.is_layered:
                # vLLM gives every device an equal share, and every machine as many devices.
                able = [each for each in alike if each.count >= count and each.memory >= kind.memory]
                yield from _beginnings([replace(each, count=count) for each in able[:MAX_MACHINES]])
        if has_workers and job.is_layered:
            yield from _beginnings(alike[:MAX_MACHINES])


def _beginnings(machines: list[Machine]) -> Iterator[tuple[Machine, ...]]:
    return (tuple(machines[:end]) for end in range(2, len(machines) + 1))
