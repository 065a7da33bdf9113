"""Two vLLM members take turns on one device. vLLM takes long to start, so one test checks all of it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from hack import models, pretend_devices
from roundhouse.api.guard import Purpose
from tests.support.cluster.containers import Neighbour, ports_open_to_other_pods
from tests.support.cluster.namespace import ONE_THREAD
from tests.support.cluster.shared_pool import MORE_THAN_HALF, STANDBY, shared_pool

VLLM = {
    "engine": "vllm",
    "model": f"pvc://models/{models.FOLDER}",
    "options": {"maxModelLen": 512, "maxBatchSize": 4, "dtype": "float32", "cudaGraphs": False},
    "podTemplate": ONE_THREAD,
}
CONTROL_CALLS = {
    "POST /sleep": None,
    "POST /wake_up": None,
    "POST /collective_rpc": {"method": "sleep"},
    "POST /v1/load_lora_adapter": {"lora_name": "a", "lora_path": "/tmp"},
    "POST /adapters": {"name": "a", "src": "/tmp"},
}


@contextmanager
def busy_neighbour(uuid):
    """Hold a little of the GPU's memory, and keep freeing some. That spoils a starting vLLM's measurement."""
    finished = threading.Event()

    def keep_freeing(hold):
        for mebibytes in itertools.cycle(range(1000, 0, -1)):
            hold(mebibytes)
            if finished.wait(0.3):
                return

    with pretend_devices.stranger(uuid) as hold, ThreadPoolExecutor(1) as thread:
        freeing = thread.submit(keep_freeing, hold)
        try:
            yield
        finally:
            finished.set()
        freeing.result()


@pytest.mark.parametrize(
    "swaps", [pytest.param(2, marks=pytest.mark.heavy), pytest.param(20, marks=pytest.mark.slow)]
)
def test_two_vllm_members_swap_under_load_behind_their_guards(swaps):
    with shared_pool("vllm", STANDBY) as pool:
        neighbour = Neighbour(pool.space)
        answers = {"first": pool.serve("first", MORE_THAN_HALF, VLLM)}
        with busy_neighbour(pool.device_of("first")):
            answers["second"] = pool.serve("second", MORE_THAN_HALF, VLLM)

        pool.swap_under_load(answers, swaps)
        assert {name: pool.ask(name) for name in answers} == answers

        pool.wait_on_standby("first")
        held = {name: pool.held_mebibytes(name) for name in answers}
        assert 0 < held["first"] < 1024 < held["second"] <= 5120
        for name in answers:
            address, gateways_token = pool.address(name), pool.token(name, Purpose.INFERENCE)
            assert set(neighbour.statuses(*address, CONTROL_CALLS)) == {401}
            assert set(neighbour.statuses(*address, CONTROL_CALLS, gateways_token)) == {403}
            for route in CONTROL_CALLS:
                body = {"model": f"{name}@{pool.name}"}
                assert pool.post(route.removeprefix("POST "), body).status_code == 404
            assert ports_open_to_other_pods(pool.pod(name)) == [address[1]]
        assert {name: pool.held_mebibytes(name) for name in answers} == held
