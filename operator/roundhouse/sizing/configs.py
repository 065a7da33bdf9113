"""A Transformers config.json: the cache's shape, and the parameters that it implies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from roundhouse.api.errors import InputError
from roundhouse.sizing.model import (
    MAX_LAYERS,
    MAX_NUMBER,
    Attention,
    Part,
    Shape,
    Task,
    Weights,
    alternating,
    whole_number,
)


@dataclass(frozen=True)
class _Family:
    matrices: int = 3
    """Of a feed-forward block: 3 where it is gated."""
    period: int | None = None
    """Each layer slides but every `period`th; 0 is all of them."""
    is_encoder: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Transformers leaves these out when it saves."""


_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256, "sliding_window": 4096}
_GEMMA3 = _GEMMA | {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
}
_FAMILIES = {
    **dict.fromkeys(("llama", "granite", "granitemoe", "olmo", "olmo2", "olmoe", "glm4"), _Family()),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "internlm2", "stablelm"), _Family()),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen2_vl_text", "qwen2_5_vl_text"), _Family()),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), _Family()),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe"), _Family()),
    **dict.fromkeys(("mistral", "mixtral", "ministral3", "phi3", "phimoe"), _Family(period=0)),
    **dict.fromkeys(("cohere", "smollm3"), _Family(defaults=_TIED)),
    **dict.fromkeys(("phi", "gpt_neox"), _Family(matrices=2)),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _Family(2, is_encoder=True, defaults=_TIED)),
    "gemma": _Family(defaults=_GEMMA),
    "gemma2": _Family(period=2, defaults=_GEMMA),
    "gemma3_text": _Family(period=6, defaults=_GEMMA3),
    "cohere2": _Family(period=4, defaults=_TIED | {"sliding_window": 4096}),
    "olmo3": _Family(period=4),
    "gpt_oss": _Family(period=2),
    "starcoder2": _Family(matrices=2, period=0, defaults=_TIED),
    "gpt2": _Family(matrices=2, defaults=_TIED),
}
_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer",),
    "num_attention_heads": ("n_head",),
    "hidden_size": ("n_embd",),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "dtype": ("torch_dtype",),
    "rope_parameters": ("rope_scaling",),
}
_SLIDES = {"full_attention": False, "sliding_attention": True}


