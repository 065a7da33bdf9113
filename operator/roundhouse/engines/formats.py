"""The formats that models come in. The format decides the engine when the user names none."""

from enum import Enum, auto

from roundhouse.api.sources import Hub, OllamaName, Source, source_basename


class ModelFormat(Enum):
    TRANSFORMERS = auto()
    """A folder with a config.json and the weights, usually as safetensors."""
    GGUF = auto()
    OLLAMA_LIBRARY = auto()
    """A name in Ollama's library, which only Ollama's client can pull."""


def guess_format(source: Source) -> ModelFormat:
    """Guess a model's format from its name alone, without reading any of its files."""
    match source:
        case OllamaName():
            return ModelFormat.OLLAMA_LIBRARY
        case Hub(repo, _, file, quant):
            is_gguf = bool(quant) or "gguf" in (file or repo).lower()
        case _:
            is_gguf = "gguf" in source_basename(source).lower()
    return ModelFormat.GGUF if is_gguf else ModelFormat.TRANSFORMERS
