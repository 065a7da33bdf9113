"""Runs the contenders' trials in turn, and reports medians, spread and ratios."""

import statistics
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from hack.process import say

Trial = Callable[[], Awaitable[float]]
"""One run of one contender. A trial does its own setup, and returns the value that it measured."""


@dataclass(frozen=True)
class Sample:
    """The values that one measurement had, one for each round."""

    name: str
    values: Sequence[float]
    unit: str = "s"

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        spread = f"{min(self.values):.2f} to {max(self.values):.2f}, n={len(self.values)}"
        return f"{self.name}: {self.median:.2f} {self.unit} ({spread})"


@dataclass(frozen=True)
class Figure:
    """A single result, with optional bounds that are its target."""

    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def __str__(self) -> str:
        outcome = "MISSED" if self.missed else "met"
        bounds = {"at least": self.at_least, "at most": self.at_most}
        wanted = " and ".join(f"{words} {bound:.3g}" for words, bound in bounds.items() if bound is not None)
        target = f" (target: {wanted}, {outcome})" if wanted else ""
        decimals = 2 if abs(self.value) >= 0.1 else 3
        return f"{self.name}: {self.value:.{decimals}f}{target}"


Report = list[Sample | Figure]


async def interleaved(trials: Mapping[str, Trial], rounds: int, unit: str = "s") -> list[Sample]:
    """Run every trial once per round, and return one sample per trial, in the order of `trials`.

    Each round starts with a different trial, so that drift in the machine's speed and work left over from the
    previous trial affect all trials alike.
    """
    names = list(trials)
    values: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            values[name].append(await trials[name]())
            say(f"    round {number + 1}, {name}: {values[name][-1]:.2f} {unit}")
    return [Sample(name, values[name], unit) for name in names]


def ratio(ours: Sample, peer: Sample, at_most: float | None = None) -> Figure:
    """Return the ratio of the two samples' medians, with `at_most` as its target."""
    return Figure(f"{ours.name} / {peer.name}", ours.median / peer.median, at_most)
