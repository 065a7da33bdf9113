"""Sleep, wakes, failed starts and pool membership, as the endpoint's pass decides them."""

import pytest

from roundhouse.api.names import API_VERSION
from roundhouse.api.pool import Pool
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.allocation.messages import Answer
from roundhouse.workloads.scheduling_gate import is_gated, release
from tests.support.controller.world import LOADING, NO_GPU, NOW, READY, World, container

CRASH = {"terminated": {"exitCode": 1, "message": "no such file", "startedAt": "2030-01-01T00:00:05Z"}}
CRASHING = container(state=CRASH)
ASLEEP = ("Sleeping", "Sleeping", {"Ready", "Available"})
UNTRIED = ("Sleeping", "NeverStarted", {"Ready", "Available"})


def asleep():
    world = World(scaling={"idleTimeout": "1m"})
    world.add_pod(READY)
    world.reconcile(after=60)
    world.pods.clear()
    world.reconcile()
    return world


def test_it_sleeps_an_idle_timeout_after_its_last_use_and_a_waiter_wakes_it():
    world = World(scaling={"idleTimeout": "1m"})
    world.add_pod(READY)
    world.demand = Demand(last_used=world.now.timestamp() + 30)
    world.reconcile(after=89)
    assert (world.replicas, world.plan.scale.recheck_at) == (1, world.now.timestamp() + 1)
    world.reconcile()
    world.pods.clear()
    world.demands(in_flight=1)  # a request that is draining calls for no pod
    assert (world.replicas, world.summary()) == (0, ASLEEP)
    world.demands(waiting=1)
    assert (world.replicas, world.summary()) == (1, ("Pending", "Scheduling", {"Available", "Progressing"}))


@pytest.mark.parametrize("demand", [{"in_flight": 1}, {"is_complete": False}, {"watched_since": 2e9}])
def test_it_stays_up_while_it_may_be_in_use(demand):
    world = World(scaling={"idleTimeout": "1m"})
    world.add_pod(READY)
    world.demands(**demand)
    world.reconcile(after=3600)
    assert world.replicas == 1
    assert world.plan.scale.recheck_at > world.now.timestamp()


def test_a_start_outlasts_the_idle_timeout_and_its_clients():
    world = asleep()
    world.demands(waiting=1)
    world.add_pod(LOADING)
    world.demands()
    world.reconcile(after=3600)
    assert world.replicas == 1


def test_sleep_outlasts_an_edit_and_a_deleted_deployment_but_not_its_timeout():
    world = asleep()
    del world.children["Deployment", "model"]
    world.reconcile()
    assert (world.replicas, world.summary()) == (0, ASLEEP)
    world.edit(options={"maxModelLen": 1})
    assert (world.replicas, world.summary()) == (0, UNTRIED)
    world.edit(scaling={})
    assert world.replicas == 1


def test_no_request_wakes_a_stopped_endpoint():
    world = asleep()
    world.edit(replicas=0)
    world.demands(waiting=1)
    assert (world.replicas, world.summary()) == (0, ("Stopped", "Stopped", set()))
    world.demands()
    world.edit(replicas=2)
    assert world.replicas == 2


def test_any_endpoint_can_be_unloaded_until_its_next_request():
    world = World()
    world.add_pod(READY)
    world.demands(unload=True, in_flight=3)
    world.pods.clear()
    world.demands()
    assert (world.replicas, world.summary()) == (0, ASLEEP)
    world.demands(waiting=1)
    assert world.replicas == 1


def test_the_last_revision_still_wakes_beside_a_bad_edit():
    world = asleep()
    world.edit(env=[{"name": "NUM_SHARD", "value": "x"}])
    assert world.summary() == ("Failed", "InvalidSetting", {"Available", "Degraded"})
    world.demands(waiting=1)
    assert (world.replicas, world.condition("Available")["status"]) == (1, "True")


@pytest.mark.parametrize(("demand", "replicas"), [({}, 0), ({"waiting": 1}, 1), ({"peaks": ((1, 0),)}, 1)])
def test_only_an_unasked_first_start_gives_up_for_want_of_room(demand, replicas):
    world = World(scaling={"idleTimeout": "1h"})
    world.demands(**demand)
    world.add_pod(NO_GPU)
    assert world.replicas == replicas


def test_a_crash_after_serving_is_waited_out():
    world = World()
    unready = {"type": "Ready", "status": "False", "lastTransitionTime": "2030-01-01T00:09:00Z"}
    pod = world.add_pod(CRASHING | {"conditions": [unready]})
    assert world.summary() == ("Loading", "EngineCrashed", {"Degraded", "Progressing"})
    pod["status"]["conditions"] = [unready | {"lastTransitionTime": "2030-01-01T00:00:04Z"}]
    world.reconcile()
    assert world.summary()[0] == "Failed"