class Config:
    """Of a model that also sees or hears, the language model's."""

    def __init__(self, whole: object) -> None:
        if not isinstance(whole, dict) or not isinstance(whole.get("model_type"), str):
            raise InputError("it has no model_type, so it is not a Transformers model's config.json")
        self.architecture: str = whole["model_type"]
        inner = whole.get("text_config")
        self.has_other_towers = isinstance(inner, dict) or "vision_config" in whole
        values = whole | inner if isinstance(inner, dict) else whole
        self._family = _FAMILIES.get(str(values["model_type"]))
        self._values = {**(self._family.defaults if self._family else {}), **values}
        self.is_tied = bool(self.get("tie_word_embeddings"))

    def get(self, key: str) -> Any:
        return self._values.get(self._name(key))

    def shape(self) -> Shape | None:
        if not self._family:
            return None
        count = whole_number(self.get("num_hidden_layers"), "num_hidden_layers", most=MAX_LAYERS)
        if (slides := self._slides(self._family, count)) is None:
            return None
        heads, hidden = self._number("num_attention_heads"), self._number("hidden_size")
        if latent := self._optional("kv_lora_rank"):
            kv_heads, width = 1, latent + self._number("qk_rope_head_dim")
        else:
            kv_heads, width = self._number("num_key_value_heads", heads), 2 * self._head_size()
        window = self._optional("sliding_window") if any(slides) else 0
        width = 0 if self._family.is_encoder else width
        return Shape(
            tuple(Attention(kv_heads, width, window if window and slide else None) for slide in slides),
            heads,
            hidden,
            0 if self._family.is_encoder else self._number("vocab_size"),
            self._longest_context(),
            self._number("intermediate_size", 4 * hidden if self._family.matrices == 2 else None),
            self._optional("num_experts"),
            is_latent=bool(latent),
        )

    def task(self) -> Task | None:
        if any(str(name).endswith("ForSequenceClassification") for name in self._list("architectures")):
            return "rerank"
        return "embed" if self._family and self._family.is_encoder else None

    def weights(self, shape: Shape) -> Weights:
        """Without biases and the smaller norms."""
        attention = self._attention(shape) + 2 * shape.hidden
        table = Part(self._number("vocab_size") * shape.hidden)
        layers = (Part(attention + self._feed_forward(shape, index)) for index in range(len(shape.layers)))
        return Weights(
            tuple(layers), table, None if self.is_tied else table, Part(shape.hidden), is_exact=False
        )

    def _name(self, key: str) -> str:
        """As this file spells it."""
        names = (key, *_OTHER_NAMES.get(key, ()))
        return next((name for name in names if self._values.get(name) is not None), key)

    def _number(self, key: str, default: int | None = None) -> int:
        return whole_number(default if self.get(key) is None else self.get(key), self._name(key))

    def _optional(self, key: str) -> int:
        return whole_number(self.get(key) or 0, self._name(key), least=0)

    def _list(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key) or [], list):
            raise InputError(f"{key} must be a list")
        return value

    def _head_size(self) -> int:
        return self._number("head_dim", self._number("hidden_size") // self._number("num_attention_heads"))

    def _slides(self, family: _Family, count: int) -> list[bool] | None:
        """None where some layer is of a kind that is not known."""
        if kinds := [str(kind) for kind in self._list("layer_types")[:count]]:
            if len(kinds) < count:
                raise InputError(f"layer_types has {len(kinds)} values for {count} layers")
            return [_SLIDES[kind] for kind in kinds] if set(kinds) <= set(_SLIDES) else None
        if self.get("use_sliding_window"):
            return [index >= self._optional("max_window_layers") for index in range(count)]
        if family.period:
            return alternating(count, self._number("sliding_window_pattern", family.period))
        return [family.period == 0] * count

    def _longest_context(self) -> int:
        """As vLLM has it: other kinds of scaling are in max_position_embeddings already."""
        longest, rope = self._number("max_position_embeddings"), self.get("rope_parameters")
        is_stretched = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in (
            "linear",
            "dynamic",
        )
        if is_stretched and not self.architecture.startswith("gemma3"):
            factor = rope.get("factor")
            if isinstance(factor, int | float) and 1 <= factor <= MAX_NUMBER:
                return min(int(longest * factor), MAX_NUMBER)
        return longest

    def _attention(self, shape: Shape) -> int:
        hidden, heads = shape.hidden, shape.heads
        if not shape.is_latent:
            return 2 * hidden * self._head_size() * (heads + shape.layers[0].kv_heads)
        latent, rotary = self._number("kv_lora_rank"), self._number("qk_rope_head_dim")
        key, value = self._number("qk_nope_head_dim"), self._number("v_head_dim")
        queries, rank = heads * (key + rotary), self._optional("q_lora_rank")
        return (
            (rank * (hidden + queries) if rank else hidden * queries)
            + hidden * (latent + rotary)
            + latent * heads * (key + value)
            + heads * value * hidden
        )

    def _feed_forward(self, shape: Shape, index: int) -> int:
        assert self._family
        column = self._family.matrices * shape.hidden
        if (
            not shape.experts
            or index < self._optional("first_k_dense_replace")
            or index in self._list("mlp_only_layers")
            or (index + 1) % self._number("decoder_sparse_step", 1)
        ):
            return column * shape.feed_forward
        expert = self._number("moe_intermediate_size", shape.feed_forward)
        shared = self._optional("n_shared_experts") * expert + self._optional(
            "shared_expert_intermediate_size"
        )
        return column * (shape.experts * expert + shared) + shape.experts * shape.hidden
