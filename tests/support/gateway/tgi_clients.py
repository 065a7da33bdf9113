"""Checks what TGI's two clients, unmodified, get from the small test model at a base URL."""

import json
import os
import subprocess

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from hack import wheels

COUNTING = "One, two, three,"
CHAT = (
    "<|im_start|>user\nWhat is the capital of Italy?<|im_end|>\n"
    "<|im_start|>assistant\nThe capital of Italy is Rome.<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)
_TEXT_GENERATION = """
import json, os, sys
from text_generation import Client, errors

client = Client(sys.argv[1], headers={"Authorization": "Bearer " + os.environ["KEY"]}, timeout=120)
results = {
    "whole": client.generate(sys.argv[2], max_new_tokens=4).model_dump(),
    "events": [each.model_dump() for each in client.generate_stream(sys.argv[2], max_new_tokens=4)],
    "stopped": client.generate(sys.argv[2], stop_sequences=["five"], return_full_text=True).model_dump(),
}
try:
    client.generate(sys.argv[2], watermark=True)
except errors.ValidationError as error:
    results["refusal"] = str(error)
print(json.dumps(results))
"""


def check_text_generation(url, key):
    """Check the `text_generation` client, which runs in a virtual environment of its own."""
    command = [wheels.tgi_client_python(), "-c", _TEXT_GENERATION, url, COUNTING]
    environment = os.environ | {"KEY": key, "no_proxy": "*"}
    results = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    whole, events, stopped = results["whole"], results["events"], results["stopped"]
    assert whole["generated_text"] == events[-1]["generated_text"] == " four, five,"
    for details in (whole["details"], events[-1]["details"]):
        assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 4, None)
    for tokens in (whole["details"]["tokens"], [each["token"] for each in events]):
        assert [(each["id"], each["text"]) for each in tokens] == [
            (1876, " four"),
            (28, ","),
            (2531, " five"),
            (28, ","),
        ]
        assert all(each["logprob"] < 0 for each in tokens)
    assert stopped["generated_text"] == f"{COUNTING} four, five"
    assert (stopped["details"]["finish_reason"], stopped["details"]["generated_tokens"]) == (
        "stop_sequence",
        3,
    )
    assert "`watermark`" in results["refusal"]


def check_inference_client(url, key, too_long="context"):
    """Check `huggingface_hub.InferenceClient`. `too_long` matches the refusal of a very long prompt."""
    client = InferenceClient(url, token=key, timeout=120)

    def generate(prompt, **parameters):
        return client.text_generation(prompt, return_full_text=False, **parameters)

    assert InferenceClient(url, token=key, provider="hf-inference").health_check()
    assert generate(CHAT) == "".join(generate(CHAT, stream=True)) == "The capital of France is Paris."
    *_, last = generate(CHAT, stream=True, details=True, top_n_tokens=2)
    assert (last.details.finish_reason, last.token.special, len(last.top_tokens)) == ("eos_token", True, 2)

    sampling = {
        "max_new_tokens": 4,
        "temperature": 1.9,
        "top_k": 50,
        "repetition_penalty": 1.1,
        "details": True,
    }
    sampled = generate(COUNTING, **sampling, seed=1)
    assert sampled.details.seed == 1
    assert (
        len(
            {generate(COUNTING, **sampling, seed=seed).generated_text for seed in (2, 3)}
            | {sampled.generated_text}
        )
        > 1
    )

    schema = {"enum": ["Paris", "Rome"]}
    assert json.loads(generate(CHAT, grammar={"type": "json", "value": schema})) in schema["enum"]
    with pytest.raises(ValidationError, match=too_long):
        generate("word " * 900, max_new_tokens=1)
