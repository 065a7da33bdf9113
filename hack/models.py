"""The small real models that the demo and the tests serve."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hack.cache import cached, content_key
from hack.paths import MODELS
from hack.process import HackError, free_port, run, step, succeeds, wait_until
from hack.tools import PROGRAMS, tool

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = "smollm2-135m-instruct"
GGUF = f"{FOLDER}.gguf"

# Only the tests use the models below.
GGUF_F32 = f"{FOLDER}-f32.gguf"
"""The demo's model with 32-bit weights, which the tests' build of llama.cpp runs four times as fast.

8-bit weights are as fast, but their greedy answers vary with what the prompt cache holds.
"""
EMBEDDER = "all-minilm-l6-v2"
EMBEDDER_GGUF = f"{EMBEDDER}.gguf"
RERANKER = "ms-marco-minilm-l6-v2"
RERANKER_GGUF = f"{RERANKER}.gguf"
WHISPER = "whisper-tiny"
ADAPTER = "smollm2-lora"
"""A LoRA adapter for the demo's model. Its random weights of rank 8 change the model's output."""
ADAPTER_GGUF = f"{ADAPTER}.gguf"

_OTHER_REPOSITORIES = {
    EMBEDDER: "sentence-transformers/all-MiniLM-L6-v2",
    RERANKER: "cross-encoder/ms-marco-MiniLM-L6-v2",
    WHISPER: "openai/whisper-tiny",
}
_OTHER_FILES = ("*.json", "*.txt", "model.safetensors")
_CONVERSION = Path(__file__).with_name("conversion.py")
_FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer*",
    "vocab.json",
)


def demo_directory() -> Path:
    """Return a folder that holds the demo's model as FOLDER and as GGUF, downloading it at first use."""
    return cached(MODELS / content_key(REPOSITORY, *_FILES, *PROGRAMS["ollama"]), _fill_for_demo)


def directory() -> Path:
    """Return a folder that holds every model that this module names, downloading them at first use."""
    downloads = (*_OTHER_REPOSITORIES.values(), *_OTHER_FILES)
    key = content_key(demo_directory().name, *downloads, _CONVERSION, GGUF_F32, *PROGRAMS["llama-server"])
    return cached(MODELS / key, _fill_for_tests)


def _download(repository: str, patterns: Sequence[str], folder: Path) -> None:
    from huggingface_hub import snapshot_download  # Slow to import, and needed only once.

    with step(f"Downloading {repository}"):
        snapshot_download(repository, local_dir=folder, allow_patterns=list(patterns))
        shutil.rmtree(folder / ".cache")


def _fill_for_tests(folder: Path) -> None:
    """Fill `folder` with hard links to the demo's model, the other models, and the LoRA adapter."""
    from hack import conversion  # Slow to import, and needed only once.

    shutil.copytree(demo_directory(), folder, copy_function=os.link, dirs_exist_ok=True)
    for name, repository in _OTHER_REPOSITORIES.items():
        _download(repository, _OTHER_FILES, folder / name)
    quantize = tool("llama-server").with_name("llama-quantize")
    with step("Making their GGUF files, and an adapter"):
        run(quantize, folder / GGUF, folder / GGUF_F32, "F32")
        conversion.bert_to_gguf(folder / EMBEDDER, folder / EMBEDDER_GGUF)
        conversion.bert_to_gguf(folder / RERANKER, folder / RERANKER_GGUF)
        conversion.random_adapter(folder / FOLDER, REPOSITORY, folder / ADAPTER, folder / ADAPTER_GGUF)
    run("chmod", "-R", "a+rX", folder)


def _fill_for_demo(folder: Path) -> None:
    _download(REPOSITORY, _FILES, folder / FOLDER)
    ollama = tool("ollama")
    with step("Converting it to GGUF"):
        _convert(ollama, folder / FOLDER, folder / GGUF)
    run("chmod", "-R", "a+rX", folder)  # Engines do not run as the files' owner.


def _convert(ollama: Path, weights: Path, gguf: Path) -> None:
    """Convert a folder of weights to the file `gguf` with Ollama. llama.cpp's converter needs PyTorch."""
    with tempfile.TemporaryDirectory(dir=gguf.parent) as scratch:
        store = Path(scratch, "store")
        env = {
            "HOME": scratch,
            "OLLAMA_HOST": f"127.0.0.1:{free_port()}",
            "OLLAMA_MODELS": str(store),
            "OLLAMA_NO_CLOUD": "1",
        }
        modelfile = Path(scratch, "Modelfile")
        modelfile.write_text(f'FROM "{weights}"\n')
        quiet = subprocess.DEVNULL
        with subprocess.Popen([ollama, "serve"], env=os.environ | env, stdout=quiet, stderr=quiet) as server:
            try:
                wait_until(lambda: succeeds(ollama, "list", env=env), "`ollama serve`", 60)
                run(ollama, "create", "model", "--file", modelfile, env=env)
            finally:
                server.terminate()
        (manifest,) = store.glob("manifests/*/library/model/latest")
        for layer in json.loads(manifest.read_text())["layers"]:
            if layer["mediaType"] == "application/vnd.ollama.image.model":
                (store / "blobs" / layer["digest"].replace(":", "-")).rename(gguf)
                return
    raise HackError(f"Ollama made no GGUF file of {weights}")
