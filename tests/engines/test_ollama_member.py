"""Shares and standby with real Ollama, on the CPU."""

import os
import re
import shutil
import signal

import pytest

from hack import models
from hack.process import wait_until
from hack.tools import tool
from roundhouse.diagnosis.logs import diagnose_log
from roundhouse.engines.ollama.standby import PLACEMENT_MODEL
from roundhouse.engines.standby import StandbyError
from tests.support.engines.member_pod import MemberPod

SHARE = {"memory": "2Gi"}


@pytest.fixture
def start(tmp_path):
    pods = []

    def start(model=models.EMBEDDER_GGUF, task="embed", **spec):
        spec |= {"engine": "ollama", "model": str(models.directory() / model), "task": task}
        pods.append(MemberPod(tmp_path / f"pod{len(pods)}", tool("ollama").parent, **spec))
        return pods[-1]

    yield start
    for pod in pods:
        pod.kill()
        shutil.rmtree(pod.folder / "cache", ignore_errors=True)


def embedding(pod):
    return pod.post("/v1/embeddings", input="Hi")["data"][0]["embedding"]


@pytest.mark.slow
def test_a_chat_model_frees_its_memory_and_then_answers_as_before(start):
    pod = start(models.GGUF, "generate", accelerator=SHARE, options={"maxModelLen": 256}).wait_started()

    def answer():
        return pod.post("/v1/completions", prompt="The capital of", temperature=0, max_tokens=3)["choices"]

    before, awake_megabytes = answer(), pod.resident_megabytes()
    pod.suspend()
    assert pod.model_processes() == []
    assert awake_megabytes - pod.resident_megabytes() > 200
    pod.resume()
    assert answer() == before
    assert pod.request("GET", "/api/ps").json()["models"][0]["context_length"] == 256


def test_a_suspended_embedder_stays_ready_and_nothing_loads_it(start):
    pod = start(options={"maxModelLen": 128}).wait_started()
    before = embedding(pod)
    for _ in range(2):
        pod.suspend()
    assert all(map(pod.passes, ("startupProbe", "readinessProbe", "livenessProbe")))
    # Nothing is left of the script that could send a request: it only waits for these two.
    programs = sorted(" ".join(words[:2]) for pid, words in pod.processes().items() if pid != pod.process.pid)
    assert programs == ["ollama serve", "sleep infinity"]

    pod.resume()
    processes = pod.model_processes()
    pod.resume()
    assert pod.model_processes() == processes
    assert embedding(pod) == before

    os.kill(*processes, signal.SIGKILL)
    wait_until(lambda: not pod.model_processes(), "the model's process to end", 60, 0.02)
    assert embedding(pod) == before
    pod.process.terminate()
    assert pod.process.wait(60) == 0


def test_a_resume_fails_on_the_cpu_after_a_start_on_a_device_and_without_the_weights(start):
    pod = start(accelerator=SHARE).wait_started()
    listed = {each["name"] for each in pod.request("GET", "/api/tags").json()["models"]}
    assert listed == {"model:latest", f"{PLACEMENT_MODEL}:0"}  # and no base model, which has no bounds
    pod.suspend()

    (record,) = pod.folder.glob(f"store/manifests/{PLACEMENT_MODEL}/0")
    record.rename(record.with_name("100"))
    with pytest.raises(StandbyError, match=r"put 0% of the model on the device .* against 100%"):
        pod.resume()
    pod.suspend()

    record.with_name("100").rename(record)
    max(pod.folder.glob("store/blobs/*"), key=lambda blob: blob.stat().st_size).unlink()
    with pytest.raises(StandbyError, match="the engine responded with"):
        pod.resume()


def test_weights_beyond_the_share_are_not_loaded(start):
    pod = start(accelerator={"memory": "64Mi"}, sharing={})
    finding = diagnose_log(pod.failure(), pod.built.revision.pod)
    assert finding.reason == "ShareTooSmall"
    assert re.search(r"the weights alone need \d\dMi, but accelerator.memory is 64Mi", finding.message)
    assert "/api/embed" not in pod.log
