"""Text Generation Inference. It is configured by variables, as its entrypoint splits arguments at spaces."""

from roundhouse.api.downloads import HUB_CACHE
from roundhouse.api.sources import Hub
from roundhouse.engines.engine import GATEWAY_CHECKS_KEYS, Engine, any_address, model_in_args
from roundhouse.engines.metrics import EngineMetrics
from roundhouse.engines.traits import CHAT, COMPLETIONS, Traits
from roundhouse.settings import parsing
from roundhouse.settings.command import Command
from roundhouse.settings.flags import Syntax
from roundhouse.settings.tgi.variables import VARIABLES
from roundhouse.settings.values import Settings, TgiMethod

_IMAGE = "ghcr.io/huggingface/text-generation-inference"

_BASE_MODEL = "tgi"  # any other `model` in a request is read as an adapter's id
_BODY_LIMIT = 64 * 2**20  # the gateway's default
_NO_TUNNEL = "TGI would listen on the tunnel only; expose the gateway instead"

_AT_LOAD = ("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4")
_ON_GAUDI = ("awq", "gptq", "fp8", "compressed-tensors")
_METHODS = (*_ON_GAUDI, "marlin", "exl2", "eetq", *_AT_LOAD)
_CACHE_TYPES = {"amd": ("fp8_e4m3fn",), "cpu": ("fp8_e5m2",)}

_ALSO_FLAGS = (
    *("REVISION", "NUM_SHARD", "QUANTIZE", "DTYPE", "KV_CACHE_DTYPE", "SPECULATE", "CUDA_GRAPHS"),
    *("MAX_TOTAL_TOKENS", "MAX_BATCH_PREFILL_TOKENS", "MAX_BATCH_SIZE", "CUDA_MEMORY_FRACTION"),
)


def _translate(settings: Settings, command: Command) -> None:
    # Gaudi's entrypoint script would keep SIGTERM from the launcher, and the CPU image has none.
    launcher = "/tgi-entrypoint.sh" if settings.family in ("nvidia", "amd") else "text-generation-launcher"
    command.program = ["env", "-u", "API_KEY", launcher]  # a Secret in envFrom may bring one unseen
    command.served_model = _BASE_MODEL
    command.variable(None, "HOSTNAME", "0.0.0.0")
    command.variable(None, "PORT", settings.port)
    command.variable("body_limit", "PAYLOAD_LIMIT", _BODY_LIMIT)
    command.honoured("stop_seconds")  # it finishes its requests after SIGTERM, with or without the variable
    _model(settings, command)
    _shards(settings, command)
    for key, name in (
        ("max_model_len", "MAX_TOTAL_TOKENS"),
        ("max_batch_tokens", "MAX_BATCH_PREFILL_TOKENS"),
        ("memory_fraction", "CUDA_MEMORY_FRACTION"),
        ("speculative_tokens", "SPECULATE"),
        ("stop_seconds", "GRACEFUL_TERMINATION_TIMEOUT"),
    ):
        if (value := getattr(settings, key)) is not None:
            command.variable(key, name, value)
    if settings.max_batch_size:
        note = "TGI ignores it while it splits prompts over steps; PREFILL_CHUNKING=0 turns that off"
        command.variable("max_batch_size", "MAX_BATCH_SIZE", settings.max_batch_size, note)
    _weight_types(settings, command)
    _cache_type(settings, command)
    _switches(settings, command)
    _adapters(settings, command)
    command.honoured("tool_parser", note="not needed: TGI makes tool calls with a grammar")
    command.unsupported("reasoning_parser", "TGI leaves reasoning in the answer; engine: vllm separates it")
    command.unsupported("tokenizer", "TGI takes the model's own; put the files in the model's folder")
    command.unsupported(
        "chat_template", "name a tokenizer_config.json that holds it in TOKENIZER_CONFIG_PATH"
    )
    command.unsupported("task", "TGI only generates text; set engine: vllm")
    command.unsupported("compiled_model", "set engine: triton for a TensorRT-LLM engine")
    for key in ("gpu_layers", "tensor_split"):
        command.unsupported(key, "TGI puts every layer on devices, in equal shares")


def _model(settings: Settings, command: Command) -> None:
    model = settings.model
    name = command.weights.transformers_model("model", model)
    command.variable("model", "MODEL_ID", name)
    if isinstance(model, Hub) and name == model.repo:
        if model.revision:
            command.variable("revision", "REVISION", model.revision)
        if settings.family == "cpu":  # that image names a cache of its own, whatever HF_HOME says
            command.flag(None, "--huggingface-hub-cache", command.weights.cache_folder(HUB_CACHE))


def _shards(settings: Settings, command: Command) -> None:
    shards = settings.tensor_parallel or 1
    command.variable("tensor_parallel", "NUM_SHARD", shards)  # unset, TGI counts NVIDIA's devices only
    if shards > 1 and settings.family == "gaudi":
        command.variable("lazy_collectives", "PT_HPU_ENABLE_LAZY_COLLECTIVES", 1)
    if settings.pipeline_parallel == 1:
        command.honoured("pipeline_parallel", note="the engine's default")
    else:
        command.unsupported("pipeline_parallel", "TGI splits each layer; set options.tensorParallel instead")


