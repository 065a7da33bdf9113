"""An endpoint is created, edited, scaled, restarted and deleted, and its children and status follow."""

import pytest

from roundhouse.api.names import RESTARTED_AT_ANNOTATION
from tests.support.controller.handles import SERVING
from tests.support.kube.pods import LOADING, NO_GPU, READY, name_of, uid_of
from tests.support.specs.rendering import env


def template_of(model):
    return model.deployment["spec"]["template"]


def test_a_start_and_a_rollout(cluster):
    model = cluster.add_scripted_endpoint(rollout={"strategy": "Surge"})
    assert model.summary() == ("Pending", "Scheduling", {"Progressing"})
    earlier_events = model.events
    old = model.start_pod(LOADING)
    assert model.summary() == ("Loading", "Loading", {"Progressing"})
    assert model.events == [*earlier_events, ("Normal", "Loading")]
    model.report(old, READY)
    assert model.summary() == SERVING
    served = model.status["lastServedRevision"]

    model.edit(options={"maxModelLen": 1})
    cluster.controllers.is_paused = True  # so that the old pod stays beside the new
    model.start_pod(READY)
    assert model.summary() == ("Pending", "Stopping", {"Available", "Progressing"})
    assert model.status["lastServedRevision"] == served
    cluster.controllers.is_paused = False
    cluster.wait()
    assert model.summary() == SERVING
    assert {each["observedGeneration"] for each in model.status["conditions"]} == {2}


def test_an_edit_rolls_out_and_an_alias_does_not(cluster):
    model = cluster.serve()
    first, before = model.status["currentRevision"], model.pod_uids
    model.edit(aliases=["other"], rollout={"strategy": "Surge"})
    assert model.pod_uids == before

    model.edit(options={"maxModelLen": 256})
    cluster.settle()
    assert model.pod_uids.isdisjoint(before)
    assert model.status["currentRevision"] == model.status["lastServedRevision"] != first
    assert len(model.children("ControllerRevision")) == 1


def test_time_alone_changes_no_status(cluster):
    model = cluster.add_scripted_endpoint()
    model.start_pod(NO_GPU)
    before = (model.status, model.events)
    cluster.skip(3600)
    assert (model.status, model.events) == before


def test_scaling_up_to_zero_and_back(cluster):
    model = cluster.serve()
    model.edit(replicas=2)
    cluster.settle()
    selected = cluster.server.list("Pod", "default", model.status["selector"])
    assert model.status["readyReplicas"] == model.status["replicas"] == len(selected) == 2
    assert model.children("PodDisruptionBudget")

    model.edit(replicas=0)
    assert model.summary() == ("Stopped", "Stopped", set())
    assert (model.pods, model.children("PodDisruptionBudget")) == ([], [])
    model.edit(replicas=1)
    cluster.settle()
    assert model.summary() == SERVING


