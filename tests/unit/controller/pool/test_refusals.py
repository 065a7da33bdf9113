"""A pool whose spec cannot be read, or whose writes the API server refuses."""

from itertools import count

import pytest

from roundhouse.api.names import SYSTEM_NAMESPACE
from roundhouse.controller.workqueue import MAX_RETRY_SECONDS
from roundhouse.kube.client import ApiError
from tests.support.controller.handles import SERVING
from tests.support.controller.shared_pool import finish, member, shared_pool, standby_pair
from tests.support.kube.pods import name_of

MEMBER = {"pool": {"name": "lab"}}


def degraded(pool):
    condition = pool.condition("Degraded")
    return condition["reason"], condition.get("message")


def test_an_invalid_pool_and_its_members_name_the_field(cluster):
    pool = shared_pool(cluster, sharing=None)
    model = member(cluster, "model")
    pods = model.pod_uids
    pool.edit(eviction="Newest")
    ready, configured = pool.condition("Ready"), model.condition("Configured")
    assert (ready["status"], ready["reason"], configured["reason"]) == ("False", "InvalidSpec", "PoolRefused")
    assert "eviction" in ready["message"]
    assert "eviction" in configured["message"]
    assert pool.status["observedGeneration"] == pool.manifest["metadata"]["generation"]
    assert (pool.holders, pool.events.count(("Warning", "InvalidSpec"))) == (["model"], 1)

    pool.edit(eviction=None)
    assert (degraded(pool)[0], model.summary(), model.pod_uids) == ("Healthy", SERVING, pods)


def test_an_invalid_pool_gives_up_its_shared_devices(cluster):
    pool = shared_pool(cluster)
    member(cluster, "model")
    pool.edit(eviction="Newest")
    cluster.wait(5)
    assert cluster.runtime.placeholders == []


def test_a_refused_status_is_reported_and_evicts_nobody(cluster):
    pool = shared_pool(cluster, sharing=None)
    holder, waiter = member(cluster, "holder"), member(cluster, "waiter")
    policy = cluster.server.refuse("apply", "AcceleratorPool", message="frozen")
    request = waiter.request()
    cluster.wait(10)
    (message,) = pool.event_messages("Refused")
    assert message.endswith("frozen")
    assert waiter.condition("Ready")["message"] == message
    assert (holder.summary(), holder.event_messages("Evicted")) == (SERVING, [])
    policy.lift()
    finish(cluster, request)


def test_a_refused_status_stops_no_pod_that_is_joining(cluster):
    pool = shared_pool(cluster, sharing=None)
    model = cluster.serve()
    cluster.server.refuse("apply", "AcceleratorPool")
    model.edit(**MEMBER)
    assert (model.replicas, pool.holders) == (1, [])


def test_a_stored_release_goes_on_while_the_status_is_refused(cluster):
    pool = shared_pool(cluster, sharing=None)
    policy = cluster.server.refuse("patch", "Pod", message="frozen")
    model = cluster.add_endpoint(**MEMBER)
    (pod,) = model.pods
    assert degraded(pool) == (
        "Refused",
        f"the operator may not change pod {name_of(pod)}, and retries: frozen",
    )
    cluster.server.refuse("apply", "AcceleratorPool")
    policy.lift()
    pool.edit(minResidency="2s")
    cluster.wait(3)
    assert model.summary() == SERVING


def test_a_node_drain_goes_on_while_the_status_is_refused(cluster):
    shared_pool(cluster)
    model = member(cluster, "model")
    pods = model.pod_uids
    cluster.server.refuse("apply", "AcceleratorPool")
    cluster.delete(*cluster.runtime.placeholders)
    cluster.wait(3)
    assert (cluster.runtime.placeholders, pods & model.pod_uids) == ([], set())


def test_a_refused_deletion_of_a_members_pod_is_reported_until_it_works(cluster):
    pool, on_standby, awake = standby_pair(cluster)
    (pod,) = on_standby.pods
    policy = cluster.server.refuse(
        "delete", "Pod", message="kept", when=lambda each: each.name == name_of(pod)
    )
    cluster.controllers.is_paused = True
    cluster.delete(*cluster.runtime.placeholders)
    assert degraded(pool) == ("Refused", f"the operator may not change pod {name_of(pod)}, and retries: kept")
    assert awake.pods == []
    policy.lift()
    cluster.wait(MAX_RETRY_SECONDS)
    assert degraded(pool)[0] == "Healthy"


@pytest.mark.parametrize("verb", ["apply", "patch", "delete"])
def test_a_refused_write_to_one_placeholder_is_reported_and_stops_no_other(cluster, verb):
    attempts = count()

    def is_for_first_node(request):
        pod = cluster.server.find("Pod", request.name, request.namespace) or request.body
        is_placeholder = request.namespace == SYSTEM_NAMESPACE and "placeholder" in request.name
        if is_placeholder and pod["metadata"]["annotations"]["roundhouse.dev/node"] == "a":
            raise ApiError(500, f"webhook failed, request {next(attempts)}")

    cluster.set_gpus(1, "a")
    cluster.server.patch(cluster.server.get("Node", "node", ""), {"metadata": {"labels": {"team": "other"}}})
    policy = cluster.server.refuse(verb, "Pod", when=is_for_first_node)
    pool = shared_pool(cluster)
    model = cluster.add_endpoint(**MEMBER, nodeSelector={"team": "other"})
    cluster.wait(5)
    assert model.summary() == SERVING
    reason, message = degraded(pool)
    assert (reason, message.endswith("webhook failed, request 0")) == ("Refused", True)
    assert next(attempts) < 100  # its changing words cause no loop of status writes
    policy.lift()
    cluster.wait(MAX_RETRY_SECONDS)
    assert degraded(pool)[0] == "Healthy"


@pytest.mark.parametrize("write", [("patch", "Pod", 409), ("apply", "AcceleratorPool", 503)])
def test_a_write_that_fails_once_is_not_reported(cluster, write):
    pool = shared_pool(cluster, sharing=None)
    cluster.server.refuse(*write, "one hiccup", times=1)
    model = member(cluster, "model")
    assert (model.summary(), pool.event_messages("Refused")) == (SERVING, [])
    assert "one hiccup" not in str(pool.status_history)
