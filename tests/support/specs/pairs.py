"""Every engine on every accelerator family that it lists."""

from roundhouse.engines.registry import ENGINES

_MODELS = {"llamacpp": "org/repo-GGUF", "ollama": "ollama://name:tag"}

PAIRS = [(engine, family) for engine in ENGINES for family in ENGINES[engine].images]


def spec_of(engine, family):
    """Return the smallest spec that runs on this engine and accelerator family."""
    # Triton serves a hub model on GPUs only, and a model repository anywhere.
    model = (
        "s3://bucket/repository/"
        if (engine, family) == ("triton", "cpu")
        else _MODELS.get(engine, "org/repo")
    )
    return {"engine": engine, "model": model, "accelerator": {"type": family}}
