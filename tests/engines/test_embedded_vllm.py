"""What Triton and LMI hand to the vLLM inside them, before a real vLLM. Theirs are older releases."""

import json

import pytest

from tests.support.specs.rendering import Built, env
from tests.support.specs.servers import as_started, files_of

SPEC = {
    "accelerator": {"type": "nvidia", "count": 3},
    "adapters": [{"name": "sql", "model": "org/sql"}],
    "env": env(CUDA_GRAPHS="1,2"),
    "options": {
        "maxModelLen": 512,
        "maxBatchSize": 4,
        "maxBatchTokens": 1024,
        "dtype": "float16",
        "kvCacheDtype": "fp8",
        "memoryFraction": 0.5,
        "prefixCaching": True,
        "trustRemoteCode": True,
        "tokenizer": "org/words",
        "speculativeTokens": 2,
        "quantization": "fp8",
    },
}
EXPECTED = {
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "dtype": "float16",
    "kv_cache_dtype": "fp8",
    "gpu_memory_utilization": 0.5,
    "enable_prefix_caching": True,
    "trust_remote_code": True,
    "tokenizer": "org/words",
    "tensor_parallel_size": 3,
    "quantization": "fp8",
    "enable_lora": True,
    "max_loras": 1,
    "max_lora_rank": 64,
    "model": "/mnt/fetched/model",
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
}

LMI_KEEPS = {"entrypoint", "async_mode", "rolling_batch"}
LMI_RENAMES = {
    "model_id": "model",
    "tensor_parallel_degree": "tensor_parallel_size",
    "max_rolling_batch_size": "max_num_seqs",
    "max_rolling_batch_prefill_tokens": "max_num_batched_tokens",
    "quantize": "quantization",
}


def of_triton():
    return json.loads(files_of(Built(engine="triton", **SPEC))["repository/model/1/model.json"])


def of_lmi():
    variables = Built(engine="lmi", **SPEC).literal_env
    options = {
        name.removeprefix("OPTION_").lower(): value
        for name, value in zip(variables, as_started(variables.values()), strict=True)
        if name.startswith("OPTION_")
    }
    options["dtype"] = {"fp16": "float16"}[options["dtype"]]
    return {LMI_RENAMES.get(name, name): value for name, value in options.items() if name not in LMI_KEEPS}


def as_flags(arguments):
    words = []
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{name}"] if text == "true" else [f"--{name}", text]
    return words


@pytest.mark.heavy
def test_vllm_knows_every_argument(check_vllm):
    servers = [of_triton(), of_lmi()]
    lines = [[each["model"], *as_flags({k: v for k, v in each.items() if k != "model"})] for each in servers]
    for arguments, result in zip(servers, check_vllm(lines, configure=False), strict=True):
        assert result.error is None
        assert arguments.keys() <= result.values.keys()  # whole names: the parser also takes a prefix
        assert {name: result.values[name] for name in EXPECTED} == EXPECTED
        assert result.values["compilation_config"]["cudagraph_capture_sizes"] == [1, 2]
