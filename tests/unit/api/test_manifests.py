"""Reading endpoints from files."""

import json

import pytest
import yaml

from roundhouse.api.documents import MAX_BYTES
from roundhouse.api.errors import InputError
from roundhouse.api.manifests import read_manifests
from tests.support.specs.bad_specs import BAD_SPECS
from tests.support.specs.rendering import endpoint

PLAIN = yaml.safe_dump(endpoint(model="a/b"))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "in.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [manifest.endpoint for manifest in read_manifests(str(path), "default")]

    return read


@pytest.mark.parametrize(("spec", "path"), BAD_SPECS)
def test_bad_specs_name_their_field(read, spec, path):
    with pytest.raises(InputError) as error:
        read(json.dumps(endpoint(**spec)))
    assert f"in.yaml: model: {path}" in str(error.value)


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


LONG = "9" * 9000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"{PLAIN}  podTemplate: {{spec: {{priority: 0x{LONG}}}}}", "line 8: .*limit of 100 characters"),
        (f"{PLAIN}  podTemplate: {{spec: {{priority: {LONG}}}}}", "line 8: .*limit of 100 characters"),
        (f"{PLAIN}  podTemplate: {{spec: {{priority: 1{':1' * 400}.5}}}}", "limit of 100 characters"),
        (f"{PLAIN}  podTemplate: {{spec: {{priority: .inf}}}}", "not finite"),
        (f"{PLAIN}  accelerator: {{memory: '{LONG}'}}", "accelerator.memory: .* at most 100 characters"),
        (PLAIN + "".join(f"  engin{n}: 1\n" for n in range(2000)), "engin9: unknown .*; and 1,990 more$"),
        (f"{PLAIN}  ? x{LONG}\n  : 1", "unknown field"),
        (PLAIN + f"  ? x{LONG}\n  : 1\n" * 2, "appears twice"),
        (PLAIN.replace("name: model", f"name: x{LONG}"), "metadata.name"),
        (f"&{LONG} [*{LONG}]", "contains itself"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_refusal_is_short_however_long_the_input(read, content, words):
    with pytest.raises(InputError, match=words) as error:
        read(content)
    assert len(str(error.value)) < 1000


def test_a_password_that_reads_as_a_tag_is_not_quoted(read):
    with pytest.raises(InputError, match="line 8: YAML tags") as error:
        read(PLAIN + "  image: !hunter2\n")
    assert "hunter2" not in str(error.value)