def test_scaling_changes_no_revision():
    revisions = {World(**spec).status["currentRevision"] for spec in ({}, {"scaling": {"maxReplicas": 3}})}
    assert len(revisions) == 1


class Member(World):
    def __init__(self, rules=None, **spec):
        super().__init__(**{"pool": {"name": "lab"}} | spec)
        self.rules = {"accelerator": {"type": "nvidia"}, "namespaces": ["*"]} | (rules or {})
        self.grant(0)
        self.reconcile()

    def grant(self, replicas, **more):
        holder = {"endpoint": "model@default", "devices": 1, "state": "Waiting", "queuedAt": NOW.isoformat()}
        holders = [holder | {"seats": [{"kind": "head", "devices": 1, "node": "node"}]} | more] * replicas
        head = {"apiVersion": API_VERSION, "kind": "AcceleratorPool", "metadata": {"name": "lab", "uid": "p"}}
        self.pool = Pool.model_validate(head | {"spec": self.rules, "status": {"holders": holders}})

    def answers(self, replicas, **more):
        self.grant(replicas)
        self.answer = Answer(self.plan.scale.claim, replicas, **more)
        self.reconcile()


def test_a_member_runs_what_it_is_granted_and_sleeps_when_displaced():
    world = Member({"nodeSelector": {"team": "lab"}}, accelerator={}, replicas=2)
    assert (world.replicas, world.plan.scale.claim.wanted) == (0, 2)
    world.answers(1)
    pod = world.add_pod(READY)
    assert (world.replicas, world.condition("Ready")["message"]) == (1, "1 of 2 replicas ready")
    assert is_gated(pod)
    assert (pod["spec"]["nodeSelector"], world.status["accelerator"]) == ({"team": "lab"}, "nvidia x1")

    world.answers(0, wait="all taken")
    world.pods.clear()
    world.reconcile()
    assert (world.replicas, world.plan.scale.claim.wanted, world.summary()) == (0, 0, ASLEEP)
    world.demands(waiting=1)
    world.answers(0, wait="waiting for other@default")
    assert world.summary() == ("Waiting", "WaitingForDevices", {"Available", "Progressing"})
    assert world.condition("Ready")["message"] == "waiting for other@default"
    world.demands()
    assert (world.plan.scale.claim.wanted, world.summary()) == (0, ASLEEP)


def test_a_grant_that_is_not_yet_given_back_wakes_nothing():
    world = Member()
    world.answers(1)
    world.demands(unload=True)
    world.demands()
    assert world.replicas == 0


def failed_member():
    world = Member()
    world.answers(1)
    world.demands(waiting=1)
    world.add_pod(CRASHING)
    world.pods.clear()
    world.answers(0)
    return world


def test_a_failed_start_frees_its_devices_and_backs_off_further_each_time():
    world = failed_member()
    for pause in (120, 240, 480):
        world.demands(waiting=1)
        assert (world.plan.scale.claim.wanted, world.summary()) == (
            0,
            ("Failed", "EngineCrashed", {"Degraded"}),
        )
        assert "no such file" in world.condition("Degraded")["message"]
        world.demands()
        world.reconcile(after=pause - 5)
        assert world.condition("Available")["status"] == "False"
        world.reconcile(after=5)
        assert (world.replicas, world.condition("Available")["status"]) == (0, "True")
        world.demands(waiting=1)
        world.answers(1)
        world.add_pod(CRASHING)
        world.pods.clear()
        world.answers(0)


def test_only_a_new_load_or_an_edit_cuts_the_back_off_short():
    world = failed_member()
    world.demands(waiting=1, load_at=world.now.timestamp() - 10)
    assert world.plan.scale.claim.wanted == 0
    world.demands(waiting=1, load_at=world.now.timestamp())
    world.answers(1)
    world.add_pod(READY)
    assert "failedStart" not in world.status

    world = failed_member()
    world.demands()
    world.edit(model="a/c")
    assert (world.plan.scale.claim.wanted, "failedStart" in world.status) == (1, False)


@pytest.mark.parametrize("spec", [{}, {"cache": {"size": "1Gi"}}])
def test_a_member_that_can_never_fit_says_so_unasked_and_downloads_nothing(spec):
    world = Member(**spec)
    world.answers(0, wait="no node has 8", never_fits=True)
    world.reconcile()
    assert (world.summary(), world.seen().of_kind("Job")) == (("Failed", "NeverFits", {"Degraded"}), [])


def test_a_sleeper_that_is_edited_never_to_fit_says_so():
    world, _ = serving_member()
    world.pods.clear()
    world.answers(0, wait="all taken")
    world.edit(accelerator={"type": "nvidia", "count": 8})
    world.answers(0, wait="no node has 8", never_fits=True)
    world.reconcile()
    assert world.summary()[:2] == ("Failed", "NeverFits")
    world.reconcile(after=30)
    assert world.status["rollback"]["reason"] == "NeverFits"


