"""TGI, LMI and Triton have something of their own to say about every option."""

import pytest

from roundhouse.api.endpoint import Options
from roundhouse.workloads.launch.report import SettingsError
from tests.support.specs.rendering import Built

OPTIONS = {
    **dict.fromkeys(("maxModelLen", "maxBatchSize", "maxBatchTokens"), 64),
    **dict.fromkeys(("tensorParallel", "pipelineParallel", "speculativeTokens", "gpuLayers"), 2),
    **dict.fromkeys(("cudaGraphs", "prefixCaching", "trustRemoteCode"), True),
    "dtype": "float32",
    "quantization": "fp8",
    "kvCacheDtype": "fp8",
    "memoryFraction": 0.5,
    "tokenizer": "org/words",
    "chatTemplate": "{{ messages }}",
    "tensorSplit": [1, 1],
    "toolParser": "mistral",
    "reasoningParser": "qwen3",
    "compiledModel": "pvc://c/engine",
}


@pytest.mark.parametrize(
    "spec",
    [
        {"engine": "tgi"},
        {"engine": "lmi"},
        {"engine": "triton"},
        {"engine": "triton", "model": "pvc://c/repository"},
        {"engine": "triton", "options": {"compiledModel": "pvc://c/engine"}},
    ],
)
def test_no_option_gets_the_stock_answer(spec):
    assert OPTIONS.keys() == {field.alias for field in Options.model_fields.values()}
    for name, value in OPTIONS.items():
        changes = {"accelerator": {"type": "nvidia"}, "options": spec.get("options", {}) | {name: value}}
        try:
            report = Built(**spec | changes).revision.settings
        except SettingsError as error:
            report = error.report
        (setting,) = (each for each in report if each.name == f"options.{name}")
        assert setting.result or setting.note, name
        assert "no such setting" not in setting.note, name
