"""The options of `transformers serve`, given to the real one in the image that the project ships."""

import json

import pytest

from hack import cluster, models
from hack.process import wait_until
from roundhouse.engines.transformers import VERSION
from tests.support.cluster.namespace import ONE_THREAD
from tests.support.specs.rendering import Built, env

# The command's own parsing and checks, up to where it would load the model.
_PARSE = """
import json, sys
import transformers
from transformers.cli.serve import Serve
from transformers.cli.transformers import app

def report(serve):
    state, loader = serve.generation_state, serve.loader
    seen = {"version": transformers.__version__, "model": serve.force_model, "port": serve.port}
    seen |= vars(loader) | vars(state) | (vars(state.cb_config) if state.cb_config else {})
    print(json.dumps(seen, default=str))

Serve.run = report
for words in json.loads(sys.argv[1]):
    try:
        app.main(["serve", *words], standalone_mode=False)
    except Exception as error:
        print(json.dumps({"error": str(error)}))
"""
_GPU = {"accelerator": {"type": "nvidia"}}
_CASES = [
    ({"model": "file:///weights"}, {"version": VERSION, "model": "/weights", "port": 8000, "device": "cpu"}),
    (
        {"options": {"maxModelLen": 99, "dtype": "bfloat16", "trustRemoteCode": True}},
        {"max_model_len": 99, "dtype": "torch.bfloat16", "trust_remote_code": True},
    ),
    (
        _GPU | {"options": {"maxBatchTokens": 64, "memoryFraction": 0.5, "cudaGraphs": False}},
        {"max_batch_tokens": 64, "max_memory_percent": 0.5, "use_cuda_graph": False, "device": "auto"},
    ),
    (_GPU | {"options": {"cudaGraphs": True}}, {"use_cuda_graph": True, "_continuous_batching": True}),
    (_GPU | {"options": {"quantization": "bnb-4bit"}}, {"quantization": "bnb-4bit"}),
    (_GPU | {"env": env(QUANTIZE="bitsandbytes")}, {"quantization": "bnb-8bit"}),
]


def test_its_parser_reads_each_option_as_it_was_meant(space):
    lines = [Built(engine="transformers", **spec).args for spec, _ in _CASES]
    wrong = [["org/repo", "--max-num-seqs", "1"], ["org/repo", "--quantization", "awq"]]
    space.enforce("baseline")
    container = {
        "name": "parser",
        "image": cluster.image_reference("transformers"),
        "command": ["python", "-c", _PARSE, json.dumps(lines + wrong)],
        "env": env(HOME="/tmp", USER="engine"),
    }
    space.create("Pod", "parser", spec={"containers": [container], "restartPolicy": "Never"})
    wait_until(
        lambda: space.find("pod", "parser")["status"]["phase"] in ("Succeeded", "Failed"), "the parser", 180
    )
    log = space.kubectl("logs", "parser")
    seen = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert len(seen) == len(lines + wrong), log
    for (_, expected), values in zip(_CASES, seen, strict=False):
        assert {key: values.get(key) for key in expected} == expected, values
    assert "--max-num-seqs" in seen[-2]["error"]
    assert "awq" in seen[-1]["error"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [{"maxBatchTokens": 64, "memoryFraction": 0.05}, {"quantization": "bnb-4bit"}],
    ids=["batching", "quantized"],
)
def test_it_answers_with(options, space, client):
    model = f"pvc://models/{models.FOLDER}"
    options = {"dtype": "float32"} | options
    space.apply("smol", engine="transformers", model=model, options=options, podTemplate=ONE_THREAD)
    space.wait_ready("smol", 240)
    assert "Paris" in space.ask(client, "smol")
