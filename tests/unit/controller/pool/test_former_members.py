"""The pods that a pool still waits for after their endpoint, or the pool itself, has gone."""

import pytest

from roundhouse.controller.pool.former_members import STOP_EXPECTED_SECONDS
from tests.support.controller.shared_pool import STANDBY, finish, member, shared_pool

BOTH_KINDS = pytest.mark.parametrize("sharing", [None, STANDBY], ids=["whole", "shared"])


def troubles(pool):
    """Return every reason for which the pool was ever Degraded."""
    conditions = (each for status in pool.status_history for each in status["conditions"])
    return {each["reason"] for each in conditions if (each["type"], each["status"]) == ("Degraded", "True")}


def leaving(pool):
    return [each["endpoint"] for each in pool.status.get("leaving", ())]


@pytest.mark.parametrize(
    ("sharing", "leave"),
    [
        pytest.param(None, lambda model: model.delete(), id="deleted"),
        pytest.param(None, lambda model: model.edit(pool=None, accelerator={"type": "cpu"}), id="left"),
        pytest.param(STANDBY, lambda model: model.delete(), id="deleted, shared"),
    ],
)
def test_a_former_members_draining_pod_is_the_pools_own(cluster, sharing, leave):
    pool = shared_pool(cluster, sharing=sharing)
    former, waiter = member(cluster, "former"), member(cluster, "waiter")
    running = former.request(seconds=STOP_EXPECTED_SECONDS + 10)
    leave(former)
    held = waiter.request()
    cluster.restart_operator()
    cluster.wait(STOP_EXPECTED_SECONDS + 2)
    assert (pool.status["capacity"], leaving(pool), pool.holders) == (1, ["former@default"], ["waiter"])
    assert "former@default to finish running requests" in waiter.condition("Ready")["message"]
    finish(cluster, running, held)
    assert troubles(pool) == set()


def test_a_deleted_members_draining_pod_counts_against_the_capacity(cluster):
    shared_pool(cluster, 2, sharing=None, capacity=1)
    former, waiter = member(cluster, "former"), member(cluster, "waiter")
    running = former.request(seconds=8)
    former.delete()
    held = waiter.request()
    cluster.wait(5)
    assert held.state == "held"
    finish(cluster, running, held)


def test_a_former_members_pod_that_runs_on_is_an_outside_pod(cluster):
    pool = shared_pool(cluster, 2, sharing=None)
    model = member(cluster, "model")
    pods = model.pod_uids
    pool.edit(namespaces=["another"])
    cluster.wait(STOP_EXPECTED_SECONDS)
    assert (pool.status["capacity"], leaving(pool), troubles(pool)) == (1, [], {"DevicesTaken"})
    assert model.pod_uids == pods


def test_another_pools_draining_pod_is_an_outside_pod(cluster):
    pool = shared_pool(cluster, 2, sharing=None, capacity=1)
    other = cluster.add_pool("other", capacity=1)
    model = member(cluster, "model")
    model.edit(pool={"name": "other"})
    cluster.server.delay_deletion(*model.pods)
    model.delete()
    cluster.poke()
    assert (leaving(pool), leaving(other)) == ([], ["model@default"])


@BOTH_KINDS
def test_a_pool_that_is_made_again_in_mid_swap_fails_no_request(cluster, sharing):
    pool = shared_pool(cluster, sharing=sharing)
    victim, waiter = member(cluster, "victim"), member(cluster, "waiter")
    running, held = victim.request(seconds=15), waiter.request()
    cluster.wait(2)
    pool.delete()
    late = victim.request()
    cluster.wait(2)
    pool = cluster.add_pool(sharing=sharing)
    finish(cluster, running, held, late)
    assert troubles(pool) == set()


def test_a_pool_that_returns_much_later_knows_its_members_pods(cluster):
    pool = shared_pool(cluster, sharing=None)
    model = member(cluster, "model")
    pods = model.pod_uids
    pool.delete()
    cluster.wait(30)
    cluster.restart_operator()
    assert model.condition("Configured")["reason"] == "PoolNotFound"
    pool = cluster.add_pool()
    assert (pool.holders, model.pod_uids, troubles(pool)) == (["model"], pods, set())


def test_the_placeholders_of_a_pool_that_stops_sharing_are_its_own(cluster):
    pool = shared_pool(cluster)
    model = member(cluster, "model")
    running = model.request(seconds=5)
    pool.edit(sharing=None)
    finish(cluster, running, model.request())
    assert troubles(pool) == set()
