"""The gateway's own series write the same lines as prometheus_client's."""

import re

import prometheus_client
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.telemetry.series import Counter, Gauge, Histogram

BOUNDS = (0.005, 1, 2.5)
LABELS = st.sampled_from(["a@b", "", 'quote" slash\\ line\n é'])
VALUES = st.sampled_from([0, *BOUNDS, 12_345_678]) | st.floats(0, 10)


def without_times(text):
    return sorted(re.sub(r"(_created\{.*\}) \S+", r"\1", text).split("\n"))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(LABELS, LABELS, VALUES), max_size=6))
def test_the_lines_are_those_of_the_library(updates):
    registry = prometheus_client.CollectorRegistry()
    options = {"namespace": "roundhouse_gateway", "registry": registry}
    theirs = (
        prometheus_client.Counter("c", "Help.", ["model", "code"], **options),
        prometheus_client.Gauge("g", "Help.", ["model"], **options),
        prometheus_client.Histogram("h", "Help.", ["model"], buckets=BOUNDS, **options),
    )
    ours = (Counter("c", "Help.", ["code"]), Gauge("g", "Help."), Histogram("h", "Help.", BOUNDS))
    for counter, gauge, histogram in (ours, theirs):
        for model, code, value in updates:
            counter.labels(model, code).inc(value)
            gauge.labels(model).set(value)
            histogram.labels(model).observe(value)
    text = "".join(line for metric in ours for line in metric.lines())
    assert without_times(text) == without_times(prometheus_client.generate_latest(registry).decode())
