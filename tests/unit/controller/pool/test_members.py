"""One member of a pool: admission, grants, failed starts and downloads."""

import pytest

from tests.support.controller.handles import ASLEEP, NEVER_STARTED, SERVING
from tests.support.kube.pods import DOWNLOADING, LOADING, READY, container, gpus_of, is_gated, name_of

MEMBER = {"pool": {"name": "lab"}}
GROUP = {
    "engine": "llamacpp",
    "model": "pvc://models/m.gguf",
    "accelerator": {},
    "workers": [{"name": "w", "pods": 2}],
}
CRASHING = container(state={"terminated": {"exitCode": 1, "message": "no such file"}})
TOO_MANY = {"accelerator": {"type": "nvidia", "count": 8}}


@pytest.fixture
def pool(cluster):
    cluster.set_gpus(1)
    return cluster.add_pool()


def add_member(cluster, **spec):
    return cluster.add_scripted_endpoint(**MEMBER | spec)


def preempt_for_other(cluster):
    """Add the member "other", and send it a request that makes it take the pool's one device."""
    other = cluster.serve("other", **MEMBER)
    other.demand(waiting=1)
    cluster.settle()
    other.demand()
    return other


def test_a_member_runs_what_it_is_granted_and_sleeps_when_preempted(cluster, pool):
    pool.edit(nodeSelector={"team": "lab"})
    cluster.set_gpus(2)
    model = add_member(cluster, accelerator={}, replicas=2)
    assert (model.replicas, pool.holders) == (2, ["model", "model"])
    pool.edit(capacity=1)
    pod = model.start_pod(READY)
    assert (model.replicas, model.condition("Ready")["message"]) == (1, "1 of 2 replicas ready")
    assert all(map(is_gated, model.created_pods))
    assert (pod["spec"]["nodeSelector"], model.status["accelerator"]) == ({"team": "lab"}, "nvidia x1")

    preempt_for_other(cluster)
    assert (model.replicas, pool.waiters, model.summary()) == (0, [], ASLEEP)
    pool.edit(minResidency="1h")
    model.demand(waiting=1)
    assert model.summary() == ("Waiting", "WaitingForDevices", {"Available", "Progressing"})
    assert model.condition("Ready")["message"] == pool.status["waiters"][0]["message"]
    assert "other@default" in model.condition("Ready")["message"]
    model.demand()
    assert (pool.waiters, model.summary()) == ([], ASLEEP)


def test_a_grant_that_is_not_yet_given_back_wakes_nothing(cluster, pool):
    model = add_member(cluster)
    cluster.server.refuse("apply", "AcceleratorPool", 500)
    model.demand(unload=True)
    model.demand()
    assert (model.replicas, pool.holders) == (0, ["model"])


def fail_a_start(model):
    model.demand(waiting=1)
    model.start_pod(CRASHING)


def test_a_failed_start_frees_its_devices_and_backs_off_further_each_time(cluster, pool):
    model = add_member(cluster)
    for pause in (120, 240, 480):
        fail_a_start(model)
        assert (pool.holders, pool.waiters) == ([], [])
        assert model.summary() == ("Failed", "EngineCrashed", {"Degraded"})
        assert "no such file" in model.condition("Degraded")["message"]
        model.demand()
        cluster.wait(pause - 3)
        assert model.condition("Available")["status"] == "False"
        cluster.wait(2)
        assert (model.replicas, model.condition("Available")["status"]) == (0, "True")


def test_only_a_new_load_cuts_the_back_off_short(cluster, pool):
    model = add_member(cluster)
    fail_a_start(model)
    model.demand(waiting=1, load_seconds=10)
    assert (pool.holders, pool.waiters) == ([], [])
    model.demand(waiting=1, load_seconds=0)
    model.start_pod(READY)
    assert "failedStart" not in model.status


def test_an_edit_cuts_the_back_off_short(cluster, pool):
    model = add_member(cluster)
    fail_a_start(model)
    model.demand()
    model.edit(model="a/c")
    assert (pool.holders, "failedStart" in model.status) == (["model"], False)


@pytest.mark.parametrize("spec", [{}, {"cache": {"size": "1Gi"}}])
def test_a_member_that_can_never_fit_says_so_unasked_and_downloads_nothing(cluster, pool, spec):
    model = add_member(cluster, **TOO_MANY | spec)
    assert (model.summary(), model.created_pods) == (("Failed", "NeverFits", {"Degraded"}), [])
    assert model.children("Job") == []


def sleeper_edited_never_to_fit(cluster):
    model = cluster.serve(**MEMBER)
    preempt_for_other(cluster)
    model.edit(**TOO_MANY)
    return model


