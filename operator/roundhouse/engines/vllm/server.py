"""vLLM's OpenAI server. Its images start `vllm serve`."""

from roundhouse.api.sources import Hub, parse_revision
from roundhouse.engines.engine import (
    GATEWAY_CHECKS_KEYS,
    TOKEN_IN_CREDENTIALS,
    Engine,
    any_address,
    model_in_args,
)
from roundhouse.engines.formats import ModelFormat
from roundhouse.engines.metrics import DashboardPanel, EngineMetrics
from roundhouse.engines.traits import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    EMBEDDINGS,
    MESSAGES,
    OPENAI_PARAMETERS,
    RERANK,
    RESPONSES,
    TRANSCRIPTIONS,
    Completions,
    Traits,
)
from roundhouse.engines.vllm import multinode as vllm_group
from roundhouse.engines.vllm import qaic
from roundhouse.engines.vllm.arguments import Argument, adapter_arguments, quantization_method, tgi_arguments
from roundhouse.settings import parsing
from roundhouse.settings.command import Command
from roundhouse.settings.flags import Syntax, compact_json
from roundhouse.settings.values import Settings

VERSION = "0.35.0"

# The versions are in the path; the tag follows only that release's fixes.
_GAUDI_IMAGE = (
    "vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/vllm-0.26.0-ptupstream-2.11.0:latest"
)
_FROM_ACCELERATOR = "the devices come from accelerator"


def _translate(settings: Settings, command: Command) -> None:
    (qaic.translate if settings.family == "qaic" else _mainline)(settings, command)
    command.option(
        "revision", "--revision", settings.model.revision if isinstance(settings.model, Hub) else None
    )
    command.flag(None, "--served-model-name", settings.served_name)
    command.flag(None, "--host", "0.0.0.0")
    command.flag(None, "--port", settings.port)
    command.option("max_model_len", "--max-model-len", settings.max_model_len)
    command.option("max_batch_size", "--max-num-seqs", settings.max_batch_size)
    command.option("dtype", "--dtype", settings.dtype)
    command.option("kv_cache_dtype", "--kv-cache-dtype", settings.kv_cache_dtype)
    command.option("memory_fraction", "--gpu-memory-utilization", settings.memory_fraction)
    command.option("tokenizer", "--tokenizer", settings.tokenizer)
    command.option("chat_template", "--chat-template", settings.chat_template)
    command.option("reasoning_parser", "--reasoning-parser", settings.reasoning_parser)
    if settings.tool_parser:
        command.flag("tool_parser", "--enable-auto-tool-choice")
        command.flag("tool_parser", "--tool-call-parser", settings.tool_parser)
    if settings.task == "transcribe":
        command.honoured("task", note="vLLM follows the model")
    _adapters(settings, command)
    command.option("quantization", "--quantization", quantization_method(settings.quantization, command))
    _switches(settings, command)
    _from_tgi(settings, command)
    vllm_group.translate(settings, command)
    for key in ("gpu_layers", "tensor_split"):
        command.unsupported(key, "vLLM puts every layer on devices, in equal shares")


def _mainline(settings: Settings, command: Command) -> None:
    """What Qualcomm's builds spell in their own way."""
    if settings.family == "gaudi":
        command.program = ["vllm", "serve"]  # that image's entrypoint is a wrapper with its own variables
    command.operand("model", command.weights.transformers_model("model", settings.model), same_as="--model")
    # Online, vLLM fails on a cached model when the hub is away. Remote code may load other repositories.
    is_hub_id = isinstance(settings.model, Hub) and not settings.model.file
    command.works_offline = is_hub_id and not (settings.tokenizer or settings.trust_remote_code)
    command.option("max_batch_tokens", "--max-num-batched-tokens", settings.max_batch_tokens)
    if settings.max_batch_tokens and settings.max_batch_tokens < (settings.max_batch_size or 0):
        command.invalid("max_batch_tokens", f"must be at least the batch size, {settings.max_batch_size}")
    command.option("tensor_parallel", "--tensor-parallel-size", settings.tensor_parallel)
    command.option("pipeline_parallel", "--pipeline-parallel-size", settings.pipeline_parallel)
    if settings.task in ("embed", "rerank"):
        command.flag("task", "--runner", "pooling")
    command.unsupported("compiled_model", "it takes accelerator.type: qaic, or engine: triton")
    match settings.cuda_graphs:
        case False:
            command.flag("cuda_graphs", "--enforce-eager")
        case True:
            command.default("cuda_graphs", "--enforce-eager")
        case tuple(sizes):
            command.flag("cuda_graphs", "--cudagraph-capture-sizes", *sizes)


def _adapters(settings: Settings, command: Command) -> None:
    modules = []
    for name, source in settings.adapters:
        path = command.weights.transformers_folder("adapters", source)
        is_plain = "=" not in path and "," not in path
        modules.append(f"{name}={path}" if is_plain else compact_json({"name": name, "path": path}))
        command.selectors[name] = {"model": name}
    if modules:
        command.flag("adapters", "--lora-modules", *modules)
    for argument in adapter_arguments(settings):
        _flag(None, argument, command)


def _flag(key: str | None, argument: Argument, command: Command) -> None:
    name = argument.name.replace("_", "-")
    if isinstance(argument.value, bool):
        command.flag(key, f"--{name}" if argument.value else f"--no-{name}")
    else:
        command.flag(key, f"--{name}", argument.value)


