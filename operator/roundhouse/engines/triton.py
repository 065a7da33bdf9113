"""Triton Inference Server. The sources decide which of three servers runs:

- `options.compiledModel`: the OpenAI frontend over the TensorRT-LLM backend;
- else a model on the hub: the OpenAI frontend over the vLLM backend;
- else `tritonserver` itself, with `model` as its repository.
"""

import json
from dataclasses import fields

from roundhouse.api.errors import SpecError
from roundhouse.api.sources import Hub, Source, is_gguf_file, last_name
from roundhouse.api.status import Reason
from roundhouse.engines.engine import GATEWAY_CHECKS_KEYS, Engine, any_address, is_template_path
from roundhouse.engines.metrics import EngineMetrics
from roundhouse.engines.traits import CHAT, COMPLETIONS, EMBEDDINGS, KSERVE, Traits
from roundhouse.engines.vllm.arguments import engine_arguments
from roundhouse.settings import parsing
from roundhouse.settings.command import FILES_PATH, Command
from roundhouse.settings.flags import Syntax, compact_json
from roundhouse.settings.values import Settings
from roundhouse.settings.weights import FormatError

RELEASE = "26.07"
_IMAGE = f"nvcr.io/nvidia/tritonserver:{RELEASE}"

_FRONTEND = ["python3", "/opt/tritonserver/python/openai/openai_frontend/main.py"]
_TOOL_PARSERS = {"llama3": "llama3", "llama3_json": "llama3", "mistral": "mistral"}
_ADAPTER_SEPARATOR = ":"  # no endpoint's or adapter's name has one
_MODEL_FILES = (".onnx", ".plan", ".pbtxt", ".safetensors", ".bin", ".pt", ".pth")

# Triton calls itself ready with no model at all, as when it is given a Transformers folder.
_START = """\
for version in "$0"/*/[0-9]*; do [ -d "$version" ] && exec tritonserver "$@"; done
echo "error: $0 is no Triton model repository: it has no folder NAME/VERSION, such as classifier/1." \\
  "For a Transformers model, name it on the hub or set engine: vllm" >&2
exit 1
"""

_VLLM_CONFIG = 'backend: "vllm"\ninstance_group [{ kind: KIND_MODEL }]\n'
_WHOLE_CONTEXT = 2**24  # vLLM ends an answer where the context ends

_TENSORRT_TEMPLATES = "/app/all_models/inflight_batcher_llm"
_TENSORRT_REPOSITORY = "/tmp/repository"
_TENSORRT_ANSWER = 4096  # it reserves cache for a request's whole limit, so not the whole context
_TENSORRT_VALUES = {
    "triton_backend": "tensorrtllm",
    "batching_strategy": "inflight_fused_batching",
    "decoupled_mode": "true",
    "exclude_input_in_output": "true",
    "max_beam_width": 1,
    "triton_max_batch_size": 64,  # of Triton's own queues; the engine batches by itself
    "max_queue_size": 0,
    "max_queue_delay_microseconds": 0,
    "preprocessing_instance_count": 1,
    "postprocessing_instance_count": 1,
    "logits_datatype": "TYPE_FP32",
    "encoder_input_features_data_type": "TYPE_FP16",
    "prompt_embedding_table_data_type": "TYPE_FP16",
}
# The templates hold code that must match the image, so the repository is made where they are. Of the two
# pipelines this takes the ensemble: the other needs a process for each request in flight.
_ASSEMBLE = """\
import json, os, pathlib, shutil, string, sys

templates, values, repository = map(pathlib.Path, sys.argv[1:4])
for name in ("preprocessing", "tensorrt_llm", "postprocessing", "ensemble"):
    shutil.copytree(templates / name, repository / name, dirs_exist_ok=True)
    (repository / name / "1").mkdir(exist_ok=True)
    config = repository / name / "config.pbtxt"
    filled = string.Template(config.read_text("utf-8")).safe_substitute(json.loads(values.read_bytes()))
    config.write_text(filled, "utf-8")
os.execvp(sys.argv[4], sys.argv[4:])
"""


def _translate(settings: Settings, command: Command) -> None:
    if settings.compiled_model:
        _tensorrt(settings, settings.compiled_model, command)
    elif isinstance(settings.model, Hub):
        _vllm(settings, command)
    else:
        _repository(settings, command)


