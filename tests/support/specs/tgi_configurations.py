"""TGI environments of the kinds that people publish. The expected results are model-labelled."""

from tests.support.specs.rendering import env

# Variables, GPUs, vLLM's flags (None for one that must be absent), and the names reported as unsupported.
REAL_CASES = [
    (
        {"MODEL_ID": "org/a", "PORT": "8080", "QUANTIZE": ""},
        1,
        {"--port": "8000", "--quantization": None},
        [],
    ),
    (
        {"MODEL_ID": "org/a-GPTQ", "QUANTIZE": "gptq", "GPTQ_BITS": "4", "SHARDED": "true"},
        2,
        {"--tensor-parallel-size": "2", "--quantization": None},
        ["GPTQ_BITS"],
    ),
    (
        {"MODEL_ID": "/data", "NUM_SHARD": "4", "MAX_INPUT_LENGTH": "8000", "MAX_TOTAL_TOKENS": "8001"},
        None,
        {"--tensor-parallel-size": "4", "--max-model-len": "8001"},
        [],
    ),
    (
        {"MODEL_ID": "/srv/a", "LORA_ADAPTERS": "org/support@v2", "CUDA_MEMORY_FRACTION": "0.90"},
        1,
        {"--lora-modules": "org/support=/mnt/fetched/adapters", "--gpu-memory-utilization": "0.9"},
        [],
    ),
    (
        {"HF_MODEL_ID": "/opt/ml/model", "HF_TASK": "text-generation", "MAX_CONCURRENT_REQUESTS": "512"},
        4,
        {"--tensor-parallel-size": "4", "--max-num-seqs": None},
        [],
    ),
    (
        {"MODEL_ID": "org/a", "CUDA_MEMORY_FRACTION": "1", "CUDA_GRAPHS": "1", "MAX_BATCH_TOTAL_TOKENS": "9"},
        1,
        {
            "--gpu-memory-utilization": None,
            "--cudagraph-capture-sizes": "1",
            "--max-num-batched-tokens": None,
        },
        ["MAX_BATCH_TOTAL_TOKENS"],
    ),
]


def spec_of_case(variables, gpus):
    """Return the spec for the first two items of one of REAL_CASES."""
    return {"model": None, "env": env(**variables), "accelerator": {"type": "nvidia", "count": gpus}}
