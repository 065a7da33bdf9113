"""A test request beside a batch of other requests, judged from samples of the listing and of the counters."""

import pytest

from roundhouse.cli.client.models import ModelState
from roundhouse.cli.commands.doctor.gather.request import _increases, _Metrics
from roundhouse.cli.commands.doctor.judge.advice import EndpointSetup
from roundhouse.cli.commands.doctor.judge.breakdown import RequestTrace
from roundhouse.cli.commands.doctor.judge.load import Load, Moment, Sample, load_of
from roundhouse.cli.commands.doctor.judge.request import judge_timeout, judge_trace

QUEUE = "vllm:request_queue_time_seconds"
HOLD = "roundhouse_gateway_hold_duration_seconds"


def sample(moment, in_flight, waiting=0, replicas=1, **by_key):
    unknown = dict.fromkeys(("reason", "message", "pool", "accelerator", "idleSeconds"))
    entry = {"name": "chat", "namespace": "default", "engine": "vllm", "state": "Ready", "pods": []}
    counts = {"readyReplicas": replicas, "inFlight": in_flight, "waiting": waiting, "requestsByKey": by_key}
    return Sample(moment, ModelState.parse(entry | unknown | counts))


BATCH = [
    sample(Moment.NOT_SENT, 20, batch=20),
    sample(Moment.AWAITING_REPLY, 25, admin=1, web=2, batch=22),
    sample(Moment.RECEIVING_REPLY, 3, admin=1, batch=2),
]


def histogram(name, waits):
    """Return the metrics text of a histogram that has recorded these waits."""
    limits = (0.3, 1, 5, 20, 60, 120, float("inf"))
    series = [(f'bucket{{model="m",le="{limit}"}}', sum(wait <= limit for wait in waits)) for limit in limits]
    series += [('count{model="m"}', len(waits)), ('sum{model="m"}', sum(waits))]
    return "".join(f"{name}_{suffix} {value}\n" for suffix, value in series)


def prefills(seconds, tokens):
    return f"llamacpp:prompt_seconds_total {seconds}\nllamacpp:prompt_tokens_total {tokens}\n"


def judge(engine_before, engine_after, gateway_after=""):
    """Judge a request whose first token took 58 s of 62 s. A scrape of None is one that got no response."""
    before, after = (
        _Metrics({"gateway": gateway}, {} if engine is None else {"engine": engine})
        for gateway, engine in (("", engine_before), (gateway_after, engine_after))
    )
    gateways, engines = _increases(before, after, "m", was_asleep=False)
    load = load_of(BATCH, "admin")
    trace = RequestTrace(0.01, 58, 62, 100, 64, load=load, gateway_counters=gateways, engine_counters=engines)
    return judge_trace(trace, EndpointSetup("llamacpp"), [])


QUEUED = {
    "the requests ahead did not wait": ("", histogram(QUEUE, [0.01] * 24 + [57])),
    "they did not wait long in the gateway": ("", "", histogram(HOLD, [0.5] * 24 + [57])),
    "prompts were read together": ("", prefills(25 * 57, 25 * 100)),
    "prompts were read in turn": (prefills(5, 500), prefills(30, 3000)),
    "the engine missed the first scrape": (None, prefills(1000, 120)),
    "the engine missed the second scrape": (prefills(5, 500), None),
    "the engine has no counters": (None, None),
}


@pytest.mark.parametrize("case", QUEUED)
def test_a_wait_behind_a_batch_is_queueing_and_names_the_batch(case):
    finding = judge(*QUEUED[case])
    assert (finding.state, finding.data["cause"]) == ("warning", "queueing")
    assert finding.data["seconds"]["prefill"] < 3
    assert "24 other requests in flight (key batch: 22, key web: 2)" in finding.message
    assert (finding.data["otherRequests"], finding.data["otherRequestsByKey"]) == (
        24,
        {"batch": 22, "web": 2},
    )
    assert "key batch" in finding.advice[-1]
    assert "maxBatchTokens" not in " ".join(finding.advice)


@pytest.mark.parametrize(
    "counters",
    [histogram(QUEUE, [0.25] * 400), prefills(57, 100)],
    ids=["all waits short", "only this prompt"],
)
def test_a_prefill_that_the_counters_prove_is_named_with_the_load(counters):
    finding = judge("", counters)
    assert finding.data["cause"] == "prefill"
    assert "24 other requests" in finding.message
    assert "when the model is idle" in finding.advice[0]


@pytest.mark.parametrize(
    ("samples", "load"),
    [
        ([], Load()),
        ([sample(Moment.NOT_SENT, 0), sample(Moment.AWAITING_REPLY, 1, admin=1)], Load()),
        ([sample(Moment.NOT_SENT, 1, admin=1)], Load(1, {"admin": 1}, 1)),
        ([sample(Moment.AWAITING_REPLY, 2, waiting=4, admin=1, a=5)], Load(5, {"a": 5}, 2)),
        ([sample(Moment.AWAITING_REPLY, 9, replicas=4, admin=9)], Load(8, {"admin": 8}, 2)),
        ([sample(Moment.NOT_SENT, 0), sample(Moment.RECEIVING_REPLY, 4, admin=1)], Load(3, {}, 0)),
    ],
)
def test_the_load_leaves_out_the_test_request_and_nothing_else(samples, load):
    assert load_of(samples, "admin") == load


def test_keys_that_the_caller_may_not_know_are_counted_without_names():
    assert Load(5, {"mine": 2}).describe() == "5 other requests in flight (key mine: 2, other callers: 3)"
    assert "only an admin key sees" in Load(5).describe()


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_timeout_names_the_load(has_begun):
    finding = judge_timeout("m", 60, has_begun=has_begun, model=BATCH[1].state, load=load_of(BATCH, "admin"))
    assert (finding.state, finding.data["otherRequests"]) == ("warning", 24)
    assert "key batch: 22" in finding.message
