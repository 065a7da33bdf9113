"""Diagnosis of pods in a pool with sharing: their memory, and their guard."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from roundhouse.api.objects import Pod
from roundhouse.api.quantities import GIB
from roundhouse.diagnosis.findings import PolledDetails
from roundhouse.diagnosis.logs import diagnose_log
from roundhouse.diagnosis.problems import pod_problem
from roundhouse.diagnosis.shared_devices import explain_on_shared_device, mention_standby
from roundhouse.diagnosis.steps import startup_step

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.96 GiB"
NO_ROOM_FOR_CACHE = "ValueError: No available memory for the cache blocks"
CACHE_TOO_SMALL = "16.0 GiB KV cache is needed, which is larger than the available KV cache memory (1.5 GiB)"
MEMORY_TAKEN = "Free memory on device cuda:0 (3.1/79.2 GiB) on startup is less than desired"
BEYOND_THE_MODEL = "(99999) is greater than the derived max_model_len (max_position_embeddings=8192.0 or"

GUARD = {"name": "guard", "restartPolicy": "Always", "resources": {"limits": {"memory": "256Mi"}}}
SPEC = {"nodeName": "n", "initContainers": [GUARD, {"name": "measure"}], "containers": [{"name": "engine"}]}
RUNNING = {"running": {}}
WAITING = {"waiting": {"reason": "PodInitializing"}}
MEASURED = {"terminated": {"exitCode": 0, "message": "269060552"}}


def diagnosed(line):
    return diagnose_log(line, {"spec": SPEC})


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (OUT_OF_MEMORY, "ShareTooSmall"),
        (NO_ROOM_FOR_CACHE, "ShareTooSmall"),
        (CACHE_TOO_SMALL, "ContextTooLong"),
    ],
)
def test_a_lack_of_memory_in_a_share_names_the_field_and_its_size(line, reason):
    problem = explain_on_shared_device(diagnosed(line), 4 * GIB)
    assert (problem.reason, problem.message.startswith(line)) == (reason, True)
    assert "raise accelerator.memory above 4Gi" in problem.message
    assert "accelerator.count" not in problem.message


@pytest.mark.parametrize("share", [None, 4 * GIB])
@pytest.mark.parametrize("line", [NO_ROOM_FOR_CACHE, CACHE_TOO_SMALL, MEMORY_TAKEN])
def test_no_fix_names_the_memory_fraction_which_such_a_pool_refuses(line, share):
    assert "memoryFraction" in diagnosed(line).message
    assert "memoryFraction" not in explain_on_shared_device(diagnosed(line), share).message


def test_a_context_beyond_the_models_own_is_no_matter_of_memory():
    problem = diagnosed(BEYOND_THE_MODEL)
    assert explain_on_shared_device(problem, 4 * GIB) == mention_standby(problem) == problem


def test_standby_is_blamed_only_for_memory_that_ran_out_during_the_load():
    while_loading = diagnosed(OUT_OF_MEMORY)
    while_serving = replace(while_loading, is_transient=True)
    assert "pool.standby: false" in mention_standby(while_loading).message
    assert mention_standby(while_serving) == while_serving


def pod_with(guard, measure=WAITING, engine=WAITING):
    """Return a pod whose containers are in these states, and none of which is ready yet."""
    init = [{"name": "guard", "state": guard}, {"name": "measure", "state": measure}]
    status = {"initContainerStatuses": init, "containerStatuses": [{"name": "engine", "state": engine}]}
    return Pod.parse({"metadata": {"name": "p"}, "spec": SPEC, "status": status})


def problem_of(pod):
    return pod_problem(pod, PolledDetails(), datetime(2030, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(
    ("measure", "engine", "said"),
    [
        (WAITING, WAITING, "pulling its image"),
        (RUNNING, WAITING, "init container measure"),
        (MEASURED, RUNNING, "loading the model"),
    ],
)
def test_a_running_guard_is_no_step_of_the_start_and_no_problem(measure, engine, said):
    pod = pod_with(RUNNING, measure, engine)
    assert startup_step(pod, PolledDetails()).message.endswith(said)
    assert problem_of(pod) is None


def test_a_guard_that_fails_is_named_and_the_engines_resources_are_not_blamed():
    crashed = problem_of(pod_with({"terminated": {"exitCode": 1, "message": "cannot bind socket"}}))
    assert crashed.message == "guard exited with code 1: cannot bind socket"
    killed = problem_of(pod_with({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}))
    assert killed.message.startswith("guard ran out of host memory. It has 256Mi")
    assert "resources" not in killed.message
