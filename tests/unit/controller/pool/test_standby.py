"""Swaps in a pool with sharing when nothing fails, and what ends a standby."""

import pytest

from roundhouse.api.names import ENGINE_STATE_LABEL, SUSPENSION_ANNOTATION
from roundhouse.api.quantities import GIB
from roundhouse.controller.pool.deleted import RECREATION_GRACE_SECONDS
from tests.support.controller.handles import ASLEEP, ON_STANDBY, SERVING
from tests.support.controller.shared_pool import (
    DEVICE,
    STANDBY,
    ask,
    finish,
    member,
    shared_pool,
    slow,
    standby_pair,
    wait_until,
)
from tests.support.kube.pods import container, label_of, name_of


def describe(write):
    """Return a write to a pod as its member and its new engine state, and any other write as its kind."""
    state = write.kind == "Pod" and label_of(write.body, ENGINE_STATE_LABEL)
    return f"{write.name.partition('-')[0]} {state}" if state else write.kind


def test_two_members_swap_and_keep_their_pods(cluster):
    pool, first, second = standby_pair(cluster)
    pods = first.pod_uids | second.pod_uids
    for woken, displaced in [(first, second), (second, first)]:
        ask(cluster, woken)
        assert (pool.holders, pool.on_standby) == ([woken.name], [displaced.name])
        assert displaced.summary() == ON_STANDBY
    assert first.pod_uids | second.pod_uids == pods
    assert [reason for kind, reason in first.events + second.events if kind == "Warning"] == []
    suspend, resume = ["/reset_mm_cache", "/sleep"], ["/wake_up", "/v1/completions"]
    assert cluster.engines.process_of(first).calls == suspend + resume + suspend


def test_a_swap_writes_one_decision_and_five_states_and_waits_for_no_timer(cluster):
    _, first, _ = standby_pair(cluster)
    cluster.engines.suspend_seconds = cluster.engines.resume_seconds = 0
    with cluster.recording_writes() as writes:
        request = ask(cluster, first)
    steps = [describe(write) for write in writes if write.kind in ("Pod", "AcceleratorPool")]
    assert steps[:6] == [
        "AcceleratorPool",
        *("second draining", "second suspending", "second suspended"),
        *("first resuming", "first awake"),
    ]
    # On the virtual clock, only a round trip to the API server or a watch event takes time: a millisecond.
    assert request.waited_seconds < 0.0105


def test_the_metrics_tell_a_resume_from_a_cold_start(cluster):
    _, first, _ = standby_pair(cluster)
    request = ask(cluster, first)

    def metric(name, **labels):
        return cluster.operator.metric(f"roundhouse_{name}", **labels)

    own = {"endpoint_namespace": "default", "endpoint_name": "first"}
    other = own | {"endpoint_name": "second"}
    assert metric("endpoint_wakes_total", **own, kind="standby") == 1
    assert metric("endpoint_wakes_total", **own, kind="cold") is None
    assert metric("endpoint_wakes_total", **other, kind="cold") == 1
    seconds = metric("endpoint_wake_duration_seconds_sum", **own, kind="standby")
    assert seconds == pytest.approx(request.waited_seconds, abs=0.005)

    node = {"pool": "lab", "node": "node"}
    assert metric("pool_standby_members", pool="lab") == 1
    pod = {"model": "first@default", "endpoint_pod": name_of(first.heads[0])}
    assert metric("endpoint_share_bytes", **own, **pod, UUID=DEVICE) == 72 * GIB
    assert metric("pool_device_memory_bytes", **node, slot="0") == 80 * GIB
    assert metric("pool_device_memory_used_bytes", **node, slot="0") == 73.5 * GIB
    assert metric("pool_standby_memory_bytes", **node) == 1024 * GIB
    # The woken engine keeps its copy of the weights, so both members count.
    assert metric("pool_standby_memory_used_bytes", **node) == 2 * 2 * 72 * GIB
    assert metric("pool_condition", pool="lab", condition="Ready", reason="Serving") == 1


