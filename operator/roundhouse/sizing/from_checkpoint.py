"""A model from its config.json and, where there are any, its safetensors headers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from roundhouse.api.errors import InputError
from roundhouse.api.redaction import shortened
from roundhouse.sizing.configs import Config
from roundhouse.sizing.model import Model, Part, Tensor, Weights, whole_number
from roundhouse.sizing.precision import CHECKPOINT_BITS, SCALE_BITS

_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h)\.([0-9]{1,9})\.")
_OTHER_TOWER = re.compile(r"vision|visual|audio|^mtp\.")
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)\.")
_OUTPUT = re.compile(r"(?:^|\.)(?:lm_head|embed_out)\.|^output\.")
# Older checkpoints hold masks and tables that engines work out for themselves.
_NOT_LOADED = re.compile(r"\.(?:attn|attention)\.(?:masked_)?bias$|\.inv_freq$|\.position_ids$")


def model_of_checkpoint(values: object, tensors: Sequence[Tensor] = ()) -> Model:
    config = Config(values)
    shape = config.shape()
    implied = config.weights(shape) if shape else None
    method, bits = _quantization(config)
    parameters = _count(implied) if implied else None
    stored_as = method or str(config.get("dtype") or "float32")
    notes = []
    weights = implied
    if tensors:
        weights = _stored(tensors, len(shape.layers) if shape else 0, config.is_tied)
        if not method:
            parameters = _count(weights)
            kinds: Counter[str] = Counter()
            for tensor in tensors:
                kinds[_FLOATS.get(tensor.kind, tensor.kind)] += tensor.size
            stored_as = kinds.most_common(1)[0][0]
    elif implied:
        if config.has_other_towers:
            notes.append("Only the language model is counted: config.json does not size the other parts.")
        if method and bits:
            weights = replace(implied, layers=tuple(Part(fixed=part.size(bits)) for part in implied.layers))
        elif method:
            weights = None
            notes.append("The size of this quantization is not known; name the model with its weights.")
    return Model(
        shortened(config.architecture, 64),
        shape,
        weights,
        parameters,
        shortened(stored_as, 64),
        task=config.task(),
        is_quantized=bool(method),
        notes=tuple(notes),
    )


def _count(weights: Weights) -> int:
    return sum([*weights.layers, weights.embedding, weights.output or Part()], weights.rest).floats


def _stored(tensors: Sequence[Tensor], count: int, is_tied: bool) -> Weights:
    layers = [Part()] * count
    embedding = output = rest = Part()
    for tensor in tensors:
        if _NOT_LOADED.search(tensor.name):
            continue
        part = Part(floats=tensor.elements) if tensor.kind in _FLOATS else Part(fixed=tensor.size)
        if _OTHER_TOWER.search(tensor.name):
            rest += part
        elif count and (found := _LAYER.search(tensor.name)):
            if int(found[1]) < count:  # later ones only draft tokens
                layers[int(found[1])] += part
        elif _EMBEDDING.search(tensor.name):
            embedding += part
        elif _OUTPUT.search(tensor.name):
            output += part
        else:
            rest += part
    if Part() in layers:
        raise InputError(
            f"it says {count} layers, but the weights have none for layer {layers.index(Part())}"
        )
    if embedding == Part():  # of a tied pair, either may be the one that is stored
        embedding, output = output, embedding
    return Weights(tuple(layers), embedding, None if is_tied else output, rest)


def _quantization(config: Config) -> tuple[str | None, float | None]:
    """The method, and its bits for each weight."""
    settings = config.get("quantization_config")
    if not settings:
        return None, None
    if not isinstance(settings, dict):
        raise InputError("quantization_config must be an object")
    method = str(settings.get("quant_method") or "quantized").lower()
    bits = settings.get("bits") or settings.get("w_bit")
    if isinstance(groups := settings.get("config_groups"), dict):
        match list(groups.values()):
            case [{"weights": {"num_bits": number}}]:
                bits = number
    if settings.get("load_in_8bit"):
        return method, CHECKPOINT_BITS["bnb-8bit"]
    if bits is None:
        return method, CHECKPOINT_BITS.get(method)
    whole = whole_number(bits, "quantization_config's bits", most=32)
    return method, whole + SCALE_BITS if whole < 8 else whole
