"""Describes a model from the headers of its GGUF files, read as llama.cpp reads them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from roundhouse.api.errors import InputError
from roundhouse.api.redaction import shorten
from roundhouse.fetch.headers import Tensor
from roundhouse.sizing.model import (
    MAX_LAYERS,
    LayerCache,
    ModelMetadata,
    ModelShape,
    PoolingTask,
    StoredWeights,
    WeightSize,
    check_whole_number,
    main_tensor_type,
    sliding_layers,
)

_WITHOUT_WINDOWS = {
    *("llama", "mistral3", "deci", "smollm3", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe"),
    *("qwen3vl", "qwen3vlmoe", "gemma", "phi2", "phi3", "phimoe", "granite", "granitemoe", "command-r"),
    *("olmo", "olmoe", "deepseek", "deepseek2", "glm4", "glm4moe", "internlm2", "starcoder2", "stablelm"),
    *("falcon", "gpt2", "gptneox"),
}
# llama.cpp uses a sliding window only in these architectures. With a period of n, every nth layer sees the
# whole context.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "gpt-oss": 2, "olmo2": 4}
_ENCODERS = {"bert", "nomic-bert", "jina-bert-v2", "modern-bert"}
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def model_from_gguf(metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> ModelMetadata:
    """Describe a GGUF model from the `metadata` of its first file and the `tensors` of all its files."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError("general.architecture is missing; of a split model, name the first part")
    if architecture == "clip" or metadata.get("general.type") == "adapter" or not tensors:
        raise InputError("it is an adapter, a projector or a vocabulary; name the model itself")
    shape = None
    if architecture in {*_WITHOUT_WINDOWS, *_WINDOW_PERIODS, *_ENCODERS}:
        shape = _shape(architecture, metadata, tensors)
    kind = main_tensor_type(tensors)
    notes = []
    if shape and not shape.is_latent and f"{architecture}.attention.kv_lora_rank" in metadata:
        notes.append(
            "This file was converted before llama.cpp had latent attention, so whole keys and values are "
            "cached. A newer conversion needs a small part of this KV cache."
        )
    return ModelMetadata(
        architecture=shorten(architecture, 64),
        shape=shape,
        weights=_stored_weights(tensors, len(shape.layers) if shape else 0),
        parameters=sum(tensor.elements for tensor in tensors),
        stored_as=kind,
        task=_task(architecture, metadata, tensors),
        is_gguf=True,
        is_quantized=kind not in ("F32", "F16", "BF16"),
        notes=tuple(notes),
    )


def _task(architecture: str, metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> PoolingTask | None:
    """Return "rerank" or "embed" for a model with that task, or None for a model that generates text."""
    if any(tensor.name.startswith("cls.") for tensor in tensors):
        return "rerank"
    return "embed" if architecture in _ENCODERS or metadata.get(f"{architecture}.pooling_type") else None


def _shape(architecture: str, metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> ModelShape:
    """Return the dimensions of a model of a known architecture. Raise InputError for a bad value."""

    def number(key: str, default: int | None = None, minimum: int = 1) -> int:
        """Return the whole number under the architecture's `key`, which is required without a `default`."""
        return check_whole_number(
            metadata.get(f"{architecture}.{key}", default), f"{architecture}.{key}", minimum
        )

    def each_layer(key: str, default: list[int] | None = None) -> list[int]:
        """Return a value for each layer, from a key that holds either one number or a list."""
        name = f"{architecture}.{key}"
        value = metadata.get(name, default)
        values = value if isinstance(value, list) else [value] * count
        if len(values) < count:
            raise InputError(f"{name} has {len(values)} values for {count} layers")
        return [check_whole_number(each, name, 0) for each in values[:count]]

    key = f"{architecture}.block_count"
    blocks = check_whole_number(metadata.get(key), key, maximum=MAX_LAYERS)
    # The last blocks may only draft tokens, and are not loaded.
    count = max(1, blocks - number("nextn_predict_layers", 0, minimum=0))
    hidden = number("embedding_length")
    heads = each_layer("attention.head_count")
    head_size = hidden // max(*heads, 1)
    is_latent = f"{architecture}.attention.key_length_mla" in metadata
    width = number("attention.key_length", head_size)
    width += 0 if is_latent else number("attention.value_length", head_size)

    window = 0
    slides = [False] * count
    if architecture in _WINDOW_PERIODS:
        window = number("attention.sliding_window", 4096 if architecture == "gemma2" else 0, minimum=0)
        slides = sliding_layers(count, _WINDOW_PERIODS[architecture])
    embedding = next((each.elements for each in tensors if each.name == "token_embd.weight"), 0)
    is_encoder = architecture in _ENCODERS
    layers = tuple(
        LayerCache(kv_heads, 0 if is_encoder else width, window if window and slide else None)
        for kv_heads, slide in zip(each_layer("attention.head_count_kv", heads), slides, strict=True)
    )
    return ModelShape(
        layers=layers,
        heads=max(*heads, 1),
        hidden=hidden,
        vocabulary=0 if is_encoder else embedding // hidden,
        max_context=number("context_length"),
        experts=number("expert_count", 0, minimum=0),
        is_latent=is_latent,
    )


def _stored_weights(tensors: Sequence[Tensor], count: int) -> StoredWeights:
    """Add up the tensors' bytes by layer, for `count` layers, and by the other parts of the model.

    `count` is 0 if the shape is not known. Raises InputError if a layer has no tensors.
    """
    layers = [0] * count
    others: Counter[str] = Counter()
    for tensor in tensors:
        if not (count and (found := _LAYER.match(tensor.name))):
            others[tensor.name] += tensor.size
        elif int(found[1]) < count:
            layers[int(found[1])] += tensor.size
    if 0 in layers:
        raise InputError(f"it has no tensors for layer {layers.index(0)} of {count}; a part may be missing")
    embedding = others.pop("token_embd.weight", 0)
    output = others.pop("output.weight", 0)
    return StoredWeights(
        layers=tuple(WeightSize(fixed=size) for size in layers),
        embedding=WeightSize(fixed=embedding),
        output=WeightSize(fixed=output) if output else None,
        rest=WeightSize(fixed=others.total()),
    )
