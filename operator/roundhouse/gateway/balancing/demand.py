"""Count what each model is asked for, and report it as `api.demand` describes."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from roundhouse.api.demand import Report, Usage
from roundhouse.gateway.discovery.source import Directory

REPORT_SECONDS = 0.25

Reports = asyncio.Queue[Report | None]
"""None follows the last."""


@dataclass(slots=True)
class _Tally:
    in_flight: int = 0
    # The most in flight since the last report.
    peak: int = 0
    last_used: float | None = None
    held: int = 0
    oldest_held: float | None = None
    # When each pending `load` began, oldest first.
    loads: list[float] = field(default_factory=list)
    unloads: int = 0

    def usage(self, in_flight: int, now: float) -> Usage:
        began = self.loads if self.oldest_held is None else [self.oldest_held, *self.loads]
        return Usage(
            in_flight=in_flight,
            waiting=self.held + len(self.loads),
            waited_seconds=round(now - min(began), 3) if began else 0,
            idle_seconds=None if self.last_used is None else round(now - self.last_used, 3),
            load_seconds=round(now - self.loads[-1], 3) if self.loads else None,
            unload=bool(self.unloads),
        )


class Demand:
    """Models go by their full names."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._changed: set[str] = set()
        self._followers: set[Reports] = set()
        self._next_report: asyncio.Handle | None = None
        self._is_urgent = False
        self._reported_at = 0.0

    def began(self, model: str) -> None:
        tally = self._tallies[model]
        tally.in_flight += 1
        tally.peak = max(tally.peak, tally.in_flight)
        self._note(model)

    def ended(self, model: str, *, reached_engine: bool) -> None:
        tally = self._tallies[model]
        tally.in_flight -= 1
        if reached_engine:
            tally.last_used = time.monotonic()
        self._note(model)

    def holding(self, model: str, count: int, oldest: float | None) -> None:
        tally = self._tallies[model]
        self._note(model, urgent=bool(count) != bool(tally.held))
        tally.held, tally.oldest_held = count, oldest

    @contextmanager
    def loading(self, model: str) -> Iterator[None]:
        loads, began = self._tallies[model].loads, time.monotonic()
        loads.append(began)
        self._note(model, urgent=True)
        try:
            yield
        finally:
            loads.remove(began)
            self._note(model, urgent=True)

    @contextmanager
    def unloading(self, model: str) -> Iterator[None]:
        tally = self._tallies[model]
        tally.unloads += 1
        self._note(model, urgent=True)
        try:
            yield
        finally:
            tally.unloads -= 1
            self._note(model, urgent=True)

    def model_changed(self, model: str) -> None:
        if model in self._tallies and not self._directory.get(model):
            self._tallies[model].last_used = None  # a new model may take the name
            self._note(model)

    def snapshot(self) -> Report:
        now = time.monotonic()
        return {model: tally.usage(tally.in_flight, now) for model, tally in self._tallies.items()}

    @contextmanager
    def following(self) -> Iterator[Reports]:
        reports = Reports()
        reports.put_nowait(self.snapshot())
        self._followers.add(reports)
        try:
            yield reports
        finally:
            self._followers.discard(reports)

    def close(self) -> None:
        """Leaves each follower with the true counts."""
        self._report()
        for reports in self._followers:
            reports.put_nowait(self.snapshot())
            reports.put_nowait(None)

    def _note(self, model: str, *, urgent: bool = False) -> None:
        """Even an urgent report waits for the loop's next turn, so that it never shows half a step."""
        self._changed.add(model)
        if self._next_report:
            if self._is_urgent or not urgent:
                return
            self._next_report.cancel()
        self._is_urgent = urgent
        delay = 0 if urgent else max(0, self._reported_at + REPORT_SECONDS - time.monotonic())
        self._next_report = asyncio.get_running_loop().call_later(delay, self._report)

    def _report(self) -> None:
        if self._next_report:
            self._next_report.cancel()
        self._next_report, self._reported_at = None, time.monotonic()
        changed, self._changed = self._changed, set()
        report: Report = {}
        for model in changed:
            tally = self._tallies[model]
            report[model] = tally.usage(tally.peak, self._reported_at)
            if tally.peak != tally.in_flight:
                tally.peak = tally.in_flight
                self._note(model)
            elif not (
                tally.in_flight or tally.held or tally.loads or tally.unloads or self._directory.get(model)
            ):
                del self._tallies[model]
                report[model] = Usage()
        for reports in self._followers:
            reports.put_nowait(report)
