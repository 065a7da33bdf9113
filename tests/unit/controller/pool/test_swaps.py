"""More members than devices: who gives way, and in which order the operator writes and acts."""

import pytest

from roundhouse.controller.pool.deleted import RECREATION_GRACE_SECONDS
from tests.support.controller.handles import ASLEEP, NEVER_STARTED, SERVING
from tests.support.kube.pods import NO_GPU, container, gpus_of, is_gated, node_of, unschedulable

TWO_GPUS = {"type": "nvidia", "count": 2}


def pool_of(cluster, gpus, **rules):
    cluster.set_gpus(gpus)
    return cluster.add_pool(**rules)


def member(cluster, name, membership=None, **spec):
    return cluster.serve(name, pool={"name": "lab"} | (membership or {}), **spec)


def ask(cluster, model):
    """Hold a request until the member serves, and then end it."""
    model.demand(waiting=1)
    cluster.settle()
    assert model.summary() == SERVING
    model.demand(idle_seconds=0)


def evictions(model):
    return model.event_messages("Evicted")


def has_overbooked(cluster):
    """Tell whether the pool ever let a pod go to the scheduler while its devices were taken."""
    return any(change.after and change.after.get("status") == NO_GPU for change in cluster.server.history)


@pytest.mark.parametrize(("eviction", "kept"), [("LeastRecentlyUsed", "a"), ("RoundRobin", "b")])
def test_three_members_share_two_devices(cluster, eviction, kept):
    pool = pool_of(cluster, 2, eviction=eviction)
    a, b, c = (member(cluster, name) for name in "abc")
    assert (pool.holders, c.summary()) == (["a", "b"], NEVER_STARTED)
    for model in (b, a, c):
        ask(cluster, model)

    victim = b if kept == "a" else a
    assert (pool.holders, victim.summary(), has_overbooked(cluster)) == ([kept, "c"], ASLEEP, False)
    (message,) = evictions(victim)
    assert "c@default" in message
    assert evictions(pool) == [message]
    assert cluster.operator.metric("roundhouse_pool_evictions_total", pool="lab") == 1
    assert cluster.operator.metric("roundhouse_pool_devices_used", pool="lab") == 2


def test_nothing_acts_on_a_grant_until_the_pools_status_holds_it(cluster):
    pool = pool_of(cluster, 1)
    holder, waiter = member(cluster, "holder"), member(cluster, "waiter")
    before = holder.pod_uids
    refusal = cluster.server.refuse("apply", "AcceleratorPool", 500)
    waiter.demand(waiting=1)
    cluster.wait(5)
    assert (holder.pod_uids, holder.summary(), evictions(holder)) == (before, SERVING, [])
    assert (waiter.created_pods, waiter.status["phase"]) == ([], "Waiting")

    refusal.lift()
    cluster.wait(15)
    assert (pool.holders, waiter.summary(), len(evictions(holder))) == (["waiter"], SERVING, 1)


def test_no_gate_is_lifted_until_the_pools_status_seats_the_pod(cluster):
    pool_of(cluster, 1)
    cluster.controllers.is_paused = True
    model = cluster.add_endpoint(pool={"name": "lab"})
    refusal = cluster.server.refuse("apply", "AcceleratorPool", 500)
    cluster.controllers.is_paused = False
    cluster.wait(5)
    assert is_gated(model.pending_pod)
    refusal.lift()
    cluster.wait(15)
    assert model.summary() == SERVING


def test_no_member_hears_a_decision_that_the_pool_could_not_store(cluster):
    pool_of(cluster, 1)
    cluster.server.refuse("apply", "AcceleratorPool", 500)
    model = cluster.add_endpoint(pool={"name": "lab"}, replicas=2)
    cluster.wait(5)
    assert (model.replicas, model.summary()[:2]) == (0, ("Waiting", "WaitingForDevices"))
    assert model.condition("Ready")["message"] == (
        "the operator may not write the status of the pool lab, and retries: denied"
    )


def test_a_decision_made_on_an_outdated_pool_is_refused_and_made_again(cluster):
    pool = pool_of(cluster, 1)
    holder, waiter = member(cluster, "holder"), member(cluster, "waiter")
    before = holder.pod_uids
    cluster.server.drop_watches("AcceleratorPool")
    gap = cluster.server.refuse("list", "AcceleratorPool", 503)
    pool.edit(minResidency="1h")
    with cluster.recording_writes() as writes:
        waiter.demand(waiting=1)
    assert {write.code for write in writes if write.kind == "AcceleratorPool"} == {409}

    gap.lift()
    cluster.wait(15)
    assert (pool.holders, pool.waiters, holder.pod_uids) == (["holder"], ["waiter"], before)


def in_mid_swap(cluster):
    """Return a pool, a victim whose pod drains until `finish_deletion`, and the member that waits."""
    pool = pool_of(cluster, 1)
    victim, waiter = member(cluster, "victim"), member(cluster, "waiter")
    cluster.server.delay_deletion(*victim.pods)
    waiter.demand(waiting=1)
    return pool, victim, waiter


