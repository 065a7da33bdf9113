"""vLLM's engine arguments, for vLLM and for the servers that have it inside: Triton and LMI."""

import math
from dataclasses import dataclass
from typing import Any

from roundhouse.settings.command import Command
from roundhouse.settings.values import Settings, TgiMethod

_NAMES = {
    "max_model_len": "max_model_len",
    "max_batch_size": "max_num_seqs",
    "max_batch_tokens": "max_num_batched_tokens",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
    "memory_fraction": "gpu_memory_utilization",
    "prefix_caching": "enable_prefix_caching",
    "trust_remote_code": "trust_remote_code",
    "tokenizer": "tokenizer",
}
_ADAPTERS_IN_A_BATCH = 4
_LARGEST_RANK = 64
_USUAL_STOPS = 4
_USUAL_LOGPROBS = 20


@dataclass(frozen=True)
class Argument:
    key: str
    """The field of `Settings` that it serves, or a name of its own for a mere default."""
    name: str
    value: Any


def engine_arguments(settings: Settings, command: Command) -> list[Argument]:
    """All but the model and the pipeline size. Settings that give no argument get their verdict here."""
    arguments = [Argument(key, name, getattr(settings, key)) for key, name in _NAMES.items()]
    arguments.append(Argument("tensor_parallel", "tensor_parallel_size", settings.tensor_parallel or 1))
    arguments.append(
        Argument("quantization", "quantization", quantization_method(settings.quantization, command))
    )
    match settings.cuda_graphs:
        case bool(wanted):
            arguments.append(Argument("cuda_graphs", "enforce_eager", not wanted))
        case tuple(sizes):
            arguments.append(
                Argument("cuda_graphs", "compilation_config", {"cudagraph_capture_sizes": sizes})
            )
    if settings.speculative_tokens:
        speculation = {"method": "ngram", "num_speculative_tokens": settings.speculative_tokens}
        arguments.append(Argument("speculative_tokens", "speculative_config", speculation))
    else:
        command.honoured("speculative_tokens", note="the engine's default")
    arguments += adapter_arguments(settings)
    arguments += tgi_arguments(settings, command)
    for key in ("gpu_layers", "tensor_split"):
        command.unsupported(key, "vLLM puts every layer on devices, in equal shares")
    if settings.max_batch_tokens and settings.max_batch_tokens < (settings.max_batch_size or 0):
        command.invalid("max_batch_tokens", f"must be at least the batch size, {settings.max_batch_size}")
    return [argument for argument in arguments if argument.value is not None]


def adapter_arguments(settings: Settings) -> list[Argument]:
    if not settings.adapters:
        return []
    return [
        Argument("adapters", "enable_lora", True),
        # vLLM's defaults let adapters take turns, and refuse the common ranks 32 and 64.
        Argument("adapter_count", "max_loras", min(len(settings.adapters), _ADAPTERS_IN_A_BATCH)),
        Argument("adapter_rank", "max_lora_rank", _LARGEST_RANK),
    ]


def tgi_arguments(settings: Settings, command: Command) -> list[Argument]:
    """For what only TGI's variables set. vLLM reads its own variables wherever it runs."""
    if settings.log_level:
        level = {"trace": "debug", "warn": "warning"}.get(settings.log_level, settings.log_level)
        command.variable("log_level", "VLLM_LOGGING_LEVEL", level.upper())
    if settings.usage_stats is False:
        command.variable("usage_stats", "VLLM_NO_USAGE_STATS", 1)
    if (settings.max_stop_sequences or 0) > _USUAL_STOPS:
        command.variable("max_stop_sequences", "VLLM_MAX_STOP_STRINGS", settings.max_stop_sequences)
    command.unsupported("kv_cache_tokens", "vLLM sizes its KV cache from the device's memory")
    command.unsupported("flash_attention", "vLLM chooses its attention kernel")
    for key in ("rope_scaling", "rope_factor"):
        # vLLM's override replaces all of the model's rope settings, and we do not know those.
        command.unsupported(
            key,
            "override rope_parameters through hf-overrides, with the model's own rope_theta, "
            "or vLLM will refuse a context above the model's own",
        )

    arguments = []
    if (settings.max_top_n_tokens or 0) > _USUAL_LOGPROBS:
        arguments.append(Argument("max_top_n_tokens", "max_logprobs", settings.max_top_n_tokens))
    if settings.trace_endpoint:
        arguments.append(Argument("trace_endpoint", "otlp_traces_endpoint", settings.trace_endpoint))
    if settings.chunked_prefill is False:
        if settings.max_batch_tokens and settings.max_batch_tokens < (settings.max_model_len or math.inf):
            command.unsupported(
                "chunked_prefill", "vLLM then needs a whole context in one step; raise that limit"
            )
        else:
            arguments.append(Argument("chunked_prefill", "enable_chunked_prefill", False))
    return arguments


def quantization_method(method: str | TgiMethod | None, command: Command) -> str | None:
    match method:
        case TgiMethod("awq" | "gptq" | "compressed-tensors"):
            command.honoured("quantization", note="vLLM reads the method from the checkpoint")
            return None
        case TgiMethod("fp8"):
            return "fp8"  # unlike fp8_per_tensor, this name suits both plain and FP8 checkpoints
        case TgiMethod(name):
            note = f"vLLM has nothing like TGI's {name}; serve an AWQ, GPTQ or FP8 checkpoint"
            command.unsupported("quantization", f"{note}, or set options.quantization: fp8")
            return None
        case _:
            return method
