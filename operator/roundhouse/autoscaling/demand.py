"""Demand for each model, summed over the gateways' reports. Times are seconds since the epoch."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import msgspec

from roundhouse.api.demand import Report, Usage

UNHEARD_SECONDS = 120
"""How long a gateway that does not report counts as unknown. After that it counts as idle."""
_JITTER_SECONDS = 0.5


@dataclass(frozen=True)
class Demand:
    in_flight: int = 0
    waiting: int = 0
    waiting_since: float | None = None
    last_used: float | None = None
    """When a request last ended at an engine, or a `load` was asked for."""
    load_at: float | None = None
    """When a `load` that is still pending was asked for."""
    unload: bool = False
    peaks: tuple[tuple[int, float], ...] = ()
    """Earlier totals with when each ended: falling, and oldest first."""
    watched_since: float = 0
    """Nothing is known of the time before."""
    is_complete: bool = True
    """False while a gateway is not heard, whose requests may be missing here."""

    @property
    def total(self) -> int:
        return self.in_flight + self.waiting

    @property
    def calls(self) -> tuple[bool, float | None, bool]:
        """What calls for a decision the moment it changes."""
        return bool(self.waiting), self.load_at, self.unload

    def peak_since(self, time: float) -> int:
        return max(self.total, next((total for total, ended in self.peaks if ended > time), 0))


@dataclass
class _Gateway:
    unheard_since: float | None
    models: dict[str, tuple[Usage, float]] = field(default_factory=dict)
    """With when each was reported, which its ages count from."""


class DemandBook:
    """Each change returns the models whose demand it changed, with their demand before it."""

    def __init__(self, now: float) -> None:
        self._began = now
        self._gateways: dict[str, _Gateway] = {}
        self._models: defaultdict[str, Demand] = defaultdict(Demand)

    def of(self, model: str) -> Demand:
        known = self._models.get(model, Demand())
        return replace(known, watched_since=self._began, is_complete=not self.unheard)

    @property
    def unheard(self) -> int:
        return sum(gateway.unheard_since is not None for gateway in self._gateways.values())

    def expect(self, gateway: str, now: float) -> None:
        self._gateways[gateway] = _Gateway(unheard_since=now)

    def heard(self, gateway: str, report: Report, is_first: bool, now: float) -> dict[str, Demand]:
        state = self._gateways.setdefault(gateway, _Gateway(None))
        dropped = list(state.models) if is_first else []
        if is_first:
            state.models = {}
        state.unheard_since = None
        state.models |= {model: (usage, now) for model, usage in report.items()}
        return self._sum([*dropped, *report], now)

    def missed(self, gateway: str, now: float) -> dict[str, Demand]:
        """Its requests still count for a while. Its commands do not, as nobody would see them end."""
        state = self._gateways.get(gateway)
        if state is None:
            return {}
        if state.unheard_since is None:
            state.unheard_since = now
        elif now - state.unheard_since >= UNHEARD_SECONDS:
            return self.ended(gateway, now)
        for model, (usage, at) in state.models.items():
            state.models[model] = (msgspec.structs.replace(usage, unload=False, load_seconds=None), at)
        return self._sum(list(state.models), now)

    def ended(self, gateway: str, now: float) -> dict[str, Demand]:
        state = self._gateways.pop(gateway, None)
        return self._sum(list(state.models), now) if state else {}

    def forget(self, model: str) -> None:
        self._models.pop(model, None)
        for gateway in self._gateways.values():
            gateway.models.pop(model, None)

    def _sum(self, models: list[str], now: float) -> dict[str, Demand]:
        before = {model: self._models[model] for model in models}
        for model, earlier in before.items():
            reports = [each.models[model] for each in self._gateways.values() if model in each.models]
            self._models[model] = _summed(reports, earlier, now)
        return {model: earlier for model, earlier in before.items() if earlier != self._models[model]}


def _summed(reports: list[tuple[Usage, float]], earlier: Demand, now: float) -> Demand:
    uses = [at - usage.idle_seconds for usage, at in reports if usage.idle_seconds is not None]
    uses += filter(None, (earlier.last_used, earlier.load_at, now if earlier.in_flight else None))
    loads = (at - usage.load_seconds for usage, at in reports if usage.load_seconds is not None)
    waits = (at - usage.waited_seconds for usage, at in reports if usage.waiting)
    demand = Demand(
        in_flight=sum(usage.in_flight for usage, _ in reports),
        waiting=sum(usage.waiting for usage, _ in reports),
        waiting_since=_steady(min(waits, default=None), earlier.waiting_since),
        last_used=max(uses, default=None),
        load_at=_steady(max(loads, default=None), earlier.load_at),
        unload=any(usage.unload for usage, _ in reports),
        peaks=earlier.peaks,
    )
    if demand.total >= earlier.total:
        return demand
    higher = (peak for peak in earlier.peaks if peak[0] > earlier.total)
    return replace(demand, peaks=(*higher, (earlier.total, now)))


def _steady(time: float | None, earlier: float | None) -> float | None:
    """Each report puts the same moment a little differently, by the time that it took to arrive."""
    return earlier if time and earlier and abs(time - earlier) < _JITTER_SECONDS else time
