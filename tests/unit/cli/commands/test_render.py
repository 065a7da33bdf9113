"""`roundhouse render`."""

import json

import jsonschema
import pytest
import yaml

from hack.paths import EXAMPLES, ROOT
from roundhouse.api.crd import editor_schema
from tests.support.cli import run_in_process
from tests.support.specs.rendering import endpoint, roundhouse


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_examples_render_and_fit_the_editor_schema(example):
    done = run_in_process("render", example)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
    assert {"Service", "Deployment"} <= {each["kind"] for each in yaml.safe_load_all(done.stdout)}
    for document in yaml.safe_load_all(example.read_text()):
        if document["kind"] == "InferenceEndpoint":
            jsonschema.validate(document, editor_schema())


def test_render_exits_2_with_the_path_and_a_suggestion():
    misspelt = endpoint(model="a/b", options={"maxModelLength": 1})
    done = roundhouse("render", "-", stdin=json.dumps(misspelt))
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "error: standard input: model: spec.options.maxModelLength: unknown field; "
        "did you mean maxModelLen?\n"
    )
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(misspelt, editor_schema())


def test_host_access_is_assumed_only_without_values():
    text = json.dumps(endpoint(model="a/b", podTemplate={"spec": {"hostIPC": True}}))
    assumed = run_in_process("render", "-", stdin=text)
    assert (assumed.returncode, "host access is assumed" in assumed.stderr) == (0, True)
    checked = run_in_process("render", "-", "--values", ROOT / "charts/roundhouse/values.yaml", stdin=text)
    assert (checked.returncode, "hostAccess" in checked.stderr) == (2, True)
