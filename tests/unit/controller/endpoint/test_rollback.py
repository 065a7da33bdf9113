"""A revision that never served gives way, once, to the last that did."""

import pytest

from tests.support.controller.world import LOADING, NO_GPU, READY, World, container
from tests.unit.controller.endpoint.test_sleep import serving_member

BAD_FLAG = container(state={"terminated": {"exitCode": 2, "message": "error: unrecognized arguments: --x"}})
NO_IMAGE = container(state={"waiting": {"reason": "ErrImagePull"}})
BACK = ("Failed", "RolledBack", {"Available", "Degraded"})


def edited(world=None):
    if world is None:
        world = World()
        world.add_pod(READY)
    world.good = world.status["currentRevision"]
    world.edit(args=["--x"])
    world.pods.clear()
    return world


def holds_requests(world):
    return world.condition("Available")["status"] == "True"


def test_a_certain_cause_rolls_back_at_once_and_the_next_edit_rolls_out():
    world = edited()
    world.add_pod(BAD_FLAG)
    assert (world.status["currentRevision"], holds_requests(world)) == (world.good, True)
    assert ("Warning", "RolledBack") in world.events
    world.pods.clear()
    world.add_pod(READY)
    world.edit(aliases=["other"])
    world.reconcile(after=86400)
    assert (world.summary(), world.condition("Degraded")["reason"]) == (BACK, "BadArgument")

    world.edit(args=["--y"])
    world.pods.clear()
    world.add_pod(READY)
    assert (world.summary()[1], "rollback" in world.status) == ("Serving", False)
    assert world.status["currentRevision"] != world.good


def test_undoing_the_edit_restarts_nothing():
    world = edited()
    world.add_pod(BAD_FLAG)
    world.pods.clear()
    world.add_pod(READY)
    world.edit(args=[])
    assert (world.summary()[1], world.status["currentRevision"]) == ("Serving", world.good)


@pytest.mark.parametrize("is_member", [False, True])
def test_a_cause_that_may_pass_is_given_time_while_requests_are_held(is_member):
    world = edited(serving_member()[0] if is_member else None)
    world.demands(waiting=1)
    world.add_pod(NO_IMAGE)
    world.reconcile(after=29)
    assert (world.replicas, world.summary()[1], holds_requests(world)) == (1, "ImagePullFailed", True)
    assert world.plan.trial.recheck_at == world.now.timestamp() + 1
    world.reconcile()
    assert (world.replicas, world.status["currentRevision"], holds_requests(world)) == (1, world.good, True)


@pytest.mark.parametrize(
    "status", [NO_GPU, LOADING, {"phase": "Failed", "reason": "UnexpectedAdmissionError"}]
)
def test_waiting_and_a_broken_node_are_not_the_revisions_fault(status):
    world = edited()
    world.add_pod(status)
    world.reconcile(after=86400)
    assert "rollback" not in world.status


def test_a_revision_that_has_served_or_is_the_first_stays():
    for world in (World(), edited()):
        if world.status.get("lastServedRevision"):
            world.add_pod(READY)
            world.pods.clear()
        world.add_pod(BAD_FLAG)
        world.reconcile(after=86400)
        assert world.summary()[:2] == ("Failed", "BadArgument")


def test_if_the_old_one_fails_too_that_is_said_and_nothing_flaps():
    world = edited()
    world.add_pod(BAD_FLAG)
    world.pods.clear()
    world.add_pod(NO_IMAGE)
    world.reconcile(after=86400)
    assert (world.status["currentRevision"], holds_requests(world)) == (world.good, False)
    assert world.condition("Degraded")["reason"] == "ImagePullFailed"


def test_one_crash_does_not_doom_a_long_load():
    world, ended = edited(), {"terminated": {"exitCode": 1}}
    pod = world.add_pod(container(state={"running": {}}, lastState=ended, restartCount=1))
    world.reconcile(after=3600)
    assert ("rollback" in world.status, holds_requests(world)) == (False, True)
    pod["status"] = container(state=ended, restartCount=1)
    world.reconcile()
    assert world.status["rollback"]["reason"] == "EngineCrashed"


def test_a_rollback_outlasts_a_lost_status_a_passing_error_and_a_wait_for_the_device():
    world = edited()
    world.add_pod(BAD_FLAG)
    world.pods.clear()
    del world.raw["status"]["rollback"]
    world.add_pod(NO_GPU)
    assert (world.status["currentRevision"], holds_requests(world)) == (world.good, True)
    world.edit(routing={"fallback": "model"})
    world.edit(routing={})
    assert (world.status["currentRevision"], world.summary()[1]) == (world.good, "RolledBack")


@pytest.mark.parametrize("earlier", ["a wait for a device", "another edit's failure"])
def test_time_spent_on_an_earlier_trouble_is_not_counted_against_a_cause(earlier):
    world = edited()
    if earlier == "a wait for a device":
        pod = world.add_pod(NO_GPU)
        world.reconcile(after=3600)
        placed = {"type": "PodScheduled", "status": "True", "lastTransitionTime": world.now.isoformat()}
        pod["status"] = NO_IMAGE | {"conditions": [placed]}
        world.reconcile(after=0)
    else:
        world.add_pod(NO_IMAGE)
        world.reconcile(after=25)
        world.edit(args=["--y"])
        world.add_pod(NO_IMAGE)
    world.reconcile(after=29)
    assert "rollback" not in world.status
    world.reconcile()
    assert world.status["rollback"]["reason"] == "ImagePullFailed"