def test_a_sleeper_that_is_edited_never_to_fit_says_so_and_is_rolled_back(cluster, pool):
    model = sleeper_edited_never_to_fit(cluster)
    assert model.summary()[:2] == ("Failed", "NeverFits")
    bad = model.status["currentRevision"]
    cluster.wait(30)
    assert model.status["rollback"]["revision"] == bad != model.status["currentRevision"]


def test_the_rollback_of_a_member_without_devices_keeps_its_cause(cluster, pool):
    model = sleeper_edited_never_to_fit(cluster)
    cluster.wait(30)
    assert model.status["rollback"]["reason"] == "NeverFits"


def test_a_quota_that_has_just_let_a_pod_in_fails_no_start(cluster, pool):
    model = add_member(cluster)
    model.start_pod(LOADING)
    cluster.controllers.is_paused = True
    stale = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: q"}
    cluster.server.set_status(model.deployment, model.deployment["status"] | {"conditions": [stale]})
    cluster.skip(60)
    assert (model.replicas, model.summary()[0]) == (1, "Loading")


def test_a_quota_is_retried_while_the_victim_drains_and_then_fails_the_start(cluster, pool):
    (draining,) = cluster.serve("other", **MEMBER).pods
    cluster.server.delay_deletion(draining)
    cluster.server.refuse("create", "Pod", 403, "exceeded quota: q")
    model = add_member(cluster)
    model.demand(waiting=1)
    labels = model.deployment["metadata"]["labels"]
    cluster.wait(3)
    assert model.deployment["metadata"]["labels"] != labels
    cluster.skip(600)
    assert model.summary() == ("Waiting", "WaitingForDevices", {"Progressing"})

    cluster.server.finish_deletion(draining)
    cluster.wait(14)
    assert (model.replicas, model.condition("Degraded")["status"]) == (1, "False")
    cluster.wait(4)  # the retries are three seconds apart
    assert (model.replicas, model.status["failedStart"]["reason"]) == (0, "QuotaExceeded")


def test_a_pod_that_its_kubelet_evicts_is_waited_out(cluster, pool):
    model = add_member(cluster)
    pod = model.start_pod(READY)
    model.report(pod, {"phase": "Failed", "reason": "Evicted"} | container(state={"terminated": {}}))
    assert (model.replicas, model.summary()[:2]) == (1, ("Loading", "PodFailed"))


def test_a_pod_that_its_kubelet_refuses_fails_one_start_only(cluster, pool):
    model = add_member(cluster)
    pod = model.start_pod(READY)
    model.report(pod, {"phase": "Failed", "reason": "UnexpectedAdmissionError"})
    assert (model.replicas, model.status["failedStart"]["reason"]) == (0, "PodFailed")
    assert model.pods == []


def test_a_pod_that_does_not_stop_fails_no_start(cluster, pool):
    model = add_member(cluster)
    pod = model.start_pod(READY)
    cluster.server.delay_deletion(pod)
    cluster.delete(pod)
    cluster.skip(3600)
    assert (model.replicas, "failedStart" in model.status) == (1, False)
    assert "does not stop" in model.condition("Degraded")["message"]


@pytest.mark.parametrize(
    ("rules", "spec", "named"),
    [
        ({"namespaces": ["other"]}, {}, "namespaces"),
        ({"accelerator": {"type": "amd"}}, {}, "accelerator.type"),
        ({}, {"pool": {"name": "lab", "priority": 1}}, "maxPriority"),
        ({}, {"pool": {"name": "lab", "pinned": True}}, "allowPinned"),
        ({"nodeSelector": {"a": "1"}}, {"nodeSelector": {"a": "2"}}, "nodeSelector.a"),
        ({}, {"podTemplate": {"spec": {"nodeName": "n"}}}, "nodeName"),
    ],
)
def test_a_pool_refuses_by_name(cluster, rules, spec, named):
    pool = cluster.add_pool(**rules)
    model = add_member(cluster, **spec)
    assert (model.summary()[:2], pool.holders, pool.waiters) == (("Failed", "PoolRefused"), [], [])
    assert named in model.condition("Configured")["message"]


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"accelerator": {"type": "cpu"}}, "accelerator.type"),
        ({"workers": [{"name": "w", "accelerator": {"type": "amd"}}]}, "workers[0].accelerator.type"),
        ({"workers": [{"name": "w", "nodeSelector": {"team": "x"}}]}, "workers[0].nodeSelector.team"),
    ],
)
def test_a_pool_refuses_a_group_by_field(cluster, spec, field):
    cluster.add_pool(nodeSelector={"team": "lab"})
    model = add_member(cluster, **GROUP | spec)
    assert model.condition("Configured")["message"].startswith(field)


def test_naming_a_missing_pool_leaves_the_pods_alone(cluster):
    model = cluster.add_endpoint()
    template = model.deployment["spec"]["template"]
    model.edit(pool={"name": "nowhere"}, replicas=2)
    assert (model.replicas, model.deployment["spec"]["template"]) == (1, template)


