"""The checker can say no: otherwise its yes to generated command lines would mean nothing."""

import pytest

REFUSALS = {
    "--swap-space 4": "unrecognized arguments",
    "--dtype float17": "invalid choice",
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--tensor-parallel-size 2": "attention heads",
    "--max-model-len 9000": "max_model_len",
    "--gpu-memory-utilization 1.5": "gpu_memory_utilization",
}


@pytest.mark.heavy
def test_bad_command_lines_are_refused_and_a_good_one_after_them_is_parsed(check_vllm):
    flags = [*REFUSALS, "--max-model-len 1k --tensor-parallel-size 3 --revision v2"]
    *refused, accepted = check_vllm([["org/model", *words.split()] for words in flags])

    for result, cause in zip(refused, REFUSALS.values(), strict=True):
        assert cause in (result.error or "accepted")
    assert accepted.error is None
    assert accepted.values["model"] == "org/model"
    assert accepted.values["max_model_len"] == 1000
    assert accepted.values["tensor_parallel_size"] == 3
