"""The real scheduler counts advertised devices."""

import openai
import pytest

from tests.support.cluster.namespace import SMOL

ON_GPU = {"accelerator": {"type": "nvidia"}}


def test_waits_for_a_device_and_starts_when_one_frees(space, client, gpus):
    gpus(2)
    space.serve("holder", **ON_GPU)
    space.apply("waiter", **SMOL, accelerator={"type": "nvidia", "count": 2}, scaling={"wakeTimeout": "1s"})

    waiting = space.wait_for("waiter", "Ready", False, "InsufficientDevices")
    assert "2 free nvidia.com/gpu" in waiting["message"]
    assert space.status("waiter")["phase"] == "Pending"
    with pytest.raises(openai.InternalServerError, match="InsufficientDevices"):
        space.ask(client, "waiter")

    space.kubectl("scale", "ie/holder", "--replicas=0")
    space.wait_ready("waiter")
    assert "Paris" in space.ask(client, "waiter")
    assert space.wait_for("waiter", "Degraded", False)
    assert ("Warning", "InsufficientDevices") in {
        (each["type"], each["reason"]) for each in space.events("waiter")
    }


@pytest.mark.parametrize("quota", [False, True], ids=["plain", "quota"])
def test_edit_completes_on_the_last_device(space, client, gpus, quota):
    gpus(1)
    if quota:
        space.create("ResourceQuota", "one", spec={"hard": {"requests.nvidia.com/gpu": "1", "pods": "1"}})
    space.serve("only", **ON_GPU)
    before = space.pod_ids("only")

    space.serve("only", **ON_GPU, options={"maxModelLen": 1024})
    assert space.pod_ids("only").isdisjoint(before)
    assert space.engine_get("only", "/props")["default_generation_settings"]["n_ctx"] == 1024
    assert "Paris" in space.ask(client, "only")


def test_several_replicas_roll_without_a_spare_device(space, gpus):
    gpus(2)
    space.serve("pair", **ON_GPU, replicas=2)
    space.wait_settled("pair")
    before = space.pod_ids("pair")

    space.serve("pair", **ON_GPU, replicas=2, options={"maxModelLen": 256})
    space.wait_settled("pair")
    assert len(space.pod_ids("pair") - before) == 2

    # Back to one replica, the strategy changes its type, and no part of the old one may stay.
    space.kubectl("scale", "ie/pair", "--replicas=1")
    space.wait_settled("pair")
    assert space.get("deployment", "pair")["spec"]["strategy"] == {"type": "Recreate"}


def test_a_full_quota_is_named(space, gpus):
    gpus(2)
    space.create("ResourceQuota", "none", spec={"hard": {"requests.nvidia.com/gpu": "0"}})
    space.kubectl("wait", "--for=jsonpath={.status.hard}", "resourcequota/none")
    space.apply("over", **SMOL, **ON_GPU)
    assert "exceeded quota: none" in space.wait_for("over", "Degraded", True, "QuotaExceeded")["message"]
