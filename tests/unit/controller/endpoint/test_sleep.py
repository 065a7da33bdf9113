"""Endpoints sleep, wake and grow with their demand."""

import pytest

from roundhouse.api.demand import SECRET
from roundhouse.api.names import SYSTEM_NAMESPACE
from tests.support.controller.handles import ASLEEP, NEVER_STARTED, SERVING
from tests.support.kube.pods import LOADING, NO_GPU, READY, container
from tests.support.specs.rendering import env

OWN_LABELS = {"endpoint_namespace": "default", "endpoint_name": "model", "kind": "cold"}


def asleep(cluster):
    model = cluster.add_scripted_endpoint(scaling={"idleTimeout": "1m"})
    model.start_pod(READY)
    cluster.wait(60)
    assert model.summary() == ASLEEP
    return model


def test_it_sleeps_an_idle_timeout_after_its_last_use_and_a_held_request_wakes_it(cluster):
    model = cluster.serve(scaling={"idleTimeout": "1m"})
    cluster.wait(30)
    model.demand(idle_seconds=0.5)
    cluster.wait(58)
    assert model.replicas == 1
    cluster.wait()
    assert model.replicas == 0
    model.demand(in_flight=1)  # a request that is draining calls for no pod
    assert (model.replicas, model.summary()) == (0, ASLEEP)
    model.script_pods()
    model.demand(waiting=1)
    assert (model.replicas, model.summary()) == (1, ("Pending", "Scheduling", {"Available", "Progressing"}))


def test_it_stays_up_while_a_request_runs(cluster):
    model = cluster.serve(scaling={"idleTimeout": "1m"})
    model.demand(in_flight=1)
    cluster.skip(3600)
    assert model.replicas == 1
    model.demand()
    cluster.wait(60)
    assert model.replicas == 0


def test_it_stays_up_while_a_gateway_is_not_heard(cluster):
    model = cluster.serve(scaling={"idleTimeout": "15s"})
    cluster.gateway.disconnect()
    cluster.wait(20)
    assert model.replicas == 1
    cluster.gateway.reconnect()
    cluster.wait(3)
    assert model.replicas == 0


def test_the_requests_of_a_gateway_that_has_gone_no_longer_count(cluster):
    model = cluster.serve(scaling={"idleTimeout": "15s"})
    model.demand(in_flight=1)
    cluster.delete(cluster.gateway.pod)
    cluster.wait(15)
    assert model.summary() == ASLEEP


def test_a_replaced_token_is_taken_up(cluster):
    model = asleep(cluster)
    cluster.gateway.disconnect()
    cluster.delete(cluster.server.get("Secret", SECRET, SYSTEM_NAMESPACE))
    cluster.gateway.reconnect()
    model.demand(waiting=1)
    assert model.replicas == 1


def test_a_new_operator_counts_idle_time_only_from_its_own_start(cluster):
    model = cluster.serve(scaling={"idleTimeout": "1m"})
    cluster.wait(40)
    cluster.restart_operator()
    cluster.wait(58)
    assert model.replicas == 1
    cluster.wait(2)
    assert model.replicas == 0


def test_200_requests_at_once_cause_one_wake(cluster):
    model = asleep(cluster)
    model.script_pods(False)
    for waiting in range(1, 200):
        cluster.gateway.report("model@default", waiting=waiting)
    model.demand(waiting=200)
    cluster.settle()
    model.demand(in_flight=200)
    assert (model.summary(), len(model.created_pods)) == (SERVING, 2)
    assert cluster.operator.metric("roundhouse_endpoint_wakes_total", **OWN_LABELS) == 1
    assert cluster.operator.metric("roundhouse_endpoint_wake_duration_seconds_count", **OWN_LABELS) == 1
    seconds = cluster.operator.metric("roundhouse_endpoint_wake_duration_seconds_sum", **OWN_LABELS)
    assert seconds == pytest.approx(cluster.kubelet.start_seconds, abs=0.2)
    assert (model.status["lastWake"]["kind"], model.status["lastWake"]["seconds"]) == (
        "Cold",
        round(seconds, 3),
    )

    model.demand()
    cluster.wait(60)
    assert (model.summary(), model.pods, model.manifest["metadata"]["generation"]) == (ASLEEP, [], 1)


