"""Requests are not held for an endpoint whose namespace is being deleted, although the endpoint lingers."""

from tests.support.controller.handles import ASLEEP, SERVING
from tests.support.kube.pods import LOADING

TERMINATING = ("Failed", "NamespaceTerminating", {"Degraded"})


def asleep(cluster, name, **spec):
    model = cluster.serve(name, **spec)
    model.demand(unload=True)
    model.demand()
    assert model.summary() == ASLEEP
    return model


def checks(cluster):
    return [request for request in cluster.server.requests if request.kind == "Event" and request.is_dry_run]


def test_held_requests_are_answered_within_a_second_and_running_ones_end_whole(cluster):
    cluster.restart_operator({"watchNamespaces": ["default", "other"]})
    serving, elsewhere = cluster.serve("serving"), cluster.serve("elsewhere", namespace="other")
    loading = cluster.add_scripted_endpoint("loading")
    loading.start_pod(LOADING)
    held, running = loading.request(), serving.request(seconds=10)
    cluster.wait(3)
    assert held.state == "held"

    cluster.server.terminating_namespaces.add("default")
    with cluster.recording_writes() as writes:
        cluster.wait(1.1)
        assert "its namespace default is being deleted" in held.state
        assert (loading.summary(), serving.summary(), elsewhere.summary()) == (
            TERMINATING,
            TERMINATING,
            SERVING,
        )
        assert loading.status["observedGeneration"] == loading.manifest["metadata"]["generation"]
        cluster.delete(*serving.pods)
        cluster.wait(8)
    assert running.state == "served"
    assert {write.kind for write in writes} == {"InferenceEndpoint", "Event"}


def test_a_later_request_for_a_sleeping_endpoint_is_answered(cluster):
    model = asleep(cluster, "model")
    cluster.server.terminating_namespaces.add("default")
    cluster.controllers.is_paused = (
        True  # A ReplicaSet does not report that such a namespace refuses its pod.
    )
    request = model.request()
    cluster.wait(0.3)
    assert "NamespaceTerminating" in request.state


def test_stopping_pods_give_it_away_also_to_a_new_operator(cluster):
    sleeping, draining = asleep(cluster, "sleeping"), cluster.serve("draining")
    draining.request(seconds=60)
    cluster.server.terminating_namespaces.add("default")
    cluster.delete(*draining.pods)
    assert sleeping.summary() == TERMINATING
    cluster.restart_operator()
    assert sleeping.summary() == TERMINATING


def test_a_new_namespace_of_the_same_name_is_served(cluster):
    old = asleep(cluster, "model")
    cluster.server.terminating_namespaces.add("default")
    old.request()
    cluster.wait()
    old.delete()
    cluster.server.terminating_namespaces.clear()
    assert cluster.serve("model").summary() == SERVING


def test_a_namespace_is_checked_once_a_second_and_only_while_requests_wait(cluster):
    models = [cluster.add_scripted_endpoint(name) for name in ("a", "b", "c")]
    assert checks(cluster) == []
    requests = [model.request() for model in models]
    cluster.wait(10)
    assert len(checks(cluster)) == 10
    for request in requests:
        cluster.gateway.abandon(request)
    cluster.wait(10)
    assert len(checks(cluster)) == 11