def _repository(settings: Settings, command: Command) -> None:
    model = settings.model
    if is_gguf_file(model):
        raise FormatError("model", "Triton cannot load GGUF; set engine: llamacpp or ollama")
    if last_name(model).endswith(_MODEL_FILES):
        raise FormatError("model", "Triton loads a repository; name the folder that holds NAME/VERSION/FILE")
    if settings.devices:
        command.honoured("tensor_parallel", note="each config.pbtxt decides how the devices are used")

    folder = command.weights.folder("model", model, "files")
    command.program = ["/bin/sh", "-c", _START, folder]
    command.health_path = "/v2/health/ready"
    command.flag("model", "--model-repository", folder)
    command.flag(None, "--http-port", settings.port)
    command.flag(None, "--allow-grpc", "false")  # the gateway speaks HTTP
    for key in {field.name for field in fields(Settings)} - command.verdicts.keys():
        command.unsupported(key, "set up a repository's models in their config.pbtxt, or name a hub model")


def _vllm(settings: Settings, command: Command) -> None:
    _needs_nvidia(settings, "a model on the hub")
    command.image_variant = "vllm"
    # A folder, as the frontend cannot be told which revision's tokenizer to load.
    folder = command.weights.transformers_folder("model", settings.model)
    arguments: dict[str, object] = {}

    def put(key: str, name: str, value: object) -> None:
        arguments[name] = value
        command.honoured(key, f"model.json: {name}={compact_json(value)}")

    put("model", "model", folder)
    for argument in engine_arguments(settings, command):
        put(argument.key, argument.name, argument.value)
    if settings.pipeline_parallel:
        put("pipeline_parallel", "pipeline_parallel_size", settings.pipeline_parallel)
    if settings.task == "embed":
        put("task", "runner", "pooling")
    else:
        command.unsupported("task", "Triton's frontend generates and embeds; set engine: vllm")

    # One level down: the top of the volume has the kubelet's own folders, which Triton would take for models.
    model = f"repository/{settings.served_name}"
    command.file(f"{model}/config.pbtxt", _VLLM_CONFIG)
    command.file(f"{model}/1/model.json", compact_json(arguments))
    if settings.adapters:
        paths = {
            name: command.weights.transformers_folder("adapters", each) for name, each in settings.adapters
        }
        command.file(f"{model}/1/multi_lora.json", compact_json(paths))
        command.flag(None, "--lora-separator", _ADAPTER_SEPARATOR)
        command.selectors = {
            name: {"model": settings.served_name + _ADAPTER_SEPARATOR + name} for name in paths
        }
    command.program = [*_FRONTEND]
    _frontend(settings, command, f"{FILES_PATH}/repository", settings.tokenizer or folder, _WHOLE_CONTEXT)


def _tensorrt(settings: Settings, compiled: Source, command: Command) -> None:
    _needs_nvidia(settings, "a TensorRT-LLM engine")
    command.image_variant = "trtllm"
    command.served_model = "ensemble"
    folder = command.weights.transformers_folder("model", settings.model, "metadata")
    command.honoured("model", folder, "only its tokenizer is used")
    tokenizer = settings.tokenizer or folder
    values = dict(_TENSORRT_VALUES, tokenizer_dir=tokenizer)

    def put(key: str, name: str, value: str | float, note: str = "") -> None:
        values[name] = value if isinstance(value, str) else compact_json(value)
        command.honoured(key, f"config.pbtxt: {name}={values[name]}", note)

    put("compiled_model", "engine_dir", command.weights.folder("compiled_model", compiled, "engine"))
    if settings.memory_fraction == 1:
        command.invalid("memory_fraction", "must be below 1 for TensorRT-LLM")
    elif settings.memory_fraction:
        note = "a share of the memory that the weights leave"
        put("memory_fraction", "kv_cache_free_gpu_mem_fraction", settings.memory_fraction, note)
    if settings.prefix_caching is not None:
        note = (
            "needs an engine that was built with paged context attention" if settings.prefix_caching else ""
        )
        put("prefix_caching", "enable_kv_cache_reuse", settings.prefix_caching, note)
    if settings.cuda_graphs is not None:
        put("cuda_graphs", "cuda_graph_mode", bool(settings.cuda_graphs))
    if settings.cuda_graphs:
        put("cuda_graphs", "cuda_graph_cache_size", 1000, "it captures the batch sizes that it meets")
    _compiled_in(settings, command)

    # Each value lands in a quoted string or is one of ours, and protobuf reads JSON's escapes.
    quoted = {name: json.dumps(str(value), ensure_ascii=False)[1:-1] for name, value in values.items()}
    values_file = command.file("values.json", compact_json(quoted))
    command.program = ["python3", "-c", _ASSEMBLE, _TENSORRT_TEMPLATES, values_file, _TENSORRT_REPOSITORY]
    command.program += _FRONTEND
    command.variable(None, "TRTLLM_ORCHESTRATOR", 1)  # starts a worker for each device, with no mpirun
    _frontend(settings, command, _TENSORRT_REPOSITORY, tokenizer, _TENSORRT_ANSWER)


