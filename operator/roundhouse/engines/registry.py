"""Every engine, by its name in `spec.engine`."""

from collections.abc import Mapping

from roundhouse.api.endpoint import EngineName
from roundhouse.engines import lmi, tgi, transformers, triton
from roundhouse.engines.engine import Engine
from roundhouse.engines.formats import ModelFormat
from roundhouse.engines.llamacpp import server as llamacpp
from roundhouse.engines.ollama import server as ollama
from roundhouse.engines.vllm import server as vllm

ENGINES: Mapping[EngineName, Engine] = {
    "vllm": vllm.ENGINE,
    "tgi": tgi.ENGINE,
    "triton": triton.ENGINE,
    "llamacpp": llamacpp.ENGINE,
    "ollama": ollama.ENGINE,
    "transformers": transformers.ENGINE,
    "lmi": lmi.ENGINE,
}


def find_engine(name: str) -> Engine | None:
    """Return the engine of this name, or None. For names that nothing has validated, such as a label."""
    return next((engine for known, engine in ENGINES.items() if known == name), None)


def default_engine(model_format: ModelFormat) -> EngineName:
    """Return the name of the engine that serves a model of this format when the user names none."""
    return next(name for name, engine in ENGINES.items() if engine.default_for is model_format)
