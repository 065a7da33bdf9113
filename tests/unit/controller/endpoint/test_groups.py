"""A head and its workers start, heal, roll and sleep as one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import SpecError
from roundhouse.api.names import API_VERSION
from roundhouse.api.pods import is_ready, revision_of
from roundhouse.api.pool import Pool
from roundhouse.controller.pool.scheduler_input import seat_name
from roundhouse.scheduler import inputs as facts
from roundhouse.scheduler.schedule import decide
from roundhouse.scheduler.state import Ledger
from roundhouse.workloads.pool_membership import as_member
from tests.support.controller.group_world import SPEC, GroupWorld
from tests.support.controller.world import NO_GPU
from tests.support.specs.rendering import endpoint

SERVING = ("Ready", "Serving", {"Ready", "Available"})
GPUS = [{"name": "w", "pods": 2, "accelerator": {"type": "nvidia", "count": 2}}]


def serving(**spec):
    world = GroupWorld(**spec)
    world.settle()
    assert world.summary() == SERVING
    return world


def test_the_head_waits_for_its_workers_and_the_status_names_them():
    world = GroupWorld(workers=GPUS)
    world.step()
    world.workers[1]["status"] = NO_GPU
    world.reconcile()
    assert (world.pods, world.summary()[1]) == ([], "InsufficientDevices")
    assert world.condition("Degraded")["message"].startswith("worker model-w-g0-1: no node has 2 free")
    world.settle()
    assert (world.summary(), world.losses, world.status["accelerator"]) == (SERVING, [], "cpu + nvidia x4")
    first = {"pod": "model-w-g0-0", "group": 0, "node": "node", "accelerator": "nvidia x2", "ready": True}
    assert world.status["workers"] == [first, first | {"pod": "model-w-g0-1"}]


def test_a_worker_that_admission_refuses_is_reported():
    world = GroupWorld()
    world.refused_workers = {
        "model-w-g0": 'create Pod model-w-g0-0 in StatefulSet model-w-g0 failed error: pods "model-w-g0-0" '
        "is forbidden: exceeded quota: q"
    }
    world.reconcile()
    assert world.condition("Degraded")["message"].startswith("a worker exceeded quota: q.")
    world.settle()
    assert world.summary() == SERVING


@pytest.mark.parametrize(
    ("harm", "cause", "is_cut"),
    [
        (lambda world: world.stop(world.workers[0]), "its worker model-w-g0-0 was told to stop", False),
        (lambda world: world.crash(world.workers[1]), "worker model-w-g0-1 exited with code 9: boom", True),
        (lambda world: world.workers.pop(), "one of its pods has gone", True),
        (lambda world: world.crash(world.pods[0]), "exited with code 9", False),
    ],
)
def test_a_loss_replaces_the_whole_group_and_says_why(harm, cause, is_cut):
    world = serving()
    before = world.uids()
    harm(world)
    world.reconcile()
    world.control()
    world.reconcile()
    assert world.condition("Ready")["status"] == "False"
    assert world.summary()[0] != "Failed"  # or the gateway would not hold requests
    world.settle()
    assert (world.summary(), len(world.uids() - before), bool(world.cut)) == (SERVING, 3, is_cut)
    (loss,) = world.losses
    assert cause in loss


def test_a_head_that_crashes_at_load_is_left_to_the_kubelet():
    world = GroupWorld()
    while not world.pods:
        world.step()
    world.crash(world.pods[0])
    world.reconcile()
    assert (world.summary()[:2], world.losses) == (("Failed", "EngineCrashed"), [])


def test_a_worker_that_only_followed_its_head_is_not_blamed():
    world = GroupWorld()
    while not world.pods:
        world.step()
    world.crash(world.pods[0])
    world.crash(world.workers[0], code=143)
    world.reconcile()
    assert world.condition("Degraded")["message"] == "engine exited with code 9: boom"


def test_groups_roll_one_at_a_time_and_fail_apart():
    world = serving(replicas=3)
    spared = world.uids(0) | world.uids(2)
    world.stop(next(pod for pod in world.workers if "-g1-" in pod["metadata"]["name"]))
    world.settle()
    assert spared < world.uids()

    before = world.uids()
    world.edit(workers=[{"name": "other", "pods": 3}])
    for _ in range(30):
        world.step()
        assert sum(map(is_ready, world.pods)) >= 2
    assert (world.summary(), len(world.uids() - before), len(world.everyone)) == (SERVING, 12, 12)
    assert len(world.seen().of_kind("StatefulSet")) == 3


def test_a_group_sleeps_and_wakes_whole():
    world = serving(scaling={"idleTimeout": "10m"})
    world.reconcile(after=600)
    world.settle()
    assert (world.everyone, world.summary()[0]) == ([], "Sleeping")
    world.demands(waiting=1)
    world.settle()
    assert (len(world.everyone), world.summary(), world.losses) == (3, SERVING, [])


EDITS = [{"replicas": count} for count in range(4)] + [{"model": "pvc://models/other.gguf"}]
EDITS += [{"workers": workers} for workers in (SPEC["workers"], GPUS, [{"name": "a"}, {"name": "b"}])]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([*EDITS, "stop", "crash", "vanish"]), st.integers(0, 20)), max_size=8)
)
def test_any_history_ends_with_just_what_the_spec_asks_for(history):
    world = GroupWorld()
    for change, number in history:
        if isinstance(change, dict):
            world.edit(**change)
        elif world.everyone:
            pod = world.everyone[number % len(world.everyone)]
            (world.crash if change == "crash" else world.stop)(pod)
            if change == "vanish":
                (world.pods if pod in world.pods else world.workers).remove(pod)
        for _ in range(number % 5):
            world.step()
    world.settle()
    spec = world.seen().endpoint.spec
    assert (len(world.pods), len(world.workers)) == (spec.replicas, spec.replicas * 2)
    assert all(
        is_ready(pod) and revision_of(pod) == world.status["currentRevision"] for pod in world.everyone
    )
    assert len(world.seen().of_kind("StatefulSet")) == max(spec.replicas, 1) * len(spec.workers)
    assert len(world.seen().of_kind("ControllerRevision")) <= 2  # and the last that served


def test_workers_can_be_added_and_taken_away():
    world = serving(workers=[])
    world.edit(workers=SPEC["workers"])
    world.settle()
    assert (world.summary(), len(world.workers)) == (SERVING, 2)
    world.edit(workers=[])
    world.settle()
    assert (world.summary(), world.workers, world.seen().of_kind("StatefulSet")) == (SERVING, [], [])
    assert len(world.seen().of_kind("Service")) == len(world.seen().of_kind("NetworkPolicy")) == 1


def joined(**spec):
    rules = {"accelerator": {"type": "nvidia"}, "namespaces": ["*"], "nodeSelector": {"team": "lab"}}
    head = {"apiVersion": API_VERSION, "kind": "AcceleratorPool", "metadata": {"name": "lab"}}
    own = Endpoint.model_validate(endpoint(**SPEC | {"pool": {"name": "lab"}} | spec))
    return as_member(own, Pool.model_validate(head | {"spec": rules}), ClusterConfig()).spec


def test_a_pool_binds_only_the_pods_that_hold_devices():
    workers = [{"name": "gpu", "accelerator": {"type": "nvidia", "count": 2}}, {"name": "plain"}]
    spec = joined(accelerator={"type": "cpu"}, workers=workers)
    assert (spec.accelerator.type, spec.node_selector, spec.workers[1].node_selector) == ("cpu", {}, None)
    assert (spec.workers[0].accelerator.type, spec.workers[0].node_selector) == ("nvidia", {"team": "lab"})
    assert joined().workers[0].node_selector == {"team": "lab"}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"accelerator": {"type": "cpu"}}, r"^accelerator\.type"),
        ({"workers": [{"name": "w", "accelerator": {"type": "amd"}}]}, r"workers\[0\]\.accelerator\.type"),
        ({"workers": [{"name": "w", "nodeSelector": {"team": "x"}}]}, r"workers\[0\]\.nodeSelector\.team"),
    ],
)
def test_a_pool_refuses_a_group_by_field(spec, named):
    with pytest.raises(SpecError, match=named):
        joined(**spec)


def pod_of(group, kind, **fields):
    return facts.Pod(f"{kind}-{group}", kind, 1, group=group, **fields)


def test_a_pool_seats_each_group_in_a_grant_of_its_own():
    parts = tuple(facts.Part(kind, 1, frozenset("n")) for kind in ("head", "worker"))
    workers = (pod_of(0, "worker"), pod_of(1, "worker"))
    ledger = Ledger()
    for pods in (workers, (*workers, pod_of(1, "head"))):  # the second group is ready first
        member = facts.Member("m@x", parts, 2, pods=pods)
        ledger = decide(facts.Rules(), [facts.Node("n", 4)], [member], ledger, 0).ledger
    seated = [{seat.pod for seat in grant.seats} for grant in ledger.grants]
    assert seated == [{None, "worker-0"}, {"head-1", "worker-1"}]


def test_a_pool_tells_a_worker_from_the_last_of_its_name():
    world = serving()
    before = list(map(seat_name, world.workers))
    world.stop(world.workers[0])
    world.settle()
    assert not set(before) & set(map(seat_name, world.workers))