def test_the_next_pod_is_made_early_and_stays_gated_while_the_victim_drains(cluster):
    pool, victim, waiter = in_mid_swap(cluster)
    cluster.wait(20)
    assert is_gated(waiter.pending_pod)
    assert "victim@default" in waiter.condition("Ready")["message"]
    assert [each["endpoint"] for each in pool.status["leaving"]] == ["victim@default"]
    cluster.server.finish_deletion(*victim.pods)
    cluster.settle()
    assert (waiter.summary(), pool.status.get("leaving"), has_overbooked(cluster)) == (SERVING, None, False)


def test_a_new_operator_carries_on_in_mid_swap(cluster):
    pool, victim, waiter = in_mid_swap(cluster)
    cluster.operator.kill()
    cluster.start_operator()
    cluster.wait(20)
    assert (pool.holders, is_gated(waiter.pending_pod)) == (["waiter"], True)
    cluster.server.finish_deletion(*victim.pods)
    cluster.settle()
    assert (waiter.summary(), victim.summary()) == (SERVING, ASLEEP)
    assert (len(waiter.created_pods), len(victim.created_pods), len(evictions(victim))) == (1, 1, 1)


def test_a_restart_of_the_operator_moves_no_device(cluster):
    pool = pool_of(cluster, 2)
    for name in "abc":
        member(cluster, name)
    with cluster.recording_writes() as writes:
        cluster.restart_operator()
        cluster.wait(40)
    assert (pool.holders, {write.kind for write in writes}) == (["a", "b"], {"Secret"})


def test_a_holder_is_preempted_when_its_residency_ends_and_not_for_a_client_that_left(cluster):
    pool = pool_of(cluster, 1, minResidency="30s")
    holder, waiter = member(cluster, "holder"), member(cluster, "waiter")
    waiter.demand(waiting=1)
    assert (waiter.status["phase"], pool.waiters) == ("Waiting", ["waiter"])
    waiter.demand()
    cluster.wait(30)
    assert (pool.holders, pool.waiters, evictions(holder)) == (["holder"], [], [])

    waiter.demand(waiting=1)
    cluster.wait()
    assert waiter.summary() == SERVING
    waiter.demand()
    holder.demand(waiting=1)
    cluster.wait(26)
    assert pool.holders == ["waiter"]
    cluster.wait(2)
    assert pool.holders == ["holder"]


def test_a_member_preempts_only_those_of_equal_or_lower_priority(cluster):
    pool = pool_of(cluster, 1, maxPriority=5)
    low, high = member(cluster, "low"), member(cluster, "high", {"priority": 5})
    ask(cluster, high)
    low.demand(waiting=1)
    cluster.wait(60)
    assert (pool.holders, pool.waiters, evictions(high)) == (["high"], ["low"], [])
    high.demand(unload=True)
    cluster.settle()
    assert low.summary() == SERVING


def test_pinned_and_foreign_devices_are_left_alone_and_a_large_member_takes_the_rest(cluster):
    pool = pool_of(cluster, 4, allowPinned=True)
    outsider, pinned = cluster.serve("outsider"), member(cluster, "pinned", {"pinned": True})
    before = outsider.pod_uids | pinned.pod_uids
    for name in "ab":
        member(cluster, name)
    assert pool.status["capacity"] == 3
    ask(cluster, member(cluster, "large", accelerator=TWO_GPUS))
    assert (pool.holders, outsider.pod_uids | pinned.pod_uids) == (["large", "pinned"], before)

    outsider.delete()
    assert pool.status["capacity"] == 4


def test_the_replica_that_the_pool_takes_is_the_pod_that_goes(cluster):
    pool = pool_of(cluster, 1)
    cluster.set_gpus(1, node="other")
    wide = member(cluster, "wide", replicas=2)
    for node in ("node", "other"):
        on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
        narrow = member(cluster, f"on-{node}", podTemplate={"spec": {"affinity": {"nodeAffinity": required}}})
        kept = [pod for pod in wide.pods if node_of(pod) != node]
        ask(cluster, narrow)
        assert (pool.holders, wide.pods) == ([narrow.name, "wide"], kept)
        narrow.delete()
        cluster.settle()


def test_a_member_that_crashes_preempts_once(cluster):
    pool = pool_of(cluster, 1)
    sound, broken = member(cluster, "sound"), member(cluster, "broken")
    broken.script_pods()
    broken.demand(waiting=1)
    broken.start_pod(container(state={"terminated": {"exitCode": 1, "message": "missing.gguf"}}))
    assert (pool.holders, broken.status["phase"]) == ([], "Failed")
    ask(cluster, sound)
    cluster.wait(60)
    assert (len(broken.created_pods), len(evictions(sound)), sound.summary()) == (1, 1, SERVING)


