"""Prometheus text, as far as doctor reads it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from roundhouse.api.errors import RoundhouseError

Scrapes = Mapping[str, str]
"""The text of each pod that answered, by the pod's name."""


def samples_of(text: str) -> Iterator[Sample]:
    # Without the types, the parser leaves names as they were written.
    lines = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
    try:
        for family in text_string_to_metric_families(lines):
            yield from (sample for sample in family.samples if math.isfinite(sample.value))
    except (ValueError, IndexError):
        raise RoundhouseError("the metrics are not in Prometheus' text format") from None


def growth(before: Scrapes, after: Scrapes, **labels: str) -> dict[str, float]:
    """How far each counter rose, over all pods. A pod that is new, or has restarted, began at 0."""
    grown: dict[str, float] = {}
    for pod, text in after.items():
        earlier = _totals(before.get(pod, ""), labels)
        for name, now in _totals(text, labels).items():
            grown[name] = grown.get(name, 0) + (now - earlier[name] if now >= earlier[name] else now)
    return grown


def _totals(text: str, labels: Mapping[str, str]) -> defaultdict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for sample in samples_of(text):
        if labels.items() <= sample.labels.items():
            totals[sample.name] += sample.value
    return totals
