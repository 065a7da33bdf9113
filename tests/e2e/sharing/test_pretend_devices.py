"""The pretend GPUs themselves. The other tests here would pass on GPUs that never noticed an overbooking."""

import pytest

from hack import pretend_devices
from hack.process import HackError, wait_until
from hack.settings import PRETEND_RUNTIME
from tests.support.cluster.containers import send_signal, start_toolbox
from tests.support.specs.rendering import env

QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits")


def test_pods_book_the_same_memory_and_one_that_overbooks_fails(space):
    def read_gpu(pod):
        return space.kubectl("exec", pod, "--", *QUERY).strip().split(", ")

    def wait_until_free(mebibytes):
        wait_until(lambda: read_gpu("owner") == [uuid, str(mebibytes)], f"{mebibytes} MiB to be free", 60)

    def start_model(pod, mebibytes):
        # The driver knows a model's process by its command line.
        command = ["bash", "-c", "exec -a llama-server python3 -c 'import signal; signal.pause()' --model"]
        variables = env(NVIDIA_VISIBLE_DEVICES=uuid, PRETEND_MODEL_MIB=str(mebibytes))
        start_toolbox(space, pod, {"command": command, "env": variables}, runtimeClassName=PRETEND_RUNTIME)

    start_toolbox(space, "owner", {"resources": {"limits": {pretend_devices.RESOURCE: "1"}}})
    space.kubectl("wait", "--for=condition=Ready", "pod/owner", "--timeout=2m")
    uuid, _ = read_gpu("owner")
    wait_until_free(8192)  # an earlier test's pod may still be stopping
    start_model("fits", 5000)
    wait_until_free(3192)
    start_model("overbooks", 4000)
    space.kubectl("wait", "--for=jsonpath={.status.phase}=Failed", "pod/overbooks", "--timeout=2m")
    assert "out of memory" in space.kubectl("logs", "overbooks")
    with pretend_devices.stranger(uuid) as hold, pytest.raises(HackError, match="cannot book"):
        hold(3193)

    assert pretend_devices.held_mebibytes(space.name) == {"fits": 5000}
    record = [(each.is_refused, each.total_mebibytes) for each in pretend_devices.bookings(space.name)]
    assert record == [(False, 5000), (True, 9000)]
    send_signal(space.find("pod", "fits"), "SIGKILL")
    wait_until_free(8192)
