"""Parses Prometheus' text format, and works out how far counters rose between two scrapes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from roundhouse.api.errors import RoundhouseError

Scrapes = Mapping[str, str]
"""The metrics text of each pod that responded, by the pod's name."""


def parse_samples(text: str) -> Iterator[Sample]:
    """Yield the samples in a metrics text that have a finite value."""
    # With the TYPE comments, the parser would add `_total` to the names of counters that lack it.
    without_comments = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
    try:
        for family in text_string_to_metric_families(without_comments):
            yield from (sample for sample in family.samples if math.isfinite(sample.value))
    except (ValueError, IndexError):
        raise RoundhouseError("the metrics are not in Prometheus' text format") from None


def counter_increases(before: Scrapes, after: Scrapes, **labels: str) -> dict[str, float]:
    """Return how far each counter rose, summed over all pods and over the series that have these labels.

    The counters of a pod that is new, or that has restarted, count from 0.
    """
    increases: dict[str, float] = {}
    for pod, text in after.items():
        earlier = _totals_by_name(before.get(pod, ""), labels)
        for name, total in _totals_by_name(text, labels).items():
            was_reset = total < earlier[name]
            increases[name] = increases.get(name, 0) + (total if was_reset else total - earlier[name])
    return increases


def longest_observation(increases: Mapping[str, float], histogram: str) -> float | None:
    """Return the most that one value can have been, of those that a histogram has recorded.

    `increases` is a result of `counter_increases`. Returns None if the histogram has recorded nothing.
    """
    count = increases.get(f"{histogram}_count")
    if not count:
        return None
    bounds = [increases.get(f"{histogram}_sum", 0)]
    for name, at_or_below in increases.items():
        metric, _, limit = name.rpartition(":")
        if metric == f"{histogram}_bucket" and at_or_below >= count:
            with suppress(ValueError):  # a limit that is no number tells nothing
                bounds.append(float(limit))
    return max(min(bounds), 0)


def _totals_by_name(text: str, labels: Mapping[str, str]) -> defaultdict[str, float]:
    """Sum each metric over the series that have these labels. A bucket is named `NAME_bucket:LIMIT`."""
    totals: defaultdict[str, float] = defaultdict(float)
    for sample in parse_samples(text):
        if labels.items() <= sample.labels.items():
            limit = sample.labels.get("le")
            totals[f"{sample.name}:{limit}" if limit else sample.name] += sample.value
    return totals
