"""Where a request's time is said to go, and what is advised."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.crd import endpoint_schema
from roundhouse.cli.commands.doctor.advice import Setup, judge_request
from roundhouse.cli.commands.doctor.breakdown import Trace, break_down
from roundhouse.cli.commands.doctor.counters import growth
from roundhouse.cli.commands.doctor.hardware import judge_cpu
from roundhouse.engines.registry import ENGINES


def histogram(name, seconds, count=1):
    return {f"{name}_sum": seconds, f"{name}_count": count}


HELD = histogram("roundhouse_gateway_hold_duration_seconds", 8)
PREFILLS = {"llamacpp:prompt_seconds_total": 2, "llamacpp:prompt_tokens_total": 200}
SLOW_START = (0.01, 9, 10, 100, 20)
TRACES = {
    "network": Trace(0.9, 1, 1.2),
    "waking": Trace(*SLOW_START, was_asleep=True, gateway=HELD),
    "waking, by the listing": Trace(*SLOW_START, was_asleep=True, seen_waiting=8),
    "queueing, in the gateway": Trace(*SLOW_START, gateway=HELD),
    "queueing, in vLLM": Trace(*SLOW_START, engine=histogram("vllm:request_queue_time_seconds", 16, 2)),
    "queueing, in TGI": Trace(*SLOW_START, engine=histogram("tgi_request_queue_duration", 8)),
    "queueing, in llama.cpp": Trace(*SLOW_START, others=1, engine=PREFILLS),
    "prefill": Trace(*SLOW_START, gateway={}),
    "prefill, as the wait was another's": Trace(*SLOW_START, gateway={}, seen_waiting=8),
    "decode": Trace(0.01, 1, 10, 100, 20),
}


@pytest.mark.parametrize("case", TRACES)
def test_the_largest_part_is_named(case):
    assert judge_request(TRACES[case], Setup("vllm"), []).data["cause"] == case.partition(",")[0]


def test_doubts_are_stated():
    blurred = judge_request(Trace(*SLOW_START, others=3), Setup("ollama"), []).message
    assert "went to prefill or the engine's queue" in blurred
    assert "behind 3 other requests" in blurred
    assert "mean of 2 requests" in judge_request(TRACES["queueing, in vLLM"], Setup("vllm"), []).message


def test_hardware_is_blamed_only_for_computing():
    throttled = [judge_cpu("pod", "1", 0.9)]
    assert judge_request(TRACES["decode"], Setup("vllm"), throttled).data["cause"] == "hardware"
    assert judge_request(TRACES["waking"], Setup("vllm"), throttled).data["cause"] == "waking"


def advice(case, engine="vllm", on_cpu=False, **spec):
    return " | ".join(judge_request(TRACES[case], Setup(engine, on_cpu, spec), []).advice)


def test_advice_follows_the_spec_and_the_engine():
    assert "options.maxBatchSize (now 4)" in advice("queueing, in vLLM", options={"maxBatchSize": 4})
    assert "maxBatchSize" not in advice("queueing, in vLLM", "transformers")
    assert "routing.maxConcurrency (now 2)" in advice(
        "queueing, in the gateway", routing={"maxConcurrency": 2}
    )
    assert "options.cudaGraphs" in advice("decode", options={"cudaGraphs": False})
    assert "accelerator.count" in advice("decode")
    assert "accelerator.count" not in advice("decode", "llamacpp") + advice("decode", "an-engine-to-come")
    assert "set cache" in advice("waking", model="org/repo")
    assert "set cache" not in advice("waking", model="pvc://models/a")


@pytest.mark.parametrize("engine", ENGINES)
def test_every_advised_field_exists(engine):
    spec = {
        "options": {"cudaGraphs": False, "prefixCaching": False, "gpuLayers": 1, "pipelineParallel": 2},
        "pool": {"name": "lab"},
        "scaling": {"idleTimeout": "1m"},
    }
    text = " ".join(advice(case, engine, on_cpu, **spec) for case in TRACES for on_cpu in (False, True))
    paths = set(re.findall(r"\b[a-z]+(?:\.[a-zA-Z]+)+", text))
    assert len(paths) > 10
    for path in paths:
        schema = endpoint_schema()["properties"]["spec"]
        for name in path.split("."):
            schema = schema["properties"][name]


def test_counters_of_new_and_restarted_pods_begin_at_zero():
    def text(value):
        return f'# TYPE a counter\na{{model="m"}} {value}\na{{model="other"}} 100\nb{{model="m"}} NaN\n'

    before, after = (
        {"old": text(5), "restarted": text(9)},
        {"old": text(7), "restarted": text(1), "new": text(4)},
    )
    assert growth(before, after, model="m") == {"a": 7}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1000), min_size=6, max_size=6), st.booleans(), st.booleans())
def test_the_parts_add_up_whatever_the_counters_say(times, was_asleep, has_counters):
    trip, first, rest, held, queued, seen = times
    trace = Trace(
        trip,
        first,
        first + rest,
        was_asleep=was_asleep,
        seen_waiting=seen,
        gateway=histogram("roundhouse_gateway_hold_duration_seconds", held) if has_counters else None,
        engine=histogram("vllm:request_queue_time_seconds", queued),
    )
    parts = break_down(trace).seconds.values()
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(trace.total, abs=1e-6)
