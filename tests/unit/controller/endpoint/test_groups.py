"""A head and its workers start, heal, roll and sleep as one.

The cluster itself checks, at each change, that a head starts after its workers and stops before them.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.names import GROUP_LABEL, REVISION_LABEL
from tests.support.controller.handles import SERVING
from tests.support.controller.memory_cluster import memory_cluster
from tests.support.kube.pods import LOADING, NO_GPU, READY, is_ready, label_of, name_of, uid_of

WORKERS = [{"name": "w", "pods": 2}]
GPU_WORKERS = [{"name": "w", "pods": 2, "accelerator": {"type": "nvidia", "count": 2}}]
SPEC = {"engine": "llamacpp", "model": "pvc://models/m.gguf", "accelerator": {}, "workers": WORKERS}


def serving(cluster, **spec):
    model = cluster.serve(**SPEC | spec)
    assert model.summary() == SERVING
    return model


def with_loading_head(cluster):
    model = cluster.add_scripted_endpoint(**SPEC)
    for status in (READY, READY, LOADING):
        model.start_pod(status)
    return model


def losses(model):
    return model.event_messages("GroupRestarted")


def test_the_head_waits_for_its_workers_and_the_status_names_them(cluster):
    model = cluster.add_scripted_endpoint(**SPEC | {"workers": GPU_WORKERS})
    model.start_pod(READY)
    model.start_pod(NO_GPU)
    assert (model.heads, model.summary()[1]) == ([], "InsufficientDevices")
    assert model.condition("Degraded")["message"].startswith("worker model-w-g0-1: no node has 2 free")
    model.script_pods(False)
    cluster.settle()
    assert (model.summary(), losses(model), model.status["accelerator"]) == (SERVING, [], "cpu + nvidia x4")
    first = {"pod": "model-w-g0-0", "group": 0, "node": "node", "accelerator": "nvidia x2", "ready": True}
    assert model.status["workers"] == [first, first | {"pod": "model-w-g0-1"}]


def test_a_worker_that_admission_refuses_is_reported(cluster):
    quota = cluster.server.refuse("create", "Pod", 403, "exceeded quota: q")
    model = cluster.add_endpoint(**SPEC)
    assert model.condition("Degraded")["message"].startswith("a worker exceeded quota: q.")
    quota.lift()
    cluster.settle()
    assert model.summary() == SERVING


def delete_a_worker(cluster, model):
    cluster.delete(model.workers[0])


def force_delete_a_worker(cluster, model):
    cluster.delete(model.workers[1], grace_seconds=0)


def crash_a_worker(cluster, model):
    model.crash(model.workers[1])


def make_a_worker_unready(cluster, model):
    model.report(model.workers[1], LOADING)


def delete_the_head(cluster, model):
    cluster.delete(model.heads[0])


def crash_the_head(cluster, model):
    model.crash(model.heads[0])


@pytest.mark.parametrize(
    ("harm", "cause", "head_drains"),
    [
        (delete_a_worker, "its worker model-w-g0-0 was told to stop", True),
        (force_delete_a_worker, "one of its pods has gone", False),
        (crash_a_worker, "worker model-w-g0-1 exited with code 9: boom", False),
        (make_a_worker_unready, "its worker model-w-g0-1 is not ready", False),
        (delete_the_head, "was told to stop", True),
        (crash_the_head, "exited with code 9", True),
    ],
)
def test_a_loss_replaces_the_whole_group_and_says_why(cluster, harm, cause, head_drains):
    model = serving(cluster)
    before = model.pod_uids
    with cluster.recording_writes() as writes:
        harm(cluster, model)
        assert model.condition("Ready")["status"] == "False"
        assert model.summary()[0] != "Failed"  # or the gateway would not hold requests
        cluster.settle()
    assert (model.summary(), len(model.pod_uids - before)) == (SERVING, 3)
    hurried = [write for write in writes if write.verb == "delete" and write.body.get("gracePeriodSeconds")]
    assert bool(hurried) != head_drains
    (loss,) = losses(model)
    assert cause in loss


def test_a_vllm_group_starts_and_heals_as_one(cluster):
    model = cluster.serve(workers=[{"name": "w"}])
    before = model.pod_uids
    model.crash(model.workers[0])
    cluster.settle()
    assert (model.summary(), len(model.pod_uids - before), len(losses(model))) == (SERVING, 2, 1)


def test_workers_stay_for_as_long_as_their_head_drains(cluster):
    model = serving(cluster)
    (head,), workers = model.heads, model.workers
    cluster.server.delay_deletion(head)
    model.edit(model="pvc://models/other.gguf")
    cluster.wait(20)
    assert model.workers == workers
    cluster.server.finish_deletion(head)
    cluster.settle()
    assert model.summary() == SERVING
    assert model.pod_uids.isdisjoint(map(uid_of, workers))


def test_a_head_that_crashes_at_load_is_left_to_the_kubelet(cluster):
    model = with_loading_head(cluster)
    model.crash(model.heads[0])
    assert (model.summary()[:2], losses(model)) == (("Failed", "EngineCrashed"), [])


def test_a_worker_that_only_followed_its_head_is_not_blamed(cluster):
    model = with_loading_head(cluster)
    model.crash(model.heads[0])
    model.crash(model.workers[0], exit_code=143)
    assert model.condition("Degraded")["message"] == "engine exited with code 9: boom"


def test_groups_roll_one_at_a_time_and_fail_apart(cluster):
    model = serving(cluster, replicas=3)
    spared = {uid_of(pod) for pod in model.pods if label_of(pod, GROUP_LABEL) != "1"}
    cluster.delete(cluster.server.get("Pod", "model-w-g1-0"))
    cluster.settle()
    assert spared < model.pod_uids

    before, ready_heads = model.pod_uids, []
    cluster.server.listeners.append(lambda _: ready_heads.append(sum(map(is_ready, model.heads))))
    model.edit(workers=[{"name": "other", "pods": 3}])
    cluster.settle()
    assert min(ready_heads) == 2
    assert (model.summary(), len(model.pod_uids - before), len(model.pods)) == (SERVING, 12, 12)
    assert len(model.children("StatefulSet")) == 3

    first_group = {uid_of(pod) for pod in model.pods if label_of(pod, GROUP_LABEL) == "0"}
    model.edit(replicas=1)
    cluster.settle()
    assert (model.pod_uids, len(model.children("StatefulSet"))) == (first_group, 1)


def test_a_group_sleeps_and_wakes_whole(cluster):
    model = serving(cluster, scaling={"idleTimeout": "10m"})
    cluster.wait(600)
    assert (model.pods, model.summary()[0]) == ([], "Sleeping")
    model.demand(waiting=1)
    cluster.settle()
    assert (len(model.pods), model.summary(), losses(model)) == (3, SERVING, [])


def test_workers_can_be_added_and_taken_away(cluster):
    model = serving(cluster, workers=[])
    model.edit(workers=WORKERS)
    cluster.settle()
    assert (model.summary(), len(model.workers)) == (SERVING, 2)
    model.edit(workers=[])
    cluster.settle()
    assert (model.summary(), model.workers, model.children("StatefulSet")) == (SERVING, [], [])
    assert len(model.children("Service")) == len(model.children("NetworkPolicy")) == 1


def test_the_status_says_where_the_layers_are_after_the_log_has_gone(cluster):
    model = with_loading_head(cluster)
    (head,) = model.heads
    cluster.server.logs[name_of(head)] = (
        "roundhouse: worker model-w-g0-0 is at a:1\nroundhouse: worker model-w-g0-1 is at b:1\n"
        "using device RPC0 (a:1) (unknown id) - 100 MiB free\n"
        "using device RPC1 (b:1) (unknown id) - 100 MiB free\n"
        "offloaded 31/31 layers to GPU\n"
    )
    model.report(head, READY)
    cluster.server.logs.clear()
    cluster.restart_operator()
    (group,) = model.status["layers"]
    assert {each["pod"]: each["layers"] for each in group["devices"]} == {
        "model-w-g0-0": 16,
        "model-w-g0-1": 15,
    }


def test_an_invalid_worker_stops_nothing(cluster):
    model = serving(cluster)
    before = model.pod_uids
    message = "failed to create typed patch object: .spec.template.spec.tolerationz: field not declared"
    cluster.server.refuse(
        "apply", "StatefulSet", 500, message, when=lambda each: "tolerationz" in str(each.body)
    )
    model.edit(workers=[{"name": "w", "podTemplate": {"spec": {"tolerationz": []}}}])
    cluster.settle()
    assert model.condition("Configured")["reason"] == "Rejected"
    assert "tolerationz" in model.condition("Configured")["message"]
    assert model.pod_uids == before


def test_no_worker_starts_without_its_network_policy(cluster):
    model = serving(cluster)
    before = model.pod_uids
    cluster.create("NetworkPolicy", "model-g1", spec={"podSelector": {"matchLabels": {"a": "b"}}})
    model.edit(replicas=2)
    cluster.settle()
    assert model.condition("Configured")["reason"] == "NameClash"
    assert (model.pod_uids, cluster.server.find("StatefulSet", "model-w-g1")) == (before, None)


EDITS = [{"replicas": count} for count in range(4)] + [{"model": "pvc://models/other.gguf"}]
EDITS += [{"workers": workers} for workers in (WORKERS, GPU_WORKERS, [{"name": "a"}, {"name": "b"}])]
FAULTS = ["delete", "force delete", "crash", "operator restart"]
HISTORIES = st.lists(st.tuples(st.sampled_from(EDITS + FAULTS), st.integers(0, 20)), min_size=3, max_size=8)


def live_through(cluster, model, change, number):
    """Make one change of a random history. `number` chooses the pod and the pause that follows."""
    if isinstance(change, dict):
        model.edit(**change)
    elif change == "operator restart":
        cluster.restart_operator()
    elif model.pods:
        pod = model.pods[number % len(model.pods)]
        if change == "crash":
            model.crash(pod)
        else:
            cluster.delete(pod, grace_seconds=0 if change == "force delete" else None)
    cluster.wait(number % 5)


@pytest.mark.parametrize("examples", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_any_history_ends_with_just_what_the_spec_asks_for(examples):
    @settings(max_examples=examples)
    @given(HISTORIES)
    def check(history):
        with memory_cluster() as cluster:
            model = cluster.add_endpoint(**SPEC, replicas=1)
            for change, number in history:
                live_through(cluster, model, change, number)
            cluster.settle()
            spec, revision = model.manifest["spec"], model.status["currentRevision"]
            assert (len(model.heads), len(model.workers)) == (spec["replicas"], spec["replicas"] * 2)
            assert all(is_ready(pod) and label_of(pod, REVISION_LABEL) == revision for pod in model.pods)
            assert len(model.children("StatefulSet")) == max(spec["replicas"], 1) * len(spec["workers"])
            assert len(model.children("ControllerRevision")) <= 2  # and the last that served

    check()