def test_a_rollout_restart_of_the_deployment_is_not_undone(cluster):
    model = cluster.serve()
    before = model.pod_uids
    restart = {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": cluster.now}}}
    cluster.server.patch(model.deployment, {"spec": {"template": restart}})
    cluster.settle()
    restarted = model.pod_uids
    model.edit(rollout={"strategy": "Surge"})  # makes the operator write the Deployment again
    cluster.settle()
    assert model.deployment["spec"]["strategy"]["type"] == "RollingUpdate"
    assert model.pod_uids == restarted != before


def test_a_paused_rollout_is_pointed_out(cluster):
    model = cluster.serve()
    cluster.controllers.is_paused = True
    cluster.server.patch(model.deployment, {"spec": {"paused": True}})
    model.edit(options={"maxModelLen": 256})
    assert "kubectl rollout resume deployment/model" in model.condition("Progressing")["message"]


def test_a_setting_without_effect_is_warned_of_once_per_revision(cluster):
    model = cluster.serve(env=env(MAX_WAITING_TOKENS="20"))
    model.edit(replicas=2)
    (warning,) = model.event_messages("SettingIgnored")
    assert "MAX_WAITING_TOKENS" in warning


def test_a_name_too_long_for_a_label_is_served(cluster):
    model = cluster.serve("a" * 100)
    cluster.delete(*model.children("Service"))
    assert (model.summary(), len(model.children("Service"))) == (SERVING, 1)


def test_a_deleted_endpoint_takes_its_children_along(cluster):
    model = cluster.serve(replicas=2, cache={"size": "1Gi"})
    assert model.manifest["metadata"].keys().isdisjoint({"finalizers", "annotations"})
    with cluster.recording_writes() as writes:
        model.delete()
        cluster.settle()
    left = {
        item["kind"] for item in cluster.server.everything() if item["metadata"].get("namespace") == "default"
    }
    assert (left, writes) == ({"Event"}, [])


def test_a_config_map_is_followed(cluster):
    model = cluster.add_endpoint(envFrom=[{"configMapRef": {"name": "tgi"}}])
    assert model.condition("Configured")["reason"] == "ConfigMapMissing"
    assert "ConfigMap tgi" in model.condition("Configured")["message"]

    config_map = cluster.create("ConfigMap", "tgi")
    for length in ("256", "512"):
        cluster.server.patch(config_map, {"data": {"MAX_TOTAL_TOKENS": length}})
        cluster.settle()
        shown = {"name": "MAX_TOTAL_TOKENS", "value": length, "outcome": "translated"}
        assert shown | {"result": f"--max-model-len {length}"} in model.status["settings"]
        (pod,) = model.pods
        assert length in pod["spec"]["containers"][0]["args"]

    cluster.delete(config_map)
    assert (model.condition("Configured")["reason"], model.pods) == ("ConfigMapMissing", [pod])


def test_a_cycle_of_fallbacks_is_reported_on_both_ends_until_one_is_deleted(cluster):
    first = cluster.serve("first", routing={"fallback": "second"})
    second = cluster.add_endpoint("second", routing={"fallback": "first"})
    assert [each.condition("Configured")["reason"] for each in (first, second)] == ["FallbackCycle"] * 2
    second.delete()
    assert first.summary() == SERVING


def test_a_stored_revision_outlives_new_defaults_and_a_bad_edit(cluster):
    model = cluster.add_scripted_endpoint()
    template = template_of(model)
    cluster.restart_operator({"imageRegistry": "mirror"})
    cluster.server.delete(model.deployment)
    model.edit(replicas=3, env=env(NUM_SHARD="x"))
    assert (template_of(model), model.replicas) == (template, 3)
    assert model.status["settings"][-1]["outcome"] == "invalid"
    assert ("Warning", "InvalidSetting") in model.events


def test_new_defaults_reach_an_endpoint_only_with_a_restart(cluster):
    model = cluster.serve()
    before = model.pod_uids
    cluster.restart_operator({"imageRegistry": "mirror"})
    assert model.pod_uids == before
    cluster.server.patch(model.manifest, {"metadata": {"annotations": {RESTARTED_AT_ANNOTATION: "now"}}})
    cluster.settle()
    (pod,) = model.pods
    assert pod["spec"]["containers"][0]["image"].startswith("mirror/")


def test_an_unreadable_stored_revision_is_replaced(cluster):
    model = cluster.serve()
    (stored,) = model.children("ControllerRevision")
    before = model.pod_uids
    cluster.server.replace(stored | {"data": {"format": 1}})
    cluster.settle()
    (replacement,) = model.children("ControllerRevision")
    assert (name_of(replacement), replacement["data"]) == (name_of(stored), stored["data"])
    assert uid_of(replacement) != uid_of(stored)
    assert (model.summary(), model.pod_uids) == (SERVING, before)


def test_withdrawn_host_access_starts_no_more_pods(cluster):
    cluster.restart_operator({"hostAccess": [{"namespace": "default", "privileged": True}]})
    model = cluster.add_endpoint(podTemplate={"spec": {"hostIPC": True}}, replicas=2)
    cluster.restart_operator()
    for wanted, given in ((3, 2), (1, 1)):
        model.edit(replicas=wanted)
        assert model.replicas == given
    assert model.condition("Configured")["reason"] == "HostAccessDenied"
    with cluster.recording_writes() as writes:
        cluster.delete(model.deployment)
    assert model.deployment is None
    assert {write.kind for write in writes} <= {"InferenceEndpoint", "Event"}


@pytest.mark.parametrize(("cache", "stays"), [({"claimName": "model-cache"}, True), ({}, False)])
def test_a_cache_claim_goes_with_its_last_use_unless_the_user_now_names_it(cluster, cache, stays):
    model = cluster.add_scripted_endpoint(cache={"size": "1Gi"})
    old = model.start_pod(READY)
    cluster.server.delay_deletion(old)
    model.edit(cache=cache)
    assert cluster.server.list("PersistentVolumeClaim")
    cluster.server.finish_deletion(old)
    cluster.wait()
    model.start_pod(READY)
    claims = cluster.server.list("PersistentVolumeClaim")
    assert (len(claims), model.children("PersistentVolumeClaim")) == (stays, [])
    model.delete()
    assert cluster.server.list("PersistentVolumeClaim") == claims


def test_a_cache_claim_stays_while_the_spec_asks_for_it(cluster):
    model = cluster.serve(cache={"size": "1Gi"})
    (claim,) = model.children("PersistentVolumeClaim")
    model.edit(model="pvc://other/a")
    cluster.settle()
    assert model.children("PersistentVolumeClaim") == [claim]


def test_a_spec_that_cannot_be_read_is_reported_and_its_children_are_left_alone(cluster):
    model = cluster.serve()
    deployment = model.deployment
    model.edit(unknown=1, replicas=2)
    assert model.summary() == ("Failed", "InvalidSpec", {"Available", "Degraded"})
    assert model.status["currentRevision"]
    assert model.deployment == deployment
