"""The fix for a file that cannot be fetched or loaded names the field that has the file."""

import pytest

from tests.support.kube.pods import container

GGUF = {"engine": "llamacpp", "model": "pvc://models/m.gguf"}
NOT_FOUND = "gguf_init_from_file: failed to open GGUF file '{}' (No such file or directory)"
NOT_GGUF = "invalid magic characters: '<htm', expected 'GGUF'\nfailed to load lora adapter '{}'\nexiting"


def adapters(*sources):
    return {"adapters": [{"name": f"a{index}", "model": source} for index, source in enumerate(sources)]}


@pytest.mark.parametrize(
    ("spec", "log", "ending"),
    [
        (
            GGUF | adapters("pvc://models/m.gguf.lora.gguf"),
            NOT_FOUND.format("/mnt/model/m.gguf"),
            "Correct model, or put the model there",
        ),
        (
            GGUF | adapters("pvc://models/a.gguf", "pvc://other/a.gguf"),
            NOT_FOUND.format("/mnt/model-2/a.gguf"),
            "Correct adapters[1].model, or put the model there",
        ),
        (
            GGUF | adapters("https://example.com/a.gguf", "https://example.com/b.gguf"),
            NOT_GGUF.format("/mnt/fetched/adapters/a.gguf"),
            "Point adapters[0].model at a real GGUF file, not at a web page or a Git LFS pointer",
        ),
        (
            GGUF | {"env": [{"name": "LORA_ADAPTERS", "value": "sql=/opt/sql.gguf"}]},
            NOT_FOUND.format("/opt/sql.gguf"),
            "Correct sql in LORA_ADAPTERS, or put the model there",
        ),
        (
            {"model": "pvc://models/llama"} | adapters("pvc://models/llama/sql"),
            "ValueError: Loading lora a0 failed: No adapter found for /mnt/model/llama/sql",
            "/mnt/model/llama/sql. See adapters[0].model",
        ),
        (
            {"model": "org/llama"} | adapters("org/llama-sql"),
            "error: ModelNotFound: org/llama-sql: there is no such repository",
            "there is no such repository. See adapters[0].model",
        ),
        (
            GGUF | adapters("https://example.com/a.gguf?signature=1"),
            "error: ChecksumMismatch: https://example.com/a.gguf: it differs; correct #sha256= in model",
            "correct #sha256= in adapters[0].model",
        ),
    ],
    ids=["model", "claim", "download", "variable", "inside the model", "hub", "signed"],
)
def test_the_fix_names_the_field(cluster, spec, log, ending):
    model = cluster.add_scripted_endpoint(**spec)
    model.start_pod(container(state={"terminated": {"exitCode": 1, "message": log}}), log=log)
    assert model.condition("Degraded")["message"].endswith(ending)
