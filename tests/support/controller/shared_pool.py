"""Steps that the tests of pools with sharing have in common. Each device has 80Gi."""

import pytest

from tests.support.controller.handles import SERVING

DEVICE = "GPU-node-0"
STANDBY = {"standbyMemory": "1Ti"}


def slow(*values):
    """Return a case of a parametrized test that runs only with the slow tests."""
    return pytest.param(*values, marks=pytest.mark.slow)


def shared_pool(cluster, devices=1, sharing=STANDBY, **spec):
    cluster.set_gpus(devices)
    return cluster.add_pool(sharing=sharing, **spec)


def member(cluster, name, memory=None, **spec):
    """Add a member that takes a whole device, or `memory` of one. Wait until it is ready or asleep."""
    accelerator = {"type": "nvidia"} | ({"memory": memory} if memory else {})
    return cluster.serve(name, **{"pool": {"name": "lab"}, "accelerator": accelerator} | spec)


def wait_until(cluster, is_done, limit=300, step=0.5):
    """Let time pass until `is_done()`. Fails after `limit` seconds of virtual time."""
    for _ in range(int(limit / step)):
        if is_done():
            return
        cluster.wait(step)
    raise AssertionError("the awaited state did not come")


def finish(cluster, *requests):
    """Wait until the requests have ended, and check that each was served."""
    wait_until(cluster, lambda: all(each.state not in ("held", "running") for each in requests))
    assert [each.state for each in requests] == ["served"] * len(requests)


def ask(cluster, model):
    """Have the member serve one request, wait until its `minResidency` is over, and return the request."""
    request = model.request()
    finish(cluster, request)
    cluster.wait(2)
    assert model.summary() == SERVING
    return request


def standby_pair(cluster, **first_spec):
    """Return a pool of one device, a member on standby there, and the member that is awake."""
    pool = shared_pool(cluster)
    first, second = member(cluster, "first", **first_spec), member(cluster, "second")
    ask(cluster, second)
    assert (first.engine_states, second.engine_states) == (["suspended"], ["awake"])
    return pool, first, second
