"""The bits that a value takes in each type, and the bytes that the weights then take."""

from dataclasses import dataclass

from roundhouse.api.endpoint import Options
from roundhouse.api.errors import InputError
from roundhouse.sizing.model import Model, Weights

GGUF_ENGINES = ("llamacpp", "ollama")

SCALE_BITS = 0.16
"""For each weight, where a group of 128 has a scale and a zero."""
CHECKPOINT_BITS: dict[str, float] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "eetq", "bnb-8bit"), 8),
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin"), 4 + SCALE_BITS),
    **dict.fromkeys(("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "bnb-4bit"), 4.5),
    "mxfp4": 4.25,
}
NEED_A_CHECKPOINT = ("awq", "awq_marlin", "gptq", "gptq_marlin", "fbgemm_fp8", "mxfp4")
"""The others are applied while loading."""
GGUF_BITS: dict[str, float] = {
    "F32": 32,
    "F16": 16,
    "BF16": 16,
    "Q8_0": 8.5,
    "Q6_K": 6.56,
    "Q5_1": 6.04,
    "Q5_K_M": 5.7,
    "Q5_K_S": 5.57,
    "Q5_0": 5.57,
    "Q4_1": 5.11,
    "Q4_K_M": 4.89,
    "IQ4_NL": 4.68,
    "Q4_K_S": 4.67,
    "Q4_0": 4.64,
    "IQ4_XS": 4.46,
    "Q3_K_L": 4.3,
    "Q3_K_M": 4.0,
    "IQ3_M": 3.76,
    "Q3_K_S": 3.64,
    "IQ3_XS": 3.5,
    "IQ3_XXS": 3.25,
    "Q2_K": 3.16,
    "IQ2_M": 2.93,
    "IQ2_XS": 2.59,
    "IQ2_XXS": 2.38,
    "IQ1_M": 2.15,
    "IQ1_S": 2.0,
}
"""Over a whole file, which mixes types, as llama.cpp publishes them for Llama 3 and 3.1 8B."""
USUAL_GGUF_TYPES = ("F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")
"""Those that are advised, the largest first."""

_CACHE_BITS: dict[str, float] = {
    **dict.fromkeys(("float16", "bfloat16"), 16),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2"), 8),
}
_GGML_CACHE_BITS: dict[str, float] = {
    **dict.fromkeys(("f32", "float32"), 32),
    **dict.fromkeys(("f16", "bf16", "float16", "bfloat16"), 16),
    **dict.fromkeys(("q8_0", "fp8", "fp8_e4m3", "fp8_e5m2"), 8.5),
    "q5_1": 6,
    "q5_0": 5.5,
    "q4_1": 5,
    **dict.fromkeys(("q4_0", "iq4_nl"), 4.5),
}


@dataclass(frozen=True)
class Loaded:
    """The weights in memory, in bytes."""

    layers: tuple[int, ...]
    embedding: int
    output: int | None
    rest: int
    kind: str
    is_exact: bool
    is_another_model: bool = False
    """These are the sizes of a conversion, which the engine does not make itself."""

    @property
    def total(self) -> int:
        return sum(self.layers) + self.embedding + (self.output or 0) + self.rest

    def scaled(self, total: float, kind: str) -> "Loaded":
        share = total / max(self.total, 1)
        return Loaded(
            tuple(round(size * share) for size in self.layers),
            round(self.embedding * share),
            self.output and round(self.output * share),
            round(self.rest * share),
            kind,
            is_exact=False,
            is_another_model=True,
        )


def loaded(model: Model, weights: Weights, engine: str, options: Options) -> Loaded:
    if engine in GGUF_ENGINES:
        return _as_gguf(model, weights, options.quantization)
    bits, method = _dtype_bits(model, engine, options), (options.quantization or "").lower()
    if model.is_quantized and method and not method.startswith(model.stored_as):
        raise InputError(f"--quantization: these weights are {model.stored_as} already; leave it out")
    if model.is_quantized:
        return _sized(weights, bits, bits, model.stored_as, weights.is_exact)
    if method:
        layer_bits = _known("--quantization", method, CHECKPOINT_BITS)
        return _sized(weights, layer_bits, bits, method, False, method in NEED_A_CHECKPOINT)
    kept = model.stored_as if model.stored_as.endswith(f"float{bits}") else f"{bits} bits"
    kind = kept if options.dtype in (None, "auto") else str(options.dtype)
    return _sized(weights, bits, bits, kind, weights.is_exact)


def cache_type(model: Model, engine: str, options: Options) -> tuple[str, float]:
    """Its name, and the bits of one value."""
    wanted = (options.kv_cache_dtype or "auto").lower()
    if wanted != "auto":
        return wanted, _known(
            "--kv-cache-dtype", wanted, _GGML_CACHE_BITS if engine in GGUF_ENGINES else _CACHE_BITS
        )
    if engine in GGUF_ENGINES:
        return "f16", 16
    bits = _dtype_bits(model, engine, options)
    return f"{bits} bits", bits


def _dtype_bits(model: Model, engine: str, options: Options) -> int:
    """Unless told otherwise, all engines but Transformers load float32 weights in 16 bits."""
    is_kept = engine == "transformers" and options.dtype in (None, "auto")
    return 32 if (model.stored_as if is_kept else options.dtype) == "float32" else 16


def _as_gguf(model: Model, weights: Weights, quantization: str | None) -> Loaded:
    stored = _sized(weights, 16, 16, model.stored_as, weights.is_exact)
    if model.is_gguf and not quantization:
        return stored
    name = (quantization or "F16").upper()
    if name in model.other_files:
        return stored.scaled(model.other_files[name], name)
    if not model.parameters:
        raise InputError("the size of a GGUF conversion of these weights is not known; name the conversion")
    return stored.scaled(model.parameters * _known("--quantization", name, GGUF_BITS) / 8, name)


def _sized(
    weights: Weights,
    layer_bits: float,
    bits: float,
    kind: str,
    is_exact: bool,
    is_another_model: bool = False,
) -> Loaded:
    """Quantization leaves the embedding and the output as they are."""
    return Loaded(
        tuple(part.size(layer_bits) for part in weights.layers),
        weights.embedding.size(bits),
        weights.output.size(bits) if weights.output else None,
        weights.rest.size(bits),
        kind,
        is_exact,
        is_another_model,
    )


def _known(flag: str, name: str, bits: dict[str, float]) -> float:
    if name not in bits:
        raise InputError(
            f"{flag}: the size of {name} on this engine is not known; use one of {', '.join(bits)}"
        )
    return bits[name]
