"""A write that the API server refuses is reported if the refusal lasts, and is tried again."""

from itertools import pairwise

import pytest

from tests.support.controller.handles import SERVING

INVALID_POD = 'Deployment.apps "model" is invalid: spec.template.spec.dnsPolicy: Unsupported value'


@pytest.mark.parametrize(
    ("code", "message", "reason"),
    [
        (403, "denied by a policy", "Refused"),
        (422, "denied by a policy", "Refused"),
        (500, "failed calling webhook", "Refused"),
        (403, "exceeded quota: q", "QuotaExceeded"),
    ],
)
def test_a_refused_child_is_reported_and_nothing_starts_without_it(cluster, code, message, reason):
    refusal = cluster.server.refuse("apply", "NetworkPolicy", code, message)
    model = cluster.add_endpoint()
    assert (model.condition("Configured")["reason"], model.deployment) == (reason, None)
    assert message in model.condition("Configured")["message"]
    assert ("Warning", reason) in model.events

    refusal.lift()
    cluster.settle()
    assert model.summary() == SERVING


def test_what_runs_can_be_scaled_beside_a_refused_child(cluster):
    model = cluster.serve()
    cluster.server.refuse("apply", "PodDisruptionBudget")
    model.edit(replicas=2)
    assert (model.replicas, model.condition("Configured")["reason"]) == (2, "Refused")


def test_a_passing_failure_is_retried_with_back_off_and_never_shown(cluster):
    model = cluster.serve()
    outage = cluster.server.refuse("apply", "Deployment", 503, "etcd is busy")
    with cluster.recording_writes() as writes:
        model.edit(replicas=2)
        cluster.wait(65)
    attempts = [write.timestamp for write in writes if write.kind == "Deployment"]
    pauses = [round(later - earlier) for earlier, later in pairwise(attempts)]
    assert pauses[-7:] == [1, 2, 4, 8, 15, 15, 15]

    outage.lift()
    cluster.wait(18)
    assert model.status["readyReplicas"] == 2
    assert "Failed" not in [status["phase"] for status in model.status_history]


def test_a_failed_status_write_is_retried_and_its_events_are_posted_once(cluster):
    model = cluster.serve()
    cluster.server.refuse("apply", "InferenceEndpoint", 500, times=4)
    model.edit(replicas=0)
    cluster.wait(5)
    assert (model.status["phase"], model.events.count(("Normal", "Stopped"))) == ("Stopped", 1)


def test_refused_events_hinder_nothing(cluster):
    cluster.server.refuse("create", "Event")
    model = cluster.serve()
    assert (model.summary(), model.events) == (SERVING, [])
    assert not cluster.operator.metric("roundhouse_operator_reconciles_total", result="error")


def test_a_refused_deletion_is_retried(cluster):
    model = cluster.serve(replicas=2)
    refusal = cluster.server.refuse("delete", "PodDisruptionBudget")
    model.edit(replicas=1)
    refusal.lift()
    cluster.wait(15)
    assert (model.children("PodDisruptionBudget"), len(model.pods), model.summary()) == ([], 1, SERVING)


def test_an_invalid_pod_is_not_sent_again_and_the_last_revision_keeps_running(cluster):
    model = cluster.serve()
    before = model.pod_uids
    cluster.server.refuse(
        "*", "Deployment", 422, INVALID_POD, when=lambda each: "Sometimes" in str(each.body)
    )
    model.edit(podTemplate={"spec": {"dnsPolicy": "Sometimes"}})
    with cluster.recording_writes() as writes:
        model.edit(replicas=2)
        cluster.settle()
    assert {write.code for write in writes} == {200}
    assert model.summary() == ("Failed", "Rejected", {"Available", "Degraded"})
    assert before < model.pod_uids

    model.edit(podTemplate=None)
    assert model.summary() == SERVING


def test_one_endpoints_failures_hold_up_no_other(cluster):
    cluster.server.refuse("apply", "*", 500, when=lambda each: each.name.startswith("broken"))
    for number in range(10):
        cluster.add_endpoint(f"broken-{number}")
    assert cluster.serve().summary() == SERVING
