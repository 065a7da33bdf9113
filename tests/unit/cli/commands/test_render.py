import json
import re

import jsonschema
import pytest
import yaml

from hack.paths import EXAMPLES, ROOT
from roundhouse.api.crd import definitions, editor_schema
from roundhouse.api.documents import MAX_BYTES, dump_documents
from roundhouse.api.errors import InputError
from roundhouse.api.manifests import read_manifests
from tests.support.specs.bad_specs import BAD_SPECS
from tests.support.specs.rendering import endpoint, roundhouse

PLAIN = yaml.safe_dump(endpoint(model="a/b"))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "in.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [manifest.endpoint for manifest in read_manifests(str(path), "default")]

    return read


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_examples_render_and_fit_the_editor_schema(example):
    done = roundhouse("render", example)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
    assert {"Service", "Deployment"} <= {each["kind"] for each in yaml.safe_load_all(done.stdout)}
    for document in yaml.safe_load_all(example.read_text()):
        if document["kind"] == "InferenceEndpoint":
            jsonschema.validate(document, editor_schema())


@pytest.mark.parametrize("command", [(), ("gateway",), ("keys",), ("keys", "create")], ids=" ".join)
def test_help_cuts_nothing_short_on_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    done = roundhouse(*command, "--help")
    assert "Show this message" in done.stdout
    assert not re.findall(r".*(?:…|\w\.\.\.$)", done.stdout.partition("\n")[2], re.MULTILINE)


@pytest.mark.parametrize(("spec", "path"), BAD_SPECS)
def test_bad_specs_name_their_field(read, spec, path):
    with pytest.raises(InputError) as error:
        read(json.dumps(endpoint(**spec)))
    assert f"in.yaml: model: {path}" in str(error.value)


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
    assumed = roundhouse("render", "-", stdin=text)
    assert (assumed.returncode, "host access is assumed" in assumed.stderr) == (0, True)
    checked = roundhouse("render", "-", "--values", ROOT / "charts/roundhouse/values.yaml", stdin=text)
    assert (checked.returncode, "hostAccess" in checked.stderr) == (2, True)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        f"---\n\n---\nkind: Namespace\n---\n{PLAIN}---\n",
        json.dumps({"kind": "List", "items": [endpoint(model="a/b")]}),
        PLAIN + "  options:\n",
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == read(PLAIN)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no InferenceEndpoint"),
        ("just text", "no kind"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        (PLAIN.replace("  model", "\tmodel"), "indent with spaces"),
        (PLAIN + "  model: c/d\n", "model appears twice"),
        (f"{PLAIN}---\n{PLAIN}", "appears twice"),
        (PLAIN.replace("InferenceEndpoint", "inferenceEndpoint"), "did you mean InferenceEndpoint"),
        (PLAIN.replace("v1alpha1", "v1"), "apiVersion"),
        ("#" * (MAX_BYTES + 1), "4 MiB"),
        (PLAIN + "  replicas: !!bool x\n", "tag"),
        (PLAIN + "  resources: {limits: {cpu: 0.5}}\n", r"spec.resources.limits.cpu: must be a quantity"),
        ("[" * 1000, "nested deeper"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)), "aliases"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_unusable_files_get_a_clear_refusal(read, content, words):
    with pytest.raises(InputError, match=words):
        read(content)


@pytest.mark.parametrize("text", ["1e5", "12345e6789", "y", "N", "0o17"])
def test_text_that_kubectl_would_take_for_something_else_is_quoted(text):
    assert dump_documents([[text]]) == f"- '{text}'\n"


def test_a_password_that_reads_as_a_tag_is_not_quoted(read):
    with pytest.raises(InputError, match="line 8: YAML tags") as error:
        read(PLAIN + "  image: !hunter2\n")
    assert "hunter2" not in str(error.value)


def test_a_misspelt_value_is_refused():
    done = roundhouse("images", "--values", "-", stdin="imageregistry: mirror")
    assert (done.returncode, "did you mean imageRegistry" in done.stderr) == (2, True)


def test_crds_and_images():
    assert list(yaml.safe_load_all(roundhouse("crds").stdout)) == definitions()
    rows = json.loads(roundhouse("images", "-o", "json").stdout)
    assert roundhouse("images").stdout.split() == list(dict.fromkeys(row["image"] for row in rows))
    assert {("vllm", "nvidia"), ("llamacpp", "cpu")} <= {(row["engine"], row["accelerator"]) for row in rows}
    assert all(re.search(r"[0-9]\.[0-9]|b[0-9]{4}", row["image"]) for row in rows)  # each names a version


def test_the_crd_is_small_and_defaults_nothing_that_env_can_set():
    text = json.dumps(definitions())
    assert len(text) < 64 * 1024  # client-side apply records at most 256 KiB
    assert text.count('"default":') == 2