def test_a_start_outlasts_the_idle_timeout_and_its_clients(cluster):
    model = asleep(cluster)
    model.demand(waiting=1)
    pod = model.start_pod(LOADING)
    model.demand()
    cluster.skip(3600)
    assert model.replicas == 1
    model.report(pod, READY)
    assert model.summary() == SERVING
    cluster.wait(60)
    assert model.summary() == ASLEEP


def test_a_start_that_fails_gives_its_device_back_once_the_endpoint_is_idle(cluster):
    model = cluster.add_scripted_endpoint(scaling={"idleTimeout": "1m"})
    model.start_pod(container(state={"terminated": {"exitCode": 1}}))
    cluster.wait(55)
    assert model.replicas == 1
    cluster.wait(5)
    assert (model.replicas, model.status["failedStart"]["reason"]) == (0, "EngineCrashed")


def test_sleep_outlasts_an_edit_and_a_deleted_deployment_but_not_its_timeout(cluster):
    model = asleep(cluster)
    cluster.delete(model.deployment)
    assert (model.deployment["spec"]["replicas"], model.summary()) == (0, ASLEEP)
    model.edit(options={"maxModelLen": 1})
    assert (model.replicas, model.summary()) == (0, NEVER_STARTED)
    model.edit(scaling={})
    assert model.replicas == 1


def test_no_request_wakes_a_stopped_endpoint(cluster):
    model = asleep(cluster)
    model.edit(replicas=0)
    model.demand(waiting=1)
    assert (model.replicas, model.summary()) == (0, ("Stopped", "Stopped", set()))
    model.demand()
    model.edit(replicas=2)
    assert model.replicas == 2


def test_any_endpoint_can_be_unloaded_until_its_next_request(cluster):
    model = cluster.serve()
    model.demand(unload=True, in_flight=3)
    model.demand()
    assert (model.replicas, model.summary()) == (0, ASLEEP)
    model.demand(waiting=1)
    assert model.replicas == 1


def test_the_last_revision_still_wakes_beside_a_bad_edit(cluster):
    model = asleep(cluster)
    model.edit(env=env(NUM_SHARD="x"))
    assert model.summary() == ("Failed", "InvalidSetting", {"Available", "Degraded"})
    model.demand(waiting=1)
    assert (model.replicas, model.condition("Available")["status"]) == (1, "True")


def test_an_untried_revision_holds_requests_beside_a_bad_edit(cluster):
    model = asleep(cluster)
    model.edit(options={"maxModelLen": 1})
    model.edit(env=env(NUM_SHARD="x"))
    model.demand(waiting=1)
    assert (model.replicas, model.condition("Available")["status"]) == (1, "True")


@pytest.mark.parametrize(("reports", "replicas"), [([], 0), ([1], 1), ([1, 0], 1)])
def test_only_an_unasked_first_start_gives_up_for_want_of_room(cluster, reports, replicas):
    model = cluster.add_scripted_endpoint(scaling={"idleTimeout": "1h"})
    for waiting in reports:
        model.demand(waiting=waiting)
    model.start_pod(NO_GPU)
    assert model.replicas == replicas


def test_a_new_endpoint_without_room_sleeps_untried_until_a_request(cluster):
    cluster.set_gpus(0)
    model = cluster.serve(scaling={"idleTimeout": "10m"})
    assert (model.summary(), model.pods) == (NEVER_STARTED, [])
    cluster.set_gpus(1)
    model.demand(waiting=1)
    cluster.settle()
    assert model.summary() == SERVING


def test_pods_follow_concurrency_up_at_once_and_down_after_a_delay(cluster):
    model = cluster.serve(scaling={"maxReplicas": 3, "targetConcurrency": 2, "scaleDownDelay": "20s"})
    for in_flight, replicas in ((2, 1), (3, 2), (12, 3)):
        model.demand(in_flight=in_flight)
        assert model.replicas == replicas
    model.demand()
    cluster.wait(18)
    assert model.status["readyReplicas"] == 3
    cluster.wait(4)
    assert (len(model.pods), len(model.created_pods), model.manifest["metadata"]["generation"]) == (1, 3, 1)


def test_scaling_changes_no_revision(cluster):
    model = cluster.add_endpoint()
    revision = model.status["currentRevision"]
    model.edit(scaling={"maxReplicas": 3})
    assert (model.status["observedGeneration"], model.status["currentRevision"]) == (2, revision)