def _weight_types(settings: Settings, command: Command) -> None:
    wanted, is_gaudi = settings.quantization, settings.family == "gaudi"
    method = wanted.name if isinstance(wanted, TgiMethod) else wanted
    if method and method not in (methods := _ON_GAUDI if is_gaudi else _METHODS):
        command.invalid("quantization", f"on {settings.family}, TGI takes one of {', '.join(methods)}")
    elif method == "exl2" and (settings.tensor_parallel or 1) > 1:
        command.invalid("quantization", "TGI runs exl2 on one device only")
    elif method:
        command.variable("quantization", "QUANTIZE", method)

    if settings.dtype in (None, "auto"):
        command.honoured("dtype", note="the engine's default")
    elif settings.dtype == "float32":
        command.unsupported("dtype", "TGI takes float16 or bfloat16")
    elif method and method not in _AT_LOAD and not is_gaudi:
        command.invalid("dtype", "TGI refuses it together with quantization; leave one of them out")
    else:
        command.variable("dtype", "DTYPE", settings.dtype)


def _cache_type(settings: Settings, command: Command) -> None:
    wanted = (settings.kv_cache_dtype or "auto").lower()
    choices = _CACHE_TYPES.get(settings.family, ("fp8_e4m3fn", "fp8_e5m2"))
    cache_type = {"fp8": choices[0], "fp8_e4m3": "fp8_e4m3fn"}.get(wanted, wanted)
    if wanted == "auto":
        command.honoured("kv_cache_dtype", note="the engine's default")
    elif cache_type in choices:
        command.variable("kv_cache_dtype", "KV_CACHE_DTYPE", cache_type)
    else:
        command.invalid("kv_cache_dtype", f"on {settings.family}, TGI takes fp8, {' or '.join(choices)}")


def _switches(settings: Settings, command: Command) -> None:
    match settings.cuda_graphs:
        case False:
            command.variable("cuda_graphs", "CUDA_GRAPHS", 0)
        case True:
            command.honoured("cuda_graphs", note="the engine's default")
        case tuple(sizes):
            command.variable("cuda_graphs", "CUDA_GRAPHS", ",".join(map(str, sizes)))
    if settings.prefix_caching and settings.family == "gaudi":
        command.unsupported("prefix_caching", "TGI's Gaudi build has none")
    elif settings.prefix_caching is not None:
        command.variable("prefix_caching", "PREFIX_CACHING", int(settings.prefix_caching))
        if settings.prefix_caching and settings.family == "amd":
            command.variable("attention", "ATTENTION", "flashdecoding")  # the image's `paged` refuses it
    if settings.trust_remote_code:
        command.variable("trust_remote_code", "TRUST_REMOTE_CODE", "true")
    else:
        command.default("trust_remote_code", "--trust-remote-code")


def _adapters(settings: Settings, command: Command) -> None:
    entries = []
    for name, source in settings.adapters:
        path = command.weights.transformers_folder("adapters", source)
        if name == _BASE_MODEL:
            command.invalid("adapters", f"TGI keeps the name {name} for the model itself; choose another")
            return
        if any(mark in path for mark in ",=@"):
            command.invalid("adapters", f"TGI cannot read the path of {name}; rename it to have no , = or @")
            return
        entries.append(f"{name}={path}")
        command.selectors[name] = {"model": name}
    if entries:
        command.variable("adapters", "LORA_ADAPTERS", ",".join(entries), "TGI then runs without CUDA graphs")


def _port(text: str) -> int:
    if (port := parsing.port(text)) < 1024:
        raise ValueError("must be 1024 or more, as the pod may not bind lower ports; it can be left out")
    return port


ENGINE = Engine(
    title="TGI",
    images={
        "cpu": f"{_IMAGE}:3.3.7-intel-cpu",
        "nvidia": f"{_IMAGE}:3.3.7",
        # The newest tags that TGI's manual names for these.
        "amd": f"{_IMAGE}:3.3.5-rocm",
        "gaudi": f"{_IMAGE}:3.3.5-gaudi",
    },
    port=8080,
    health_path="/health",
    traits=Traits(
        routes=frozenset({CHAT, COMPLETIONS}),
        fixed_model_name=True,
        keeps_stop_sequence=True,
        own_finish_reasons={"eos_token": "stop", "stop_sequence": "stop"},
        speaks_tgi=True,
    ),
    syntax=Syntax(
        synonyms={"-p": "--port"},
        settings={
            "--model-id": ("model", model_in_args),
            "--hostname": ("host", any_address),
            "--port": ("port", _port),
        }
        | {
            f"--{name.lower().replace('_', '-')}": (str(VARIABLES[name].key), VARIABLES[name].parse)
            for name in _ALSO_FLAGS
        },
        refused={
            "--api-key": GATEWAY_CHECKS_KEYS,
            "--lora-adapters": "list them in adapters, so that the gateway serves each under its name",
            **dict.fromkeys(("--ngrok", "--ngrok-authtoken", "--ngrok-edge"), _NO_TUNNEL),
        },
    ),
    translate=_translate,
    refused_variables={
        "API_KEY": GATEWAY_CHECKS_KEYS,
        **dict.fromkeys(("NGROK", "NGROK_AUTHTOKEN", "NGROK_EDGE"), _NO_TUNNEL),
    },
    reads_tgi_variables=True,
    needs_root=True,  # its Python lives under /root, and its router writes a tokenizer into the image
    metrics=EngineMetrics(
        running_requests="tgi_batch_current_size",
        waiting_requests="tgi_queue_size",
        queue_seconds="tgi_request_queue_duration",
    ),
)