def test_three_members_are_awake_on_one_device_and_start_one_at_a_time(cluster):
    pool = shared_pool(cluster)
    sizes = {"chat": 60, "embedder": 10, "reranker": 10}
    cluster.controllers.is_paused = True  # so that the three pods appear at once
    members = [
        cluster.add_endpoint(
            name, pool={"name": "lab"}, accelerator={"type": "nvidia", "memory": f"{size}Gi"}
        )
        for name, size in sizes.items()
    ]
    cluster.controllers.is_paused = False
    for _ in range(3):
        finish(cluster, *(each.request() for each in members))
    cluster.settle()

    assert [each.summary() for each in members] == [SERVING] * 3
    assert (pool.holders, pool.event_messages("Evicted")) == (list(sizes), [])
    bindings = [cluster.engines.process_of(each).pod for each in members]
    assert [(pod.device_ids, pod.share // GIB) for pod in bindings] == [
        ((DEVICE,), s) for s in sizes.values()
    ]
    assert len(cluster.runtime.placeholders) == 1


@pytest.mark.slow
def test_nothing_is_drained_until_the_pools_status_holds_the_swap(cluster):
    _, first, second = standby_pair(cluster)
    refusal = cluster.server.refuse("apply", "AcceleratorPool", 500)
    request = first.request()
    cluster.wait(5)
    assert (first.engine_states, second.engine_states) == (["suspended"], ["awake"])
    refusal.lift()
    finish(cluster, request)


def test_a_suspend_waits_for_the_requests_of_every_gateway_even_a_terminating_one(cluster):
    _, first, second = standby_pair(cluster)
    other_gateway = cluster.add_gateway()
    long_request = second.request(seconds=20, gateway=other_gateway)
    cluster.server.delay_deletion(other_gateway.pod)
    cluster.server.delete(other_gateway.pod)
    request = first.request()
    cluster.wait(15)
    assert (second.engine_states, request.state) == (["draining"], "held")
    finish(cluster, long_request, request)
    assert second.engine_states == ["suspended"]


@pytest.mark.slow
def test_a_gateway_that_starts_during_a_drain_is_asked_too(cluster):
    _, first, second = standby_pair(cluster)
    requests = [second.request(seconds=4), first.request()]
    cluster.wait()
    late_gateway = cluster.add_gateway()
    late_gateway.disconnect()
    cluster.wait(4)
    assert (requests[0].state, second.engine_states) == ("served", ["draining"])
    late_gateway.reconnect()
    finish(cluster, *requests)
    assert second.engine_states == ["suspended"]


@pytest.mark.parametrize("case", ["starting", *map(slow, ["deleted", "pulling"])])
def test_a_gateway_that_can_have_no_client_is_not_waited_for(cluster, case):
    _, first, second = standby_pair(cluster)
    other_gateway = cluster.add_gateway()
    other_gateway.disconnect()
    request = first.request()
    cluster.wait(2)
    if case == "deleted":
        cluster.server.delete(other_gateway.pod)
    else:
        state = {"running": {}} if case == "starting" else {"waiting": {"reason": "ContainerCreating"}}
        status = container(state=state, started=False) | {"podIP": other_gateway.address}
        cluster.server.set_status(other_gateway.pod, status)
    cluster.wait()
    assert (request.state, second.engine_states) == ("served", ["suspended"])


def test_a_gateway_that_remains_on_a_dead_node_is_not_waited_for(cluster):
    _, first, second = standby_pair(cluster)
    dead = cluster.add_gateway()
    dead.disconnect()
    cluster.server.delay_deletion(dead.pod)
    cluster.server.delete(dead.pod)
    cluster.wait(70)
    ask(cluster, first)
    assert second.engine_states == ["suspended"]


def test_a_drain_is_called_off_when_its_member_gets_the_device_back(cluster):
    _, first, second = standby_pair(cluster)
    long_request, request = second.request(seconds=30), first.request()
    cluster.wait(2)
    first_id = second.heads[0]["metadata"]["annotations"][SUSPENSION_ANNOTATION]
    cluster.gateway.abandon(request)
    first.delete()
    finish(cluster, second.request())
    assert (long_request.state, cluster.engines.process_of(second).calls) == ("running", [])

    finish(cluster, long_request, member(cluster, "third").request())
    assert second.engine_states == ["suspended"]
    assert second.heads[0]["metadata"]["annotations"][SUSPENSION_ANNOTATION] != first_id


@pytest.mark.slow
def test_a_member_that_is_asked_for_while_it_falls_asleep_is_woken_only_afterwards(cluster):
    _, first, second = standby_pair(cluster)
    pods = second.pod_uids
    cluster.engines.suspend_seconds = 10
    request = first.request()
    cluster.wait()
    assert second.engine_states == ["suspending"]
    cluster.gateway.abandon(request)
    first.delete()
    finish(cluster, second.request())
    assert second.pod_uids == pods


@pytest.mark.slow
def test_only_a_members_last_replica_goes_on_standby(cluster):
    pool = shared_pool(cluster, devices=2)
    pair = member(cluster, "pair", replicas=2)
    large = member(cluster, "large", accelerator={"type": "nvidia", "count": 2})
    ask(cluster, large)
    assert (pool.on_standby, pair.engine_states, len(pair.pods)) == (["pair"], ["suspended"], 1)
    assert len(set(cluster.engines.process_of(large).pod.device_ids)) == 2


@pytest.mark.slow
def test_a_member_that_opts_out_loses_its_pod(cluster):
    pool = shared_pool(cluster)
    first = member(cluster, "first", pool={"name": "lab", "standby": False})
    ask(cluster, member(cluster, "second"))
    assert (first.pods, first.summary(), pool.on_standby) == ([], ASLEEP, [])


ENDINGS = {
    "edited": lambda cluster, model: model.edit(options={"maxModelLen": 512}),
    "unloaded": lambda cluster, model: model.demand(unload=True),
    "stopped": lambda cluster, model: model.edit(replicas=0),
    "idle": lambda cluster, model: cluster.skip(3600),
    "deleted": lambda cluster, model: model.delete(),
    "pod deleted": lambda cluster, model: cluster.delete(model.heads[0]),
}


@pytest.mark.parametrize(
    "ending", ["edited", *map(slow, ["deleted", "unloaded", "stopped", "idle", "pod deleted"])]
)
def test_a_standby_ends_without_a_failure_and_leaves_the_awake_member_alone(cluster, ending):
    pool, first, second = standby_pair(cluster, scaling={"idleTimeout": "30m"})
    pods = second.pod_uids
    ENDINGS[ending](cluster, first)
    cluster.settle()
    assert (first.pods, pool.on_standby, pool.status.get("leaving", [])) == ([], [], [])
    assert (second.pod_uids, second.summary(), pool.event_messages("StandbyFailed")) == (pods, SERVING, [])
    if ending not in ("stopped", "deleted"):
        first.demand()
        ask(cluster, first)


def test_the_pod_of_a_deleted_member_keeps_its_share_until_it_is_gone(cluster):
    pool, first, second = standby_pair(cluster)
    pods = first.pod_uids
    long_request = second.request(seconds=60)
    second.delete()
    request = first.request()
    cluster.wait(50)
    assert [each["pod"] for each in pool.status["leaving"]] == [name_of(second.pods[0])]
    finish(cluster, long_request, request)
    assert (first.pod_uids, pool.event_messages("DevicesTaken")) == (pods, [])


@pytest.mark.slow
def test_a_member_that_moves_to_another_pool_leaves_its_device_first(cluster):
    pool, first, second = standby_pair(cluster)
    cluster.set_gpus(1, node="other")
    cluster.server.patch(cluster.server.get("Node", "other", ""), {"metadata": {"labels": {"team": "web"}}})
    pool.edit(nodeSelector={"team": "lab"})
    cluster.add_pool("web", nodeSelector={"team": "web"}, sharing=STANDBY)
    long_request = second.request(seconds=20)
    second.edit(pool={"name": "web"})
    finish(cluster, long_request, first.request(), second.request())
    assert cluster.engines.process_of(second).pod.device_ids == ("GPU-other-0",)


@pytest.mark.slow
def test_each_pod_of_a_group_gets_whole_devices_and_none_goes_on_standby(cluster):
    pool = shared_pool(cluster, devices=2)
    group = member(cluster, "group", workers=[{"name": "w", "pods": 1}])
    devices = sorted(process.pod.device_ids for process in cluster.engines.processes.values())
    assert devices == [(DEVICE,), ("GPU-node-1",)]
    ask(cluster, member(cluster, "small", "4Gi"))
    assert (group.pods, pool.on_standby) == ([], [])


def test_sharing_is_turned_on_and_off_while_members_serve(cluster):
    pool = shared_pool(cluster, sharing=None)
    first, second = member(cluster, "first"), member(cluster, "second")
    for sharing in ({"standbyMemory": "1Ti"}, None):
        long_request = first.request(seconds=20)
        cluster.wait()
        pool.edit(sharing=sharing)
        request = first.request()
        cluster.wait(10)
        # The old pod still has the device, so no other pod may be on the node yet.
        assert [name_of(pod) for pod in first.pods if "nodeName" in pod["spec"]] == [long_request.pod.name]
        finish(cluster, long_request, request)
        ask(cluster, second)
        assert first.engine_states == (["suspended"] if sharing else [])
        ask(cluster, first)
    assert cluster.runtime.placeholders == []


def test_a_deleted_pool_stops_its_members_before_it_gives_up_the_device(cluster):
    pool, first, second = standby_pair(cluster)
    long_request = second.request(seconds=RECREATION_GRACE_SECONDS + 20)
    pool.delete()
    cluster.wait(RECREATION_GRACE_SECONDS + 10)
    assert (first.pods, len(cluster.runtime.placeholders)) == ([], 1)
    finish(cluster, long_request)
    wait_until(cluster, lambda: not cluster.runtime.placeholders)
    assert second.pods == []


@pytest.mark.slow
def test_a_pool_at_rest_writes_nothing_even_after_a_restart(cluster):
    standby_pair(cluster)
    cluster.settle()
    with cluster.recording_writes() as writes:
        cluster.restart_operator()
        cluster.poke()
        cluster.wait(40)
    assert [write for write in writes if write.kind != "Secret"] == []  # a leader offers an admin key
