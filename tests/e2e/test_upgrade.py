"""An upgrade from the released version, with models running."""

import pytest

from hack import install, models, released
from hack.clients import get
from hack.process import wait_until
from roundhouse.api.guard import is_guarded
from roundhouse.scheduler.nodes import devices_held
from tests.support.cluster.namespace import SMOL
from tests.support.cluster.operator import HOME, OPERATOR, leader
from tests.support.cluster.pod_watch import GPU
from tests.support.cluster.streaming_load import StreamingLoad

CHILD_KINDS = "deployments,statefulsets,services,networkpolicies,controllerrevisions"


def install_the_release():
    repository, _, tag = released.load_image().rpartition(":")
    install.install(
        install.ENGINES, {"image": {"repository": repository, "tag": tag}}, chart=released.chart()
    )
    wait_for_the_only_operator()


def wait_for_the_only_operator():
    def operators():
        return [pod["metadata"]["name"] for pod in get("pods", OPERATOR, HOME)["items"]]

    wait_until(lambda: operators() == [leader()], "the new operator to lead", 90)


def what_must_stay(space):
    pods = {
        pod["metadata"]["uid"]: [each["restartCount"] for each in pod["status"]["containerStatuses"]]
        for pod in space.all_pods()
    }
    children = {
        child["metadata"]["uid"]: child.get("spec") or child["data"]
        for child in space.get(CHILD_KINDS)["items"]
    }
    endpoints = {
        each["metadata"]["name"]: (each["status"]["phase"], each["status"]["currentRevision"])
        for each in space.get("ie")["items"]
    }
    return pods, children, endpoints, get("acceleratorpool", space.name)["status"]["holders"]


@pytest.mark.slow
def test_an_upgrade_from_the_release_restarts_no_model(space, client, admin_key, reinstall, request):
    install_the_release()
    pool = request.getfixturevalue("one_device_pool")  # only now, so that the release writes its status

    space.apply("plain", **SMOL)
    space.apply("group", **SMOL, workers=[{"name": "cpu"}])
    space.apply("ollama", engine="ollama", model=f"pvc://models/{models.GGUF}")
    space.serve("holder", pool={"name": pool})
    space.serve("asleep", pool={"name": pool})
    for name in ("plain", "group", "ollama"):
        space.wait_ready(name)
        space.wait_settled(name)
    before = what_must_stay(space)

    with StreamingLoad(space.name, admin_key) as load:
        load.keep_asking("plain")
        reinstall()
        wait_for_the_only_operator()
        # Once this has a status, the new operator has been through the endpoints that it found.
        space.apply("witness", **SMOL, replicas=0)
        space.wait_for("witness", "Ready", False, "Stopped")
        space.kubectl("delete", "ie/witness", "--cascade=foreground")
        load.finish()

    assert load.whole
    assert load.lost == []
    assert what_must_stay(space) == before
    for name in ("group", "ollama", "holder", "asleep"):
        assert "Paris" in space.ask(client, name)

    # The pool has no sharing, so its members have just swapped as before: cold, and on a whole device.
    space.wait_for("holder", "Ready", True, "Sleeping")
    (pod,) = space.pods("asleep")
    assert space.pods("holder") == []
    assert devices_held(pod, GPU) == 1
    assert not is_guarded(pod)
    assert not get("acceleratorpool", pool)["status"].get("devices")
    _, _, endpoints_before, _ = before
    for name in ("holder", "asleep"):
        assert space.status(name)["currentRevision"] == endpoints_before[name][1]
