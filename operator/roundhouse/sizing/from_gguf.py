"""A model from the headers of its GGUF files, as llama.cpp reads them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from roundhouse.api.errors import InputError
from roundhouse.api.redaction import shortened
from roundhouse.sizing.model import (
    MAX_LAYERS,
    Attention,
    Model,
    Part,
    Shape,
    Task,
    Tensor,
    Weights,
    alternating,
    whole_number,
)

_PLAIN = {
    *("llama", "mistral3", "deci", "smollm3", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe"),
    *("qwen3vl", "qwen3vlmoe", "gemma", "phi2", "phi3", "phimoe", "granite", "granitemoe", "command-r"),
    *("olmo", "olmoe", "deepseek", "deepseek2", "glm4", "glm4moe", "internlm2", "starcoder2", "stablelm"),
    *("falcon", "gpt2", "gptneox"),
}
# llama.cpp heeds a window in these alone, and has each one's period in its code.
_PERIODS = {"gemma2": 2, "gemma3": 6, "cohere2": 4, "gpt-oss": 2, "olmo2": 4}
_ENCODERS = {"bert", "nomic-bert", "jina-bert-v2", "modern-bert"}
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")


def model_of_gguf(metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> Model:
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise InputError("general.architecture is missing; of a split model, name the first part")
    if architecture == "clip" or metadata.get("general.type") == "adapter" or not tensors:
        raise InputError("it is an adapter, a projector or a vocabulary; name the model itself")
    shape = None
    if architecture in {*_PLAIN, *_PERIODS, *_ENCODERS}:
        shape = _shape(architecture, metadata, tensors)
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.kind] += tensor.size
    kind = sizes.most_common(1)[0][0]
    notes = []
    if shape and not shape.is_latent and f"{architecture}.attention.kv_lora_rank" in metadata:
        notes.append(
            "This file was converted before llama.cpp had latent attention, so whole keys and values are "
            "cached. A newer conversion needs a small part of this KV cache."
        )
    return Model(
        shortened(architecture, 64),
        shape,
        _weights(tensors, len(shape.layers) if shape else 0),
        sum(tensor.elements for tensor in tensors),
        kind,
        task=_task(architecture, metadata, tensors),
        is_gguf=True,
        is_quantized=kind not in ("F32", "F16", "BF16"),
        notes=tuple(notes),
    )


def _task(architecture: str, metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> Task | None:
    if any(tensor.name.startswith("cls.") for tensor in tensors):
        return "rerank"
    return "embed" if architecture in _ENCODERS or metadata.get(f"{architecture}.pooling_type") else None


def _shape(architecture: str, metadata: Mapping[str, object], tensors: Sequence[Tensor]) -> Shape:
    def number(key: str, default: int | None = None, least: int = 1) -> int:
        return whole_number(metadata.get(f"{architecture}.{key}", default), f"{architecture}.{key}", least)

    def each_layer(key: str, default: list[int] | None = None) -> list[int]:
        name = f"{architecture}.{key}"
        value = metadata.get(name, default)
        values = value if isinstance(value, list) else [value] * count
        if len(values) < count:
            raise InputError(f"{name} has {len(values)} values for {count} layers")
        return [whole_number(each, name, 0) for each in values[:count]]

    key = f"{architecture}.block_count"
    blocks = whole_number(metadata.get(key), key, most=MAX_LAYERS)
    # The last blocks may only draft tokens, and are not loaded.
    count = max(1, blocks - number("nextn_predict_layers", 0, least=0))
    hidden = number("embedding_length")
    heads = each_layer("attention.head_count")
    usual = hidden // max(*heads, 1)
    is_latent = f"{architecture}.attention.key_length_mla" in metadata
    width = number("attention.key_length", usual)
    width += 0 if is_latent else number("attention.value_length", usual)

    window, slides = 0, [False] * count
    if architecture in _PERIODS:
        window = number("attention.sliding_window", 4096 if architecture == "gemma2" else 0, least=0)
        slides = alternating(count, _PERIODS[architecture])
    embedding = next((each.elements for each in tensors if each.name == "token_embd.weight"), 0)
    return Shape(
        tuple(
            Attention(
                kv_heads, 0 if architecture in _ENCODERS else width, window if window and slide else None
            )
            for kv_heads, slide in zip(each_layer("attention.head_count_kv", heads), slides, strict=True)
        ),
        max(*heads, 1),
        hidden,
        0 if architecture in _ENCODERS else embedding // hidden,
        number("context_length"),
        experts=number("expert_count", 0, least=0),
        is_latent=is_latent,
    )


def _weights(tensors: Sequence[Tensor], count: int) -> Weights:
    layers = [0] * count
    others: Counter[str] = Counter()
    for tensor in tensors:
        if not (count and (found := _LAYER.match(tensor.name))):
            others[tensor.name] += tensor.size
        elif int(found[1]) < count:
            layers[int(found[1])] += tensor.size
    if 0 in layers:
        raise InputError(f"it has no tensors for layer {layers.index(0)} of {count}; a part may be missing")
    embedding, output = others.pop("token_embd.weight", 0), others.pop("output.weight", 0)
    return Weights(
        tuple(Part(fixed=size) for size in layers),
        Part(fixed=embedding),
        Part(fixed=output) if output else None,
        Part(fixed=others.total()),
    )