def test_a_quota_that_has_just_let_a_pod_in_fails_no_start():
    world = Member()
    world.conditions = [{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: q"}]
    world.answers(1)
    world.grant(1, loadingSince=NOW.isoformat())
    world.add_pod(LOADING)
    world.reconcile(after=60)
    assert (world.replicas, world.summary()[0]) == (1, "Loading")


def test_an_unload_takes_effect_during_a_download():
    world = Member(cache={"size": "1Gi"})
    world.answers(0)
    world.demands(unload=True)
    world.demands()
    assert (world.summary(), len(world.seen().of_kind("Job"))) == (UNTRIED, 1)


def serving_member():
    world = Member()
    world.answers(1)
    return world, world.add_pod(READY)


def test_a_pod_that_its_kubelet_evicts_is_waited_out():
    world, pod = serving_member()
    pod["status"] = {"phase": "Failed", "reason": "Evicted"} | container(state={"terminated": {}})
    world.reconcile()
    assert (world.replicas, world.summary()[:2]) == (1, ("Loading", "PodFailed"))


def test_a_pod_that_its_kubelet_refuses_fails_one_start_only():
    world, pod = serving_member()
    pod["status"] = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    world.reconcile()
    assert (world.replicas, world.status["failedStart"]["reason"]) == (0, "PodFailed")
    assert pod in world.plan.delete


def test_a_pod_that_does_not_stop_fails_no_start():
    world, pod = serving_member()
    pod["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.reconcile(after=3600)
    assert (world.replicas, "failedStart" in world.status) == (1, False)
    assert "does not stop" in world.condition("Degraded")["message"]


def test_a_quota_is_retried_while_the_victim_drains_and_then_fails_the_start():
    world = Member()
    world.demands(waiting=1)
    world.conditions = [{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: q"}]
    world.answers(1, wait="waiting for other@default to stop")
    labels = world.deployment["metadata"]["labels"]
    world.reconcile(after=600)
    assert world.summary() == ("Waiting", "WaitingForDevices", {"Progressing"})
    assert world.deployment["metadata"]["labels"] != labels

    world.answers(1)
    world.grant(1, loadingSince=world.now.isoformat())
    world.reconcile(after=14)
    assert (world.replicas, world.condition("Degraded")["status"]) == (1, "False")
    world.reconcile()
    assert (world.replicas, world.status["failedStart"]["reason"]) == (0, "QuotaExceeded")


def test_an_untried_revision_holds_requests_beside_a_bad_edit():
    world = asleep()
    world.edit(options={"maxModelLen": 1})
    world.edit(env=[{"name": "NUM_SHARD", "value": "x"}])
    world.demands(waiting=1)
    assert (world.replicas, world.condition("Available")["status"]) == (1, "True")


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
def test_a_pool_refuses_by_name(rules, spec, named):
    world = Member(rules, **spec)
    assert (world.summary()[:2], world.plan.scale.claim) == (("Failed", "PoolRefused"), None)
    assert named in world.condition("Configured")["message"]


def test_naming_a_missing_pool_leaves_the_pods_alone():
    world = World()
    template = world.deployment["spec"]["template"]
    world.edit(pool={"name": "nowhere"}, replicas=2)
    assert (world.replicas, world.deployment["spec"]["template"]) == (1, template)


def test_a_cache_is_filled_before_any_device_is_asked_for():
    world = Member(cache={"size": "1Gi"}, resources={"requests": {"memory": "64Gi"}})
    world.demands(waiting=1)
    assert world.plan.scale.claim.wanted == 0
    world.answers(0, nodes=frozenset({"gpu-1"}))
    (job,) = world.seen().of_kind("Job")
    pod = job["spec"]["template"]["spec"]
    assert "nvidia.com/gpu" not in str(pod["containers"] + pod["initContainers"])
    assert "64Gi" not in str(pod)
    assert "gpu-1" in str(pod["affinity"])
    assert world.summary()[:2] == ("Loading", "Downloading")
    world.reconcile()
    assert job not in world.plan.apply + world.plan.delete

    job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    world.reconcile()
    world.answers(1)
    world.add_pod(READY)
    world.reconcile()
    assert (world.replicas, world.seen().of_kind("Job")) == (1, [])


def test_a_release_only_narrows_the_pods_own_affinity():
    own = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    gates = [{"name": "example.com/other"}, {"name": "roundhouse.dev/pool"}]
    pod = {
        "spec": {
            "schedulingGates": gates,
            "affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": own}}},
        }
    }
    patched = release(pod, "n")["spec"]
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    assert patched["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [
        each | on_node for each in own
    ]
    assert patched["schedulingGates"] == gates[:1]