def _from_tgi(settings: Settings, command: Command) -> None:
    for argument in tgi_arguments(settings, command):
        _flag(argument.key, argument, command)
    if settings.family in ("gaudi", "qaic"):  # their vLLM is too old for these flags
        return
    if settings.json_logs:
        command.flag("json_logs", "--logging-config", compact_json({"formatter": "json"}))
    command.option("stop_seconds", "--shutdown-timeout", settings.stop_seconds)


def _switches(settings: Settings, command: Command) -> None:
    if settings.prefix_caching is not None:
        flag = "--enable-prefix-caching" if settings.prefix_caching else "--no-enable-prefix-caching"
        command.flag("prefix_caching", flag)
    if settings.trust_remote_code:
        command.flag("trust_remote_code", "--trust-remote-code")
    else:
        command.default("trust_remote_code", "--trust-remote-code")
    if settings.speculative_tokens:
        speculation = {"method": "ngram", "num_speculative_tokens": settings.speculative_tokens}
        command.flag("speculative_tokens", "--speculative-config", compact_json(speculation))
    else:
        command.default("speculative_tokens", "--speculative-config")


_METRICS = EngineMetrics(
    running_requests="vllm:num_requests_running",
    waiting_requests="vllm:num_requests_waiting",
    queue_seconds="vllm:request_queue_time_seconds",
    panels=(
        DashboardPanel(
            title="Queue time in vLLM",
            unit="s",
            legend="{{model}} p90",
            query="histogram_quantile(0.9, sum by (model, le) (\n"
            '  rate(vllm:request_queue_time_seconds_bucket{model=~"$model"}[$__rate_interval])))',
        ),
        DashboardPanel(
            title="KV cache in use in vLLM",
            unit="percentunit",
            legend="{{model}}",
            query='max by (model) (vllm:kv_cache_usage_perc{model=~"$model"})',
        ),
    ),
)

ENGINE = Engine(
    title="vLLM",
    images={
        "cpu": f"docker.io/vllm/vllm-openai-cpu:v{VERSION}",
        "nvidia": f"docker.io/vllm/vllm-openai:v{VERSION}",
        "amd": f"docker.io/vllm/vllm-openai-rocm:v{VERSION}",
        "gaudi": _GAUDI_IMAGE,
        "qaic": qaic.IMAGE,
    },
    image_variants=qaic.OLDER_IMAGES,
    port=8000,
    health_path="/health",
    traits=Traits(
        routes=frozenset(
            {CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES, COUNT_TOKENS, RERANK, TRANSCRIPTIONS}
        ),
        usage_on_request=frozenset({CHAT, COMPLETIONS}),
        completions=Completions(
            parameters=OPENAI_PARAMETERS
            | {
                "best_of": "n",
                "decoder_input_details": "echo",
                "repetition_penalty": "repetition_penalty",
                "top_k": "top_k",
                "top_n_tokens": "logprobs",
                "truncate": "truncate_prompt_tokens",
            },
            grammars={kind: ("structured_outputs", kind) for kind in ("json", "regex")},
            always={
                "stream_options": {"include_usage": True, "continuous_usage_stats": True},
                "truncation_side": "left",
                # Or the model's generation config sets them.
                "top_k": -1,
                "top_p": 1,
                "min_p": 0,
                "repetition_penalty": 1,
            },
            for_tokens={"logprobs": 1, "return_token_ids": True},
            stops_at_full_context=True,
        ),
    ),
    syntax=Syntax(
        synonyms={
            "-tp": "--tensor-parallel-size",
            "-pp": "--pipeline-parallel-size",
            "--tensor-parallel": "--tensor-parallel-size",
            "--pipeline-parallel": "--pipeline-parallel-size",
            "-dp": "--data-parallel-size",
            "-q": "--quantization",
            "-sc": "--speculative-config",
            **vllm_group.SYNONYMS,
        },
        maps=frozenset({"--speculative-config", "--additional-config", "--logging-config"}),
        pair_maps=frozenset({"--override-qaic-config"}),
        settings={
            "--model": ("model", model_in_args),
            "--revision": ("revision", parse_revision),
            "--host": ("host", any_address),
            "--port": ("port", parsing.port),
            "--served-model-name": ("served_name", str),
            "--tensor-parallel-size": ("tensor_parallel", parsing.count),
            "--pipeline-parallel-size": ("pipeline_parallel", parsing.count),
            "--data-parallel-size": ("data_parallel", parsing.count),
            "--quantization": ("quantization", str),
        },
        refused_keys=dict.fromkeys(("device_group", "num_devices"), _FROM_ACCELERATOR),
        refused={
            "--api-key": GATEWAY_CHECKS_KEYS,
            "--hf-token": TOKEN_IN_CREDENTIALS,
            "--device-group": _FROM_ACCELERATOR,
        },
    ),
    translate=_translate,
    finishing_flag="--shutdown-timeout",
    refused_variables={"VLLM_API_KEY": GATEWAY_CHECKS_KEYS},
    spreading=vllm_group.SPREADING,
    metrics=_METRICS,
    default_for=ModelFormat.TRANSFORMERS,
    # In GiB. Left alone, vLLM on a CPU sizes its cache by the whole node's memory.
    suggested_cpu_env={"VLLM_CPU_KVCACHE_SPACE": "4"},
)
