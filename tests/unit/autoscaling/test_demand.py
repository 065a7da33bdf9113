"""Demand over several gateways, and the replicas that follow from it."""

import math
import random

import pytest
from pydantic import ValidationError

from roundhouse.api.demand import EndpointDemand
from roundhouse.api.durations import duration_seconds, format_duration
from roundhouse.api.endpoint import Spec
from roundhouse.autoscaling.demand import MAX_SILENCE_SECONDS, Demand, DemandTracker
from roundhouse.autoscaling.replicas import awake_replicas


def spec(replicas=1, **scaling):
    return Spec.model_validate({"model": "a/b", "replicas": replicas, "scaling": scaling})


def test_gateways_add_up_and_their_ages_become_times():
    tracker = DemandTracker(0)
    tracker.record_report("a", {"m": EndpointDemand(in_flight=2, waiting=1, waited_seconds=5)}, True, 100)
    tracker.record_report("b", {"m": EndpointDemand(waiting=3, waited_seconds=1, idle_seconds=50)}, True, 101)
    demand = tracker.demand_for("m")
    assert (demand.in_flight, demand.waiting, demand.waiting_since, demand.last_used) == (2, 4, 95, 101)
    assert tracker.record_report("b", {}, False, 102) == {}
    assert tracker.demand_for("other") == Demand()


def test_a_silent_gateway_is_unknown_and_not_zero_for_a_stated_time():
    tracker = DemandTracker(0)
    tracker.record_report("a", {"m": EndpointDemand(in_flight=1, unload=True)}, True, 10)
    for now in (20, 19 + MAX_SILENCE_SECONDS):
        tracker.record_silence("a", now)
        assert (
            tracker.demand_for("m").in_flight,
            tracker.demand_for("m").unload,
            tracker.demand_for("m").is_complete,
        ) == (
            1,
            False,
            False,
        )
    tracker.record_silence("a", 20 + MAX_SILENCE_SECONDS)
    assert (tracker.demand_for("m").in_flight, tracker.demand_for("m").is_complete) == (0, True)
    assert tracker.demand_for("m").last_used == 20 + MAX_SILENCE_SECONDS


def test_a_model_without_an_endpoint_is_kept_only_while_a_gateway_reports_something():
    tracker = DemandTracker(0, exists=lambda model: model == "kept")
    tracker.record_report("a", dict.fromkeys(("kept", "gone"), EndpointDemand(in_flight=1)), True, 10)
    assert tracker.demand_for("gone").in_flight == 1
    tracker.record_report("a", dict.fromkeys(("kept", "gone"), EndpointDemand()), False, 11)
    assert (tracker.demand_for("kept").last_used, tracker.demand_for("gone")) == (11, Demand())


def test_a_restarted_gateway_replaces_what_it_said():
    tracker = DemandTracker(0)
    tracker.record_report("a", {"m": EndpointDemand(waiting=1)}, True, 10)
    tracker.record_silence("a", 11)
    assert tracker.record_report("a", {}, True, 12).keys() == {"m"}
    assert (tracker.demand_for("m").waiting, tracker.demand_for("m").is_complete) == (0, True)


@pytest.mark.parametrize("seed", range(50))
def test_replicas_rise_at_once_and_fall_after_the_quiet_window(seed):
    rng = random.Random(seed)
    least, most, target = rng.randint(1, 3), rng.randint(1, 8), rng.randint(1, 5)
    settings = spec(least, maxReplicas=most, targetConcurrency=target, scaleDownDelay="10s")
    tracker, totals, replicas = DemandTracker(-100), [], least
    for now in range(200):
        totals.append(rng.choice([0, 0, totals[-1] if totals else 0, rng.randint(0, 30)]))
        tracker.record_report("a", {"m": EndpointDemand(in_flight=totals[-1])}, False, now)
        replicas = awake_replicas(settings, replicas, tracker.demand_for("m"), now)
        assert replicas == max(least, min(most, math.ceil(max(totals[-11:]) / target)))
        assert len(tracker.demand_for("m").peaks) <= 30


@pytest.mark.parametrize("demand", [Demand(is_complete=False), Demand(watched_since=950)])
def test_no_pod_goes_on_a_window_that_was_not_all_observed(demand):
    assert awake_replicas(spec(maxReplicas=5), 4, demand, 1000) == 4
    assert awake_replicas(spec(maxReplicas=2), 4, demand, 1000) == 2


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5m", 90), ("1500ms", 1.5)])
def test_durations(text, seconds):
    assert duration_seconds(spec(idleTimeout=text).scaling.idle_timeout) == seconds
    assert duration_seconds(format_duration(seconds)) == round(seconds)


@pytest.mark.parametrize("text", [300, "300", "5 min", "1d", "-1s", "0s", "", "10m\n"])
def test_what_is_no_timeout_is_refused(text):
    with pytest.raises(ValidationError, match="must be"):
        spec(idleTimeout=text)


def test_a_token_that_one_gateway_reports_as_refused_is_urgent():
    tracker = DemandTracker(0)
    tracker.record_report("a", {"m": EndpointDemand(waiting=1)}, True, 10)
    before = tracker.record_report("b", {"m": EndpointDemand(token_refused=True)}, True, 11)["m"]
    assert tracker.demand_for("m").token_refused
    assert tracker.demand_for("m").urgent_signals != before.urgent_signals
