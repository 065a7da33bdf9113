"""Every engine, by its name in `spec.engine`."""

from collections.abc import Mapping

from roundhouse.api.endpoint import EngineName
from roundhouse.engines import lmi, tgi, transformers, triton
from roundhouse.engines.engine import Engine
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