def test_a_member_moves_on_when_the_scheduler_refuses_its_pod(cluster):
    pool = pool_of(cluster, 1)
    sound, greedy = member(cluster, "sound"), member(cluster, "greedy")
    greedy.script_pods()
    greedy.demand(waiting=1)
    greedy.start_pod(unschedulable("1 Insufficient cpu."))
    assert greedy.summary()[1] == "Unschedulable"
    sound.demand(waiting=1)
    cluster.wait(45)
    assert (pool.holders, sound.summary(), len(evictions(sound))) == (["sound"], SERVING, 1)


def test_a_policy_that_keeps_one_members_pod_gated_stalls_no_other(cluster):
    pool_of(cluster, 2)
    policy = cluster.server.refuse(
        "patch", "Pod", 422, "frozen", when=lambda each: each.name.startswith("a-")
    )
    frozen = cluster.add_endpoint("a", pool={"name": "lab"})
    assert member(cluster, "b").summary() == SERVING
    assert "frozen" in frozen.condition("Ready")["message"]
    policy.lift()
    cluster.wait(17)
    assert frozen.summary() == SERVING


def test_a_pod_goes_to_the_node_that_was_granted(cluster):
    pool_of(cluster, 1)
    cluster.set_gpus(2, node="spare")  # it is emptier, so Kubernetes' scheduler alone would choose it
    small, large = member(cluster, "small"), member(cluster, "large", accelerator=TWO_GPUS)
    assert list(map(node_of, small.pods + large.pods)) == ["node", "spare"]


def test_an_elastic_pool_leaves_a_pod_for_the_node_autoscaler(cluster):
    pool_of(cluster, 0, elastic=True, capacity=1)
    model = cluster.add_endpoint(pool={"name": "lab"})
    (pod,) = model.pods
    assert (model.summary()[1], is_gated(pod), "affinity" in pod["spec"]) == (
        "InsufficientDevices",
        False,
        False,
    )
    cluster.set_gpus(1)
    cluster.settle()
    assert model.summary() == SERVING


def test_joining_leaving_and_a_pool_that_is_made_again(cluster):
    cluster.set_gpus(1)
    model = cluster.serve()
    before = model.pod_uids
    model.edit(pool={"name": "lab"})
    assert model.condition("Configured")["reason"] == "PoolNotFound"
    pool = cluster.add_pool(namespaces=["another"])
    assert (model.condition("Configured")["reason"], model.pod_uids) == ("PoolRefused", before)

    pool.edit(namespaces=["default"])
    cluster.settle()
    assert (model.summary(), pool.holders) == (SERVING, ["model"])
    as_member = model.pod_uids
    pool.delete()
    cluster.wait(RECREATION_GRACE_SECONDS)
    assert model.condition("Configured")["reason"] == "PoolNotFound"
    pool = cluster.add_pool()
    assert (model.summary(), pool.holders, model.pod_uids) == (SERVING, ["model"], as_member)

    model.edit(pool=None)
    cluster.settle()
    assert (model.summary(), pool.holders) == (SERVING, [])


def test_a_member_downloads_without_a_device(cluster):
    pool = pool_of(cluster, 1)
    member(cluster, "holder")
    model = member(cluster, "model", cache={"size": "1Gi"})
    assert (model.summary(), pool.holders) == (NEVER_STARTED, ["holder"])
    assert list(map(gpus_of, model.created_pods)) == [0]
    ask(cluster, model)


def test_a_group_with_a_head_on_the_cpu_swaps_as_one(cluster):
    pool = pool_of(cluster, 2)
    single, _ = member(cluster, "a"), member(cluster, "b")
    workers = [{"name": "gpu", "pods": 2, "accelerator": {"type": "nvidia"}}]
    spec = {"engine": "llamacpp", "model": "pvc://models/m.gguf", "accelerator": {"type": "cpu"}}
    group = member(cluster, "group", **spec, workers=workers)
    ask(cluster, group)
    assert [(each["devices"], len(each["seats"])) for each in pool.status["holders"]] == [(2, 3)]
    ask(cluster, single)
    assert (group.pods, group.summary(), has_overbooked(cluster)) == ([], ASLEEP, False)


def test_a_victims_pod_holds_its_device_until_its_containers_end_and_not_until_it_is_removed(cluster):
    pool = pool_of(cluster, 1)
    victim, waiter = member(cluster, "victim"), member(cluster, "waiter")
    (pod,) = victim.pods
    cluster.server.delay_deletion(pod)
    request = waiter.request()
    cluster.wait(10)
    assert (request.state, [each["endpoint"] for each in pool.status["leaving"]]) == (
        "held",
        ["victim@default"],
    )
    cluster.server.set_status(pod, {"phase": "Succeeded"})
    cluster.wait(10)
    assert (request.state, pool.status.get("leaving", [])) == ("served", [])
    assert cluster.server.latest(pod)["metadata"]["finalizers"]
