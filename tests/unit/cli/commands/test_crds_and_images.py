"""`roundhouse crds` and `roundhouse images`."""

import json
import re

import yaml

from roundhouse.api.crd import definitions
from tests.support.cli import run_in_process


def test_a_misspelt_value_is_refused():
    done = run_in_process("images", "--values", "-", stdin="imageregistry: mirror")
    assert (done.returncode, "did you mean imageRegistry" in done.stderr) == (2, True)


def test_crds_and_images():
    assert list(yaml.safe_load_all(run_in_process("crds").stdout)) == definitions()
    rows = json.loads(run_in_process("images", "-o", "json").stdout)
    assert run_in_process("images").stdout.split() == list(dict.fromkeys(row["image"] for row in rows))
    assert {("vllm", "nvidia"), ("llamacpp", "cpu")} <= {(row["engine"], row["accelerator"]) for row in rows}
    assert all(re.search(r"[0-9]\.[0-9]|b[0-9]{4}", row["image"]) for row in rows)  # each names a version
