"""An endpoint's next pod leaves a GPU that has failed. tests/unit has the cases with several nodes."""

import pytest

from hack import pretend_devices
from hack.clients import kubectl
from hack.process import wait_until
from hack.settings import NODE
from tests.support.cluster.namespace import SMOL
from tests.support.cluster.shared_pool import shared_pool

pytestmark = pytest.mark.slow

_SCRIPT = """
/app/llama-server "$@" &
until test -e /tmp/fault; do sleep 0.2; done
echo "CUDA error: uncorrectable ECC error encountered"
exit 1
"""
_ENGINE = {"name": "engine", "command": ["sh", "-c", _SCRIPT, "engine"]}
FAILS_ON_CUE = SMOL | {"podTemplate": {"spec": {"containers": [_ENGINE]}}}


def fail_and_wait_for_a_new_pod(space, name):
    (pod,) = space.pods(name)
    space.kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/fault")
    wait_until(lambda: space.pod_ids(name) - {pod["metadata"]["uid"]}, "a new pod", 120)
    space.wait_ready(name)


def test_a_member_moves_to_another_shared_device(pretend_gpus):
    with shared_pool("faulty", {}) as pool:
        kubectl("patch", "acceleratorpool", pool.name, "--type=merge", '--patch={"spec": {"capacity": 2}}')
        accelerator = {"type": pretend_devices.PROFILE}
        pool.space.serve("model", **FAILS_ON_CUE, accelerator=accelerator, pool={"name": pool.name})
        faulty = pool.device_of("model")
        fail_and_wait_for_a_new_pod(pool.space, "model")
        pool.ask("model")
        assert pool.device_of("model") != faulty
        (fault,) = pool.space.status("model")["deviceFaults"]
        assert fault["devices"] == [faulty]


def test_outside_a_pool_the_node_is_avoided_but_used_if_there_is_no_other(space, client, gpus):
    gpus(1)
    space.serve("model", **FAILS_ON_CUE, accelerator={"type": "nvidia"})
    fail_and_wait_for_a_new_pod(space, "model")
    assert "Paris" in space.ask(client, "model")
    (fault,) = space.status("model")["deviceFaults"]
    assert (fault["node"], "ECC" in fault["message"]) == (NODE, True)
    (avoiding,) = (pod for pod in space.all_pods() if "-avoid-" in pod["metadata"]["name"])
    assert (avoiding["spec"]["nodeName"], avoiding["status"]["phase"]) == (NODE, "Running")
    assert not kubectl("get", "node", NODE, "--output=jsonpath={.spec.unschedulable}")
