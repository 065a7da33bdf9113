"""Whichever write fails, the status and an Event say so, the rest goes on, and the endpoint recovers."""

import pytest

from tests.support.controller.memory_cluster import memory_cluster
from tests.support.kube.pods import name_of

WORDS = "the server's own words"
GROUP = {"engine": "llamacpp", "model": "pvc://m/m.gguf", "accelerator": {}, "workers": [{"name": "w"}]}
CACHE = {"cache": {"size": "1Gi"}}
CHILD_KINDS = ("Deployment", "StatefulSet", "Service", "NetworkPolicy", "PodDisruptionBudget")
CHILD_KINDS += ("ControllerRevision", "PersistentVolumeClaim", "Pod")

# Each scenario is a spec, and a change to an endpoint that runs this spec.
SCENARIOS = {
    "stop": ({"replicas": 2}, lambda model: model.edit(replicas=0)),
    "roll": ({}, lambda model: model.edit(model="a/c", replicas=2, **CACHE)),
    "keep the cache": (CACHE, lambda model: model.edit(cache={"claimName": "model-cache"})),
    "lose a worker": (GROUP, lambda model: model.crash(model.workers[0])),
    "remove a group": (GROUP | {"replicas": 2}, lambda model: model.edit(replicas=1)),
    "add a group": (GROUP, lambda model: model.edit(replicas=2)),
}
# By a failed write, the other writes that must wait for it or that only follow from it.
MAY_HOLD_BACK = {
    ("apply", "PersistentVolumeClaim"): {"ControllerRevision"},
    ("apply", "ControllerRevision"): {"ControllerRevision", "Deployment"},
    ("apply", "Deployment"): {"ControllerRevision", "StatefulSet", "Pod"},
    ("apply", "StatefulSet"): {"Pod"},
    ("apply", "NetworkPolicy"): {"StatefulSet"},
    ("delete", "Deployment"): {"StatefulSet", "NetworkPolicy"},
    ("delete", "StatefulSet"): {"NetworkPolicy"},
}


def children_of(model):
    """Return the endpoint's objects by kind: their names, or for pods their number."""
    children = {kind: sorted(map(name_of, model.children(kind))) for kind in CHILD_KINDS}
    return children | {"Pod": len(children["Pod"])}


def make_change(cluster, model, change):
    """Make the change, and return the writes to children that follow."""
    with cluster.recording_writes() as writes:
        change(model)
        cluster.wait(6)
    return [write for write in writes if write.kind in CHILD_KINDS and not write.is_dry_run]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


QUICK = [
    ("stop", 500),
    ("roll", 403),
    ("keep the cache", 403),
    ("lose a worker", 403),
    ("remove a group", 403),
]
CASES = [(scenario, code) for scenario in SCENARIOS for code in (403, 500)]


@pytest.mark.parametrize(("scenario", "code"), [case if case in QUICK else slow(*case) for case in CASES])
def test_each_write_may_fail(scenario, code):
    spec, change = SCENARIOS[scenario]
    with memory_cluster() as cluster:
        model = cluster.serve(**spec)
        usual_writes = {(write.verb, write.kind) for write in make_change(cluster, model, change)}
        usual_end = (model.summary(), children_of(model))
    assert len(usual_writes) > 1

    for failing in sorted(usual_writes):
        with memory_cluster() as cluster:
            model = cluster.serve(**spec)
            refusal = cluster.server.refuse(*failing, code, WORDS)
            writes = make_change(cluster, model, change)

            degraded = model.condition("Degraded")
            assert (degraded["status"], WORDS in degraded["message"]) == ("True", True), failing
            assert model.status["observedGeneration"] == model.manifest["metadata"]["generation"], failing
            reason = "Refused" if code == 403 else "ReconcileFailed"
            assert ("Warning", reason) in model.events, failing
            assert all(WORDS in message for message in model.event_messages(reason)), failing
            missing = usual_writes - {(write.verb, write.kind) for write in writes}
            assert {kind for _, kind in missing} <= MAY_HOLD_BACK.get(failing, set()), failing
            assert len(writes) < 80, failing

            refusal.lift()
            cluster.poke()
            cluster.settle()
            assert (model.summary(), children_of(model)) == usual_end, failing


def test_a_group_keeps_its_network_policy_while_it_could_get_workers(cluster):
    model = cluster.serve(**GROUP, replicas=2)
    cluster.server.refuse("delete", "StatefulSet")
    cluster.server.refuse("create", "Pod")
    cluster.delete(cluster.server.get("Pod", "model-w-g1-0"), grace_seconds=0)
    model.edit(replicas=1)
    assert cluster.server.find("StatefulSet", "model-w-g1")
    assert cluster.server.find("NetworkPolicy", "model-g1")
