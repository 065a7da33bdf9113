"""Where a request's time is said to go, and what is advised."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.crd import endpoint_schema, pool_schema
from roundhouse.cli.commands.doctor.judge.advice import EndpointSetup
from roundhouse.cli.commands.doctor.judge.breakdown import RequestTrace, break_down
from roundhouse.cli.commands.doctor.judge.hardware import judge_cpu_throttling
from roundhouse.cli.commands.doctor.judge.load import Load
from roundhouse.cli.commands.doctor.judge.request import judge_trace
from roundhouse.engines.registry import ENGINES


def histogram(name, seconds, count=1):
    return {f"{name}_sum": seconds, f"{name}_count": count}


HELD = histogram("roundhouse_gateway_hold_duration_seconds", 8)
PREFILLS = {"llamacpp:prompt_seconds_total": 2, "llamacpp:prompt_tokens_total": 200}
SLOW_START = (0.01, 9, 10, 100, 20)
TRACES = {
    "network": RequestTrace(0.9, 1, 1.2),
    "waking": RequestTrace(*SLOW_START, was_asleep=True, gateway_counters=HELD),
    "waking, by the listing": RequestTrace(*SLOW_START, was_asleep=True, listed_wait=8),
    "queueing, in the gateway": RequestTrace(*SLOW_START, gateway_counters=HELD),
    "queueing, in vLLM": RequestTrace(
        *SLOW_START, engine_counters=histogram("vllm:request_queue_time_seconds", 16, 2)
    ),
    "queueing, in TGI": RequestTrace(*SLOW_START, engine_counters=histogram("tgi_request_queue_duration", 8)),
    "queueing, in llama.cpp": RequestTrace(*SLOW_START, load=Load(1, {}, 1), engine_counters=PREFILLS),
    "prefill": RequestTrace(*SLOW_START, gateway_counters={}),
    "prefill, as the wait was another's": RequestTrace(*SLOW_START, gateway_counters={}, listed_wait=8),
    "decode": RequestTrace(0.01, 1, 10, 100, 20),
}


@pytest.mark.parametrize("case", TRACES)
def test_the_longest_stage_is_named(case):
    assert judge_trace(TRACES[case], EndpointSetup("vllm"), []).data["cause"] == case.partition(",")[0]


def test_doubts_are_stated():
    unmeasured = RequestTrace(*SLOW_START, load=Load(3, {}, 3))
    message = judge_trace(unmeasured, EndpointSetup("ollama"), []).message
    assert "no counter timed the wait in the engine" in message
    assert "3 other requests" in message
    assert (
        "waits of 2 requests" in judge_trace(TRACES["queueing, in vLLM"], EndpointSetup("vllm"), []).message
    )


def test_hardware_is_blamed_only_for_computing():
    throttled = [judge_cpu_throttling("pod", "1", 0.9)]
    assert judge_trace(TRACES["decode"], EndpointSetup("vllm"), throttled).data["cause"] == "hardware"
    assert judge_trace(TRACES["waking"], EndpointSetup("vllm"), throttled).data["cause"] == "waking"


def advice(case, engine="vllm", on_cpu=False, **spec):
    return " | ".join(judge_trace(TRACES[case], EndpointSetup(engine, on_cpu, spec), []).advice)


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


def test_a_wake_is_called_cold_or_from_standby_and_gets_advice_to_match():
    member = {"model": "org/repo", "pool": {"name": "lab"}}
    cold, resumed = (
        judge_trace(TRACES["waking"], EndpointSetup("vllm", spec=member, is_on_standby=flag), [])
        for flag in (False, True)
    )
    assert (cold.data["wake"], resumed.data["wake"]) == ("cold", "standby")
    assert "resumed from standby" in resumed.message
    assert "sharing.standbyMemory" in " ".join(cold.advice)
    assert not re.search("standbyMemory|set cache", " ".join(resumed.advice))
    assert "standbyMemory" not in advice("waking", "transformers", **member)
    assert "accelerator.count" not in advice("decode", accelerator={"memory": "4Gi"})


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
    endpoint_spec, pool_spec = (each()["properties"]["spec"] for each in (endpoint_schema, pool_schema))
    for path in paths:
        schema = pool_spec if path.startswith("sharing.") else endpoint_spec
        for name in path.split("."):
            schema = schema["properties"][name]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1000), min_size=6, max_size=6), st.booleans(), st.booleans())
def test_the_stages_add_up_whatever_the_counters_say(times, was_asleep, has_counters):
    trip, first, rest, held, queued, listed = times
    trace = RequestTrace(
        trip,
        first,
        first + rest,
        was_asleep=was_asleep,
        listed_wait=listed,
        gateway_counters=histogram("roundhouse_gateway_hold_duration_seconds", held)
        if has_counters
        else None,
        engine_counters=histogram("vllm:request_queue_time_seconds", queued),
    )
    stages = break_down(trace).seconds.values()
    assert min(stages) >= 0
    assert sum(stages) == pytest.approx(trace.total, abs=1e-6)