def test_a_cache_is_filled_before_any_device_is_asked_for(cluster):
    cluster.set_gpus(0)
    cluster.set_gpus(1, node="gpu-1")
    pool = cluster.add_pool()
    model = add_member(cluster, cache={"size": "1Gi"}, resources={"requests": {"memory": "64Gi"}})
    model.demand(waiting=1)
    assert (pool.holders, pool.waiters) == ([], [])
    (job,) = model.children("Job")
    pod = job["spec"]["template"]["spec"]
    assert "nvidia.com/gpu" not in str(pod["containers"] + pod["initContainers"])
    assert "64Gi" not in str(pod)
    assert "gpu-1" in str(pod["affinity"])
    model.start_pod(DOWNLOADING)
    assert model.summary()[:2] == ("Loading", "Downloading")
    with cluster.recording_writes() as writes:
        cluster.poke()
    assert writes == []

    model.report(model.pods[0], {"phase": "Succeeded"})
    model.start_pod(READY)
    assert (model.replicas, model.children("Job")) == (1, [])


def test_a_download_that_fails_is_reported_and_takes_no_device(cluster, pool):
    model = add_member(cluster, cache={"size": "1Gi"})
    assert model.condition("Ready")["reason"] == "Scheduling"
    (fetch,) = DOWNLOADING["initContainerStatuses"]
    failure = {"terminated": {"exitCode": 1, "message": "error: DownloadFailed: no answer"}}
    model.start_pod({"initContainerStatuses": [fetch | {"state": failure}]})
    assert (model.summary()[:2], pool.holders) == (("Failed", "DownloadFailed"), [])


def test_an_unload_takes_effect_during_a_download(cluster, pool):
    model = add_member(cluster, cache={"size": "1Gi"})
    model.demand(unload=True)
    model.demand()
    assert (model.summary(), len(model.children("Job"))) == (NEVER_STARTED, 1)


def test_a_member_is_placed_where_its_volume_is(cluster, pool):
    cluster.set_gpus(4, node="with-disk")  # the pool would otherwise choose the tighter fit
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["with-disk"]}]}
    spec = {"claimRef": {"name": "models", "namespace": "default"}}
    spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [on_node]}}
    cluster.server.create({"kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": spec})
    cluster.wait()
    (pod,) = cluster.serve(**MEMBER, model="pvc://models/a").pods
    assert pod["spec"]["nodeName"] == "with-disk"


def test_a_release_only_narrows_the_pods_own_affinity(cluster, pool):
    own = [{"matchExpressions": [{"key": zone, "operator": "DoesNotExist"}]} for zone in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    gates = [{"name": "example.com/other"}]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": own}}}
    model = add_member(cluster, podTemplate={"spec": {"schedulingGates": gates, "affinity": affinity}})
    released = model.pending_pod["spec"]
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node"]}]}
    terms = released["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    assert terms == [each | on_node for each in own]
    assert released["schedulingGates"] == gates


def test_a_pool_binds_only_the_pods_that_hold_devices(cluster):
    cluster.add_pool(nodeSelector={"team": "lab"})
    workers = [{"name": "gpu", "accelerator": {"type": "nvidia", "count": 2}}, {"name": "plain"}]
    mixed = cluster.serve("mixed", **GROUP | MEMBER | {"accelerator": {"type": "cpu"}, "workers": workers})
    placed = [(gpus_of(pod), pod["spec"].get("nodeSelector")) for pod in (*mixed.heads, *mixed.workers)]
    assert placed == [(0, None), (2, {"team": "lab"}), (0, None)]
    uniform = cluster.serve("uniform", **GROUP | MEMBER)
    assert uniform.workers[0]["spec"]["nodeSelector"] == {"team": "lab"}


def seated_pods(pool):
    """Return, for each grant, what its seats call their pods. An empty seat is None."""
    return [{seat.get("pod") for seat in holder["seats"]} for holder in pool.status["holders"]]


def test_a_pool_seats_each_group_in_a_grant_of_its_own(cluster):
    pool = cluster.add_pool()
    model = add_member(cluster, **GROUP | {"workers": [{"name": "w"}], "replicas": 2})
    model.report(model.workers[1], READY)  # the second group is ready first
    (head,) = model.heads
    without_uids = [{pod and pod.partition("/")[0] for pod in pods} for pods in seated_pods(pool)]
    assert without_uids == [{None, "model-w-g0-0"}, {name_of(head), "model-w-g1-0"}]


def test_a_pool_tells_a_worker_from_the_last_of_its_name(cluster):
    pool = cluster.add_pool()
    model = cluster.serve(**GROUP | MEMBER)
    (before,) = seated_pods(pool)
    cluster.delete(model.workers[0])
    cluster.settle()
    (after,) = seated_pods(pool)
    assert (model.summary(), len(after), before & after) == (SERVING, 3, set())
