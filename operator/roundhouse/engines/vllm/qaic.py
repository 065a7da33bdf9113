"""Qualcomm's builds of vLLM, for Cloud AI 100. SDK 1.22 moved its flags into one JSON value."""

from roundhouse.api.config import Family
from roundhouse.api.downloads import Want
from roundhouse.api.names import Object
from roundhouse.settings.command import Command
from roundhouse.settings.flags import compact_json
from roundhouse.settings.values import Settings

IMAGE = "ghcr.io/qualcomm/cloud_ai_inference_vllm:1.23.2.0"
OLDER_IMAGES: dict[str, dict[Family, str]] = {
    "sdk-1-21": {"qaic": "ghcr.io/quic/cloud_ai_inference_vllm:1.21.4.0"},
    "sdk-1-20": {"qaic": "ghcr.io/quic/cloud_ai_inference_ubuntu22:1.20.4.0"},
}


def translate(settings: Settings, command: Command) -> None:
    """Add the flags in which Qualcomm's vLLM differs: the model, devices, task and prefill length.

    The caller adds the flags that every vLLM shares.
    """
    # With a compiled model, `model` gives only its configuration and tokenizer.
    want: Want = "metadata" if settings.compiled_model else "weights"
    command.flag("model", "--model", command.weights.transformers_model("model", settings.model, want))
    qpc = None  # the folder of the compiled model, which Qualcomm calls a QPC
    if settings.compiled_model:
        qpc = command.weights.folder("compiled_model", settings.compiled_model, "qpc")
    else:
        command.variable(None, "QEFF_HOME", command.weights.cache_folder("qeff"))  # compiling takes minutes

    if settings.sdk and settings.sdk < (1, 22):
        _translate_before_sdk_1_22(settings, qpc, command)
    else:
        _translate_since_sdk_1_22(settings, qpc, command)
    if (settings.pipeline_parallel or 1) > 1:
        command.invalid("pipeline_parallel", "a model is sliced over all its devices; use tensorParallel")
    command.unsupported("cuda_graphs", "the model is compiled ahead of time")
    if settings.adapters and settings.speculative_tokens:
        command.invalid("speculative_tokens", "cannot be used together with adapters on qaic")


def _translate_since_sdk_1_22(settings: Settings, qpc: str | None, command: Command) -> None:
    """Add the devices, task and prefill length, mostly as keys of --additional-config.

    `qpc` is the folder of a compiled model, if there is one.
    """
    shards = settings.tensor_parallel or 1
    overrides: Object = {}
    config: Object = {}
    if settings.device_ids:
        config["device_group"] = list(settings.device_ids[:shards])
    else:
        overrides["num_devices"] = shards  # the runtime picks among those that the plugin gave
    command.translated("tensor_parallel", note=f"the model is sliced over {shards} devices")
    if settings.max_batch_tokens:
        overrides["prefill_seq_len"] = settings.max_batch_tokens
        command.translated("max_batch_tokens", f"prefill_seq_len={settings.max_batch_tokens}")
    if settings.task in ("embed", "rerank"):
        command.flag("task", "--runner", "pooling")
        overrides["pooling_device"] = "cpu"
    command.flag(None, "--additional-config", compact_json(config | {"override_qaic_config": overrides}))
    if qpc:
        command.variable("compiled_model", "VLLM_QAIC_QPC_PATH", qpc)


def _translate_before_sdk_1_22(settings: Settings, qpc: str | None, command: Command) -> None:
    """Choose the older SDK's image, and add the devices, task and prefill length as separate flags.

    `qpc` is the folder of a compiled model, if there is one.
    """
    shards = settings.tensor_parallel or 1
    if settings.sdk < (1, 21):
        command.image_variant = "sdk-1-20"
        command.program = ["/opt/vllm-env/bin/python3", "-m", "vllm.entrypoints.openai.api_server"]
        command.flag(None, "--device", "qaic")
        command.flag("tensor_parallel", "--tensor-parallel-size", shards)
    else:
        command.image_variant = "sdk-1-21"
    # Devices from the plugin are numbered from 0 in the container.
    group = settings.device_ids[:shards] or range(shards)
    command.flag("tensor_parallel", "--device-group", ",".join(map(str, group)))
    command.option("max_batch_tokens", "--max-seq-len-to-capture", settings.max_batch_tokens)
    if settings.task in ("embed", "rerank"):
        command.flag("task", "--task", "embed" if settings.task == "embed" else "score")
    if qpc and " " in qpc:
        command.invalid("compiled_model", "this SDK cannot take a path with a space")
    elif qpc:
        command.flag("compiled_model", "--override-qaic-config", f"qpc_path={qpc}")
