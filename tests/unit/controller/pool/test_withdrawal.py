"""Nodes that stop advertising devices, for a moment or for good."""

import pytest

from roundhouse.scheduler.withdrawal import NO_CAPACITY_GRACE_SECONDS, UNHEALTHY_GRACE_SECONDS
from tests.support.controller.handles import SERVING
from tests.support.controller.shared_pool import STANDBY, finish, member, shared_pool, standby_pair
from tests.support.kube.pods import GPU

BOTH_KINDS = pytest.mark.parametrize("sharing", [None, STANDBY], ids=["whole", "shared"])


def stop_device_plugin(cluster):
    """Do as the kubelet does: keep the node's capacity, and make nothing allocatable."""
    node = cluster.server.get("Node", "node", "")
    cluster.server.set_status(node, node["status"] | {"allocatable": {GPU: "0"}})


def health(pool):
    return pool.status["capacity"], pool.condition("Ready")["status"], pool.condition("Degraded")["reason"]


@BOTH_KINDS
def test_withdrawn_devices_evict_their_holder_until_they_return(cluster, sharing):
    pool = shared_pool(cluster, sharing=sharing)
    model = member(cluster, "model")
    cluster.set_gpus(0)
    cluster.wait(20)
    assert (health(pool), pool.holders, model.pods) == ((0, "False", "NoDevices"), [], [])
    (eviction,) = model.event_messages("Evicted")
    assert "node node has too few" in eviction
    assert cluster.runtime.placeholders == []

    cluster.set_gpus(1)
    cluster.settle()
    assert (health(pool), model.summary()) == ((1, "True", "Healthy"), SERVING)


@BOTH_KINDS
def test_a_kubelet_that_restarts_stops_no_pod_and_fails_no_request(cluster, sharing):
    pool = shared_pool(cluster, sharing=sharing)
    holder, sleeper = member(cluster, "holder"), member(cluster, "sleeper")
    pods = holder.pod_uids
    cluster.set_gpus(0)
    cluster.wait()
    request = sleeper.request()
    cluster.wait(NO_CAPACITY_GRACE_SECONDS - 2)
    assert (health(pool), pool.holders, holder.pod_uids) == ((1, "True", "NoDevices"), ["holder"], pods)
    assert "no healthy device (node)" in sleeper.condition("Ready")["message"]
    cluster.set_gpus(1)
    finish(cluster, request)


def test_a_device_plugin_gets_minutes_to_return_even_if_the_operator_restarts(cluster):
    pool = shared_pool(cluster, sharing=None)
    member(cluster, "model")
    stop_device_plugin(cluster)
    cluster.restart_operator()
    cluster.wait(UNHEALTHY_GRACE_SECONDS - 5)
    assert (health(pool), pool.holders) == ((1, "True", "NoDevices"), ["model"])
    cluster.wait(10)
    assert (health(pool), pool.holders) == ((0, "False", "NoDevices"), [])


def test_withdrawn_devices_end_a_standby(cluster):
    pool, on_standby, _ = standby_pair(cluster)
    cluster.set_gpus(0)
    cluster.wait(20)
    assert (pool.on_standby, on_standby.pods, cluster.runtime.placeholders) == ([], [], [])
    assert "has lost devices" in on_standby.event_messages("StandbyEnded")[0]


@BOTH_KINDS
def test_a_node_that_loses_some_devices_keeps_the_pinned_member_and_then_the_highest_priority(
    cluster, sharing
):
    pool = shared_pool(cluster, 3, sharing, maxPriority=1, allowPinned=True)
    for name, membership in {"low": {}, "high": {"priority": 1}, "pinned": {"pinned": True}}.items():
        member(cluster, name, pool={"name": "lab"} | membership)
    cluster.set_gpus(2)
    cluster.wait(3)
    assert (pool.status["capacity"], pool.holders) == (2, ["high", "pinned"])
    cluster.set_gpus(0)
    cluster.wait(20)
    assert (health(pool), pool.holders) == ((0, "False", "NoDevices"), ["pinned"])
