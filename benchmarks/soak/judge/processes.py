"""Checks that the gateways and the operator neither grow nor end by themselves."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence

from benchmarks.soak.judge.check import Check
from benchmarks.soak.records import MemorySample, Run, Target

MIN_LIFE_SECONDS = 180
"""A process that has lived for less is still warming up for too much of its life to show a trend."""
MAX_GROWTH = 1.02


def check_memory(run: Run, required: Collection[Target]) -> Check:
    """Compare the median memory in the last third of each long life with that in the middle third.

    The first third is left out as the warm-up. Each kind in `required` must have such a process.
    """
    figures, problems, judged = [], [], set()
    for (target, pid), samples in _by_process(run.memory).items():
        seconds = samples[-1].at - samples[0].at
        if seconds < MIN_LIFE_SECONDS:
            continue
        judged.add(target)
        megabytes, third = [sample.megabytes for sample in samples], len(samples) // 3
        middle, last = statistics.median(megabytes[third:-third]), statistics.median(megabytes[-third:])
        figure = f"{target} {pid}, over {seconds:.0f} s: {middle:.1f} MB, then {last / middle:.3f} times that"
        figures.append(figure)
        if last > middle * MAX_GROWTH:
            problems.append(figure)
    problems += [f"no {target} lived for {MIN_LIFE_SECONDS} s" for target in required if target not in judged]
    return Check(f"Memory grows by at most {MAX_GROWTH - 1:.0%}", figures, problems)


def check_exits(run: Run) -> Check:
    """Check that each process that is missing from the last sample was killed by the soak."""
    killed = {pid for fault in run.faults if fault.is_kill for pid in fault.process.pids}
    processes = _by_process(run.memory)
    problems = [
        f"{target} {pid} ended {samples[-1].at - run.memory[0].at:.0f} s into the run"
        for (target, pid), samples in processes.items()
        if samples[-1].at < run.memory[-1].at and pid not in killed
    ]
    if not processes:
        problems.append("no process was seen")
    return Check("No gateway or operator ends unless it is killed", [f"{len(processes)} processes"], problems)


def _by_process(memory: Sequence[MemorySample]) -> dict[tuple[Target, int], list[MemorySample]]:
    samples = defaultdict(list)
    for sample in memory:
        samples[sample.target, sample.pid].append(sample)
    return samples