def _compiled_in(settings: Settings, command: Command) -> None:
    for key in ("tensor_parallel", "pipeline_parallel"):
        command.honoured(
            key, note="gives the pod its devices; the engine must have been built with this size"
        )
    for key in (
        *("max_model_len", "max_batch_size", "max_batch_tokens", "dtype", "quantization", "kv_cache_dtype"),
        *("gpu_layers", "tensor_split"),
    ):
        command.unsupported(key, "fixed when the engine was built; leave it out")
    if settings.speculative_tokens:
        command.unsupported("speculative_tokens", "it is not set up for a compiled engine; leave it out")
    else:
        command.honoured("speculative_tokens", note="the engine's default")
    command.honoured("trust_remote_code", note="not needed: a compiled engine runs no code from the model")
    command.unsupported("task", "a TensorRT-LLM engine only generates text")
    command.unsupported(
        "adapters", "merge them before the engine is built, or leave out options.compiledModel"
    )


def _frontend(settings: Settings, command: Command, repository: str, tokenizer: str, answer: int) -> None:
    """`answer` is the limit for a request that has none; the frontend's own is 16 tokens."""
    command.flag(None, "--model-repository", repository)
    command.flag(None, "--openai-port", settings.port)
    command.flag("tokenizer", "--tokenizer", tokenizer)
    command.flag(None, "--default-max-tokens", answer)
    if template := settings.chat_template:
        is_path = is_template_path(template)
        path = template if is_path else command.file("chat_template.jinja", template)
        command.flag("chat_template", "--chat-template", path)
    if parser := _TOOL_PARSERS.get(settings.tool_parser or ""):
        command.flag("tool_parser", "--tool-call-parser", parser)
    else:
        command.unsupported("tool_parser", "Triton's frontend has llama3 and mistral; engine: vllm has more")
    command.unsupported(
        "reasoning_parser", "Triton leaves reasoning in the answer; engine: vllm separates it"
    )


def _needs_nvidia(settings: Settings, what: str) -> None:
    if settings.family != "nvidia":
        raise SpecError(
            Reason.UNSUPPORTED_ACCELERATOR,
            f"accelerator.type: triton serves {what} on nvidia only; on {settings.family} it serves a model "
            "repository (pvc://, s3:// and the like), and engine: vllm serves a model on the hub",
        )


ENGINE = Engine(
    title="Triton",
    images={"cpu": f"{_IMAGE}-py3", "nvidia": f"{_IMAGE}-py3"},
    image_variants={
        "vllm": {"nvidia": f"{_IMAGE}-vllm-python-py3"},
        "trtllm": {"nvidia": f"{_IMAGE}-trtllm-python-py3"},
    },
    port=8000,
    health_path="/health/ready",
    traits=Traits(
        routes=frozenset({CHAT, COMPLETIONS, EMBEDDINGS, KSERVE}),
        fixed_model_name=True,
        short_default_answer=True,
        health_path="/health/ready",
    ),
    syntax=Syntax(
        synonyms={"--model-store": "--model-repository"},
        settings={
            **dict.fromkeys(("--host", "--http-address"), ("host", any_address)),
            **dict.fromkeys(("--http-port", "--openai-port"), ("port", parsing.port)),
        },
        refused={
            "--model-repository": "name the repository in `model`",
            "--allow-http": "the probes and the gateway need HTTP",
            **dict.fromkeys(("--http-restricted-api", "--openai-restricted-api"), GATEWAY_CHECKS_KEYS),
        },
    ),
    translate=_translate,
    metrics=EngineMetrics(
        port=8002, own_port_only_without_files=True, waiting_requests="nv_inference_pending_request_count"
    ),
    falls_back_to_cpu=True,
)
