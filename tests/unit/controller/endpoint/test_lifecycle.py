"""Planning and status, as pure functions of what was observed."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from roundhouse.api.config import ClusterConfig
from roundhouse.controller.drift import matches, stamped
from roundhouse.controller.endpoint.decide.plan import plan
from roundhouse.controller.endpoint.decide.status import status_of_unreadable
from roundhouse.controller.workqueue import WorkQueue
from roundhouse.diagnosis.findings import News
from tests.support.controller.world import LOADING, NO_GPU, NOW, READY, World, container
from tests.support.specs.rendering import env


def test_a_start_and_a_rollout():
    world = World()
    assert world.summary() == ("Pending", "Scheduling", {"Progressing"})
    old = world.add_pod(LOADING)
    assert world.summary() == ("Loading", "Loading", {"Progressing"})
    assert world.events == [("Normal", "Loading")]
    old["status"] = READY
    world.reconcile()
    assert world.summary() == ("Ready", "Serving", {"Ready", "Available"})
    served = world.status["lastServedRevision"]

    world.edit(options={"maxModelLen": 1})
    world.add_pod(READY)
    assert world.summary() == ("Pending", "Stopping", {"Available", "Progressing"})
    assert world.status["lastServedRevision"] == served
    world.pods.remove(old)
    world.reconcile()
    assert world.summary() == ("Ready", "Serving", {"Ready", "Available"})
    assert {each["observedGeneration"] for each in world.status["conditions"]} == {2}


def test_time_alone_changes_no_status():
    world = World()
    world.add_pod(NO_GPU)
    before = world.status
    world.reconcile()
    assert (world.status, world.events) == (before, [])


def test_ready_follows_the_present_and_a_crash_loop_holds_steady():
    world = World()
    pod = world.add_pod(READY)
    crash = {"terminated": {"exitCode": 1, "reason": "Error", "message": "\x1b[31mbad hf_" + "x" * 30 + "\n"}}
    messages = set()
    for state in (crash, {"waiting": {"reason": "CrashLoopBackOff"}}, {"running": {}}):
        pod["status"] = container(state=state, lastState=crash, restartCount=1)
        world.reconcile()
        assert world.summary() == ("Failed", "EngineCrashed", {"Degraded", "Progressing"})
        messages.add(world.condition("Degraded")["message"])
    assert messages == {"engine exited with code 1: bad (hidden)"}


def test_a_device_that_our_own_pod_is_freeing_is_no_problem():
    world = World(replicas=2)
    stopping = world.add_pod(READY)
    world.add_pod(NO_GPU)
    assert world.condition("Degraded")["reason"] == "InsufficientDevices"
    stopping["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.reconcile()
    assert world.condition("Degraded")["status"] == "False"

    world.now += timedelta(minutes=5)  # its node has gone silent
    world.reconcile()
    assert world.condition("Degraded")["reason"] == "InsufficientDevices"
    del world.pods[1]
    world.reconcile()
    assert "pod-0 does not stop" in world.condition("Degraded")["message"]


def test_a_crash_before_the_last_good_start_is_history():
    world = World()
    crash = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    world.add_pod(container(state={"running": {}}, lastState=crash, restartCount=1, started=True))
    assert world.condition("Degraded")["status"] == "False"


def test_failed_pods_are_cleared_but_the_newest_and_their_node_is_named():
    world = World()
    failed = [world.add_pod({"phase": "Failed", "reason": "UnexpectedAdmissionError"}) for _ in range(3)]
    assert world.plan.delete == failed[:2]
    assert "on node node: UnexpectedAdmissionError" in world.condition("Degraded")["message"]
    world.add_pod({"phase": "Pending", "startTime": "now"})
    assert world.condition("Degraded")["status"] == "False"
    assert world.plan.delete == failed


def test_a_stored_revision_outlives_new_defaults_and_a_bad_edit():
    world = World()
    template = world.deployment["spec"]["template"]
    world.config = ClusterConfig.model_validate({"imageRegistry": "mirror"})
    del world.children["Deployment", "model"]
    world.edit(replicas=3, env=env(NUM_SHARD="x"))
    assert (world.deployment["spec"]["template"], world.deployment["spec"]["replicas"]) == (template, 3)
    assert world.status["settings"][-1]["outcome"] == "invalid"
    assert ("Warning", "InvalidSetting") in world.events


def test_an_unreadable_stored_revision_is_replaced():
    world = World()
    (stored,) = world.seen().of_kind("ControllerRevision")
    broken = stored | {"data": {"format": 1}}
    planned = plan(replace(world.seen(), children=[broken]), world.config, "home", NOW)
    assert planned.delete == [broken]
    assert stored in planned.apply


def test_withdrawn_host_access_starts_no_more_pods():
    grant = {"hostAccess": [{"namespace": "default", "privileged": True}]}
    world = World(grant, podTemplate={"spec": {"hostIPC": True}}, replicas=2)
    world.config = ClusterConfig()
    for wanted, given in ((3, 2), (1, 1)):
        world.edit(replicas=wanted)
        assert world.deployment["spec"]["replicas"] == given
    assert world.condition("Configured")["reason"] == "HostAccessDenied"
    del world.children["Deployment", "model"]
    world.reconcile()
    assert world.plan.apply == []


def test_our_claim_goes_with_its_last_use_unless_the_user_now_names_it():
    for cache, stays in (({"claimName": "model-cache"}, True), ({}, False)):
        world = World(cache={"size": "1Gi"})
        old = world.add_pod(READY)
        world.edit(cache=cache)
        assert world.seen().of_kind("PersistentVolumeClaim")
        world.pods.remove(old)
        world.add_pod(READY)
        world.reconcile()
        claims = world.seen().of_kind("PersistentVolumeClaim")
        assert (len(claims), world.plan.disown) == (stays, claims)


def test_our_claim_stays_while_the_spec_asks_for_it():
    world = World(cache={"size": "1Gi"})
    world.edit(model="pvc://other/a")
    world.add_pod(READY)
    world.reconcile()
    assert (len(world.seen().of_kind("PersistentVolumeClaim")), world.plan.disown) == (1, [])


def test_a_download_shows_its_progress_and_its_failure():
    world = World()
    failure = {"terminated": {"exitCode": 1, "message": "downloading 1%\nerror: DownloadFailed: no answer\n"}}
    fetch = {
        "name": "fetch",
        "ready": False,
        "restartCount": 1,
        "state": {"running": {}},
        "lastState": failure,
    }
    world.add_pod({"initContainerStatuses": [fetch]})
    assert (world.summary()[:2], world.condition("Degraded")["message"]) == (
        ("Failed", "DownloadFailed"),
        "no answer",
    )
    world.news = {"pod-0": News(download="downloading 2%")}
    world.reconcile()
    assert world.summary() == ("Loading", "Downloading", {"Progressing"})
    assert world.condition("Progressing")["message"] == "pod pod-0 is downloading 2%"


def test_a_volume_that_is_attached_elsewhere_is_named():
    world = World()
    world.news = {"pod-0": News(last_event={"reason": "FailedAttachVolume", "message": "Multi-Attach error"})}
    world.add_pod(container(state={"waiting": {"reason": "ContainerCreating"}}))
    assert world.summary()[:2] == ("Pending", "VolumeInUse")
    assert "cache.node" in world.condition("Degraded")["message"]


def test_a_spec_that_cannot_be_read_is_reported():
    world = World()
    world.add_pod(READY)
    world.status = status_of_unreadable(world.raw, "spec.x: unknown field", NOW)
    assert world.summary() == ("Failed", "InvalidSpec", {"Available", "Degraded"})
    assert world.status["currentRevision"]


@pytest.mark.parametrize(
    ("desired", "live", "same"),
    [
        ({"a": 1}, {"a": 1, "default": 2}, True),
        ({"value": "", "stdin": False}, {}, True),
        ({"automountServiceAccountToken": False}, {}, False),
        ({"replicas": 0}, {"replicas": 1}, False),
        ({"limits": {"cpu": "0.5", "memory": "1024Mi"}}, {"limits": {"cpu": "500m", "memory": "1Gi"}}, True),
        ({"value": "0.5"}, {"value": "500m"}, False),
        ({"env": [{"name": "A"}]}, {"env": [{"name": "A"}, {"name": "B"}]}, False),
        ({"selector": {"a": "1"}}, {"selector": {"a": "1", "b": "2"}}, False),
    ],
)
def test_drift(desired, live, same):
    assert matches(desired, live) is same


def test_a_dropped_field_counts_as_a_difference():
    assert not matches(stamped({"metadata": {}, "spec": {}}), stamped({"metadata": {}, "spec": {"a": 1}}))


async def test_the_queue_merges_serialises_and_retries():
    queue = WorkQueue()
    for key in "aab":
        queue.add(key)
    assert [await queue.take(), await queue.take(), len(queue)] == ["a", "b", 0]
    queue.add("a")
    queue.add("c")
    assert await queue.take() == "c"  # not "a", which is still being worked on
    queue.done("a", retry=False)
    assert await queue.take() == "a"
    queue.done("a", retry=True)
    assert len(queue) == 0
    assert await asyncio.wait_for(queue.take(), 10) == "a"
