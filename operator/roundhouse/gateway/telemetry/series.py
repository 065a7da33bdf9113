"""Counters, gauges and histograms for one event loop, and their lines in Prometheus's text format.

They are called like those of prometheus_client, and write the same lines. The library's own take a lock for
each update, and can only be rendered all at once.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, TypeVar

from prometheus_client.utils import floatToGoString

_PREFIX = "roundhouse_gateway_"
_format_float: Callable[[float], str] = floatToGoString
# From here on, Go writes a number with an exponent.
_MILLION = 10**6


def header(name: str, kind: str, description: str) -> str:
    """Return the two comment lines that begin a metric. `name` lacks the prefix that all metrics share."""
    return f"# HELP {_PREFIX}{name} {description}\n# TYPE {_PREFIX}{name} {kind}\n"


def sample(name: str, value: float, **labels: object) -> str:
    """Return the line of one series."""
    pairs = _format_labels(labels)
    braced = f"{{{pairs}}}" if pairs else ""
    return f"{_PREFIX}{name}{braced} {_format_float(value)}\n"


def _format_labels(labels: dict[str, object]) -> str:
    """Return labels as `name="value"` pairs in the order of their names."""
    return ",".join([f'{name}="{_escape(str(labels[name]))}"' for name in sorted(labels)])


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


class Value:
    """One series of a counter or a gauge."""

    __slots__ = ("created_at", "value")

    def __init__(self) -> None:
        self.created_at = time.time()
        self.value: float = 0

    def inc(self, amount: float = 1) -> None:
        self.value += amount

    def set(self, value: float) -> None:
        self.value = value


class Buckets:
    """The series of a histogram for one set of labels."""

    __slots__ = ("_bounds", "counts", "created_at", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self.created_at = time.time()
        # The counts are not cumulative. The last is for values above every bound.
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self.total += value


_Series = TypeVar("_Series", Value, Buckets)


class _Metric(Generic[_Series]):
    """A metric whose first label is `model`."""

    def __init__(
        self, name: str, description: str, other_labels: Sequence[str], new_series: Callable[[], _Series]
    ) -> None:
        self._name = name
        self._description = description
        self._other_labels = other_labels
        self._new_series: Callable[[], _Series] = new_series
        self._series_by_model: dict[str, dict[tuple[object, ...], _Series]] = {}

    def labels(self, model: str, *others: object) -> _Series:
        """Return the series with these label values. The first call creates it."""
        of_model = self._series_by_model.setdefault(model, {})
        if others not in of_model:
            of_model[others] = self._new_series()
        return of_model[others]

    def forget(self, model: str) -> None:
        """Remove all series of a model."""
        self._series_by_model.pop(model, None)

    def _all_series(self) -> Iterator[tuple[dict[str, object], _Series]]:
        """Yield each series with its labels. Series may come and go between two steps."""
        for model in list(self._series_by_model):
            for others, series in list(self._series_by_model.get(model, {}).items()):
                yield dict(zip(self._other_labels, others, strict=True), model=model), series

    def _creation_times(self) -> Iterator[str]:
        """Yield the lines of the gauge that tells when each series began."""
        name = f"{self._name}_created"
        for number, (labels, series) in enumerate(self._all_series()):
            if number == 0:
                yield header(name, "gauge", self._description)
            yield sample(name, series.created_at, **labels)


class Counter(_Metric[Value]):
    """A count that only grows. Its `name` lacks the suffix `_total`."""

    def __init__(self, name: str, description: str, other_labels: Sequence[str] = ()) -> None:
        super().__init__(name, description, other_labels, Value)

    def lines(self) -> Iterator[str]:
        name = f"{self._name}_total"
        yield header(name, "counter", self._description)
        for labels, series in self._all_series():
            yield sample(name, series.value, **labels)
        yield from self._creation_times()


class Gauge(_Metric[Value]):
    """A value that is set."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, description, (), Value)

    def lines(self) -> Iterator[str]:
        yield header(self._name, "gauge", self._description)
        for labels, series in self._all_series():
            yield sample(self._name, series.value, **labels)


class Histogram(_Metric[Buckets]):
    """Counts of observed values, in buckets with these upper `bounds`."""

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        super().__init__(name, description, (), partial(Buckets, [float(bound) for bound in bounds]))
        self._bucket_line_starts = [
            f'{_PREFIX}{name}_bucket{{le="{_format_float(bound)}",' for bound in (*bounds, float("inf"))
        ]

    def lines(self) -> Iterator[str]:
        """Yield the metric's text. One model's lines come together, so that they agree with each other."""
        yield header(self._name, "histogram", self._description)
        for labels, buckets in self._all_series():
            pairs = _format_labels(labels)
            lines = []
            count = 0
            # These lines are most of a scrape, so they bypass `sample`.
            for start, in_bucket in zip(self._bucket_line_starts, buckets.counts, strict=True):
                count += in_bucket
                value = f"{count}.0" if count < _MILLION else _format_float(count)
                lines.append(f"{start}{pairs}}} {value}\n")
            lines.append(sample(f"{self._name}_count", count, **labels))
            lines.append(sample(f"{self._name}_sum", buckets.total, **labels))
            yield "".join(lines)
        yield from self._creation_times()
