"""What must not carry over from TGI, or must not be dropped without a note."""

import pytest
import yaml

from roundhouse.cli.commands.import_ import import_
from tests.support.specs.tgi_files import IMAGE


@pytest.fixture
def run(tmp_path, capsys):
    def run(*services, **options):
        (tmp_path / "in").write_text(yaml.safe_dump({"services": dict(zip("abc", services, strict=False))}))
        import_(str(tmp_path / "in"), engine="vllm", **options)
        printed, notes = capsys.readouterr()
        return [each["spec"] for each in yaml.safe_load_all(printed)], notes

    return run


def tgi(**environment):
    return {"image": IMAGE, "environment": {"MODEL_ID": "a/b"} | environment}


@pytest.mark.parametrize("name", ["HF_HUB_OFFLINE", "PATH", "LD_PRELOAD"])
def test_what_would_break_the_new_pod_is_left_out(run, name):
    (spec,), notes = run(tgi(**{name: "1"}))
    assert [each["name"] for each in spec["env"]] == ["MODEL_ID"]
    assert f"{name} is left out" in notes


def test_numbers_and_switches_are_no_secrets(run):
    (spec,), notes = run(tgi(MAX_TOTAL_TOKEN="4096", HF_HUB_DISABLE_IMPLICIT_TOKEN="1", API_KEY="123456"))
    assert [each["name"] for each in spec["env"] if "valueFrom" in each] == ["API_KEY"]
    assert "did you mean MAX_TOTAL_TOKENS" in notes


def test_a_private_image_beside_the_official_one_is_a_server_and_a_client_is_not(run):
    private = {"image": "example.com/llm:1", "command": ["--model-id", "a/c"]}
    client = {"image": "example.com/ui:1", "environment": {"MODEL_ID": "a/b", "MAX_TOTAL_TOKENS": "9"}}
    specs, _ = run(tgi(), private, client)
    assert [spec["env"][0]["value"] for spec in specs] == ["a/b", "a/c"]


def test_sharding_over_one_device_and_another_port_are_named(run):
    _, notes = run(tgi(SHARDED="true") | {"ports": [{"target": 80, "published": 8080}]}, service=True)
    assert "there is one shard" in notes
    assert "8080" in notes
