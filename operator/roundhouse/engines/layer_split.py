"""Helpers for the engines that give each device whole layers: llama.cpp, Ollama and Transformers."""

from collections.abc import Iterator

from roundhouse.settings.command import Command
from roundhouse.settings.values import Settings

_GGML_CACHE_TYPES = {"auto": "f16", "float16": "f16", "bfloat16": "bf16", "float32": "f32"} | dict.fromkeys(
    ("fp8", "fp8_e4m3", "fp8_e5m2"), "q8_0"
)


def usable_parallel_sizes(settings: Settings, command: Command) -> Iterator[tuple[str, int]]:
    """Yield (key, size) for `tensor_parallel` and `pipeline_parallel`, each only if it is set.

    A size above 1 on a pod without devices is not yielded, but reported in `command` as unsupported.
    """
    for key in ("tensor_parallel", "pipeline_parallel"):
        if size := getattr(settings, key):
            if settings.devices or size == 1:
                yield key, size
            else:
                command.unsupported(key, "there are no devices to spread over; set accelerator")


def ggml_cache_type(wanted: str | None, known: tuple[str, ...], command: Command) -> str | None:
    """Return ggml's name for the KV cache type `wanted`. ggml is the tensor library of llama.cpp and Ollama.

    Returns None if `wanted` is None, or if the type is not among `known`, the types that the engine takes.
    Such a type is also reported in `command` as invalid.
    """
    if wanted is None:
        return None
    cache_type = _GGML_CACHE_TYPES.get(wanted.lower(), wanted.lower())
    if cache_type not in known:
        command.invalid("kv_cache_dtype", f"must be fp8 or one of {', '.join(known)}")
        return None
    if wanted.lower().startswith("fp8"):
        command.translated("kv_cache_dtype", note=f"the nearest type to {wanted}")
    return cache_type
