"""The commands of a llama.cpp head and its workers. tests/engines runs them."""

import re

import pytest

from hack.images import LLAMACPP_RPC_DOCKERFILE
from roundhouse.api.errors import SpecError
from roundhouse.engines.llamacpp import rpc
from tests.support.specs.rendering import Built, env

GPUS = {"type": "nvidia", "count": 2}
WORKERS = [{"name": "a", "pods": 2, "accelerator": GPUS}, {"name": "b", "accelerator": {"type": "cpu"}}]


def built(values=None, **spec):
    return Built(values, **{"engine": "llamacpp", "model": "/m.gguf", "workers": WORKERS} | spec)


def containers(each):
    return [pod["spec"]["containers"][0] for pod in each.revision.pods]


def test_the_head_lists_every_worker_first_and_knows_their_devices():
    head = built(accelerator={"type": "nvidia", "count": 4})
    assert head.container["command"][-2:] == ["4", "2,2,1"]
    assert head.args[0] == "--rpc"
    assert head.args[1].split(",") == [
        f"model-{name}-g$(ROUNDHOUSE_GROUP)-{pod}.model-workers.default.svc:50052"
        for name, pod in (("a", 0), ("a", 1), ("b", 0))
    ]
    assert not {"--gpu-layers", "--tensor-split", "--split-mode"} & set(head.args)


def test_a_head_without_devices_runs_the_image_of_its_workers():
    assert {each["image"] for each in containers(built())} == {rpc.IMAGES["nvidia"]}
    chosen = built({"images": {"llamacpp": {"nvidia": "plain", "nvidia-rpc": "ours"}}})
    assert {each["image"] for each in containers(chosen)} == {"ours"}


def test_the_default_images_tag_is_the_version_that_is_built():
    assert re.findall(r"llama-cpp-python==(\S+)", LLAMACPP_RPC_DOCKERFILE.read_text()) == [rpc.VERSION]


def test_no_probe_connects_to_a_worker():
    for worker in containers(built())[1:]:
        probes = [value for key, value in worker.items() if key.endswith("Probe")]
        assert probes
        assert all(probe["exec"]["command"][-1] == "/proc/net/tcp" for probe in probes)


@pytest.mark.parametrize(("cache", "is_used"), [({}, False), ({"cache": {"node": True}}, True)])
def test_tensors_are_cached_only_where_they_outlive_the_pod(cache, is_used):
    assert ("--cache" in containers(built(**cache))[1]["args"]) == is_used


def test_a_head_without_devices_takes_layers_and_a_split():
    head = built(options={"gpuLayers": 20, "tensorSplit": [3, 3, 1, 1, 0]})
    assert (head.flag("--gpu-layers"), head.flag("--tensor-split")) == ("20", "3,3,1,1,0")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"options": {"tensorSplit": [3, 1]}},
            "each of 5 devices.*the workers' in their order, then the head's",
        ),
        ({"args": ["--rpc", "a:1"]}, "writes the list from `workers`"),
        ({"args": ["--rpc=a:1"]}, "writes the list from `workers`"),
        ({"args": ["-dev", "RPC0"]}, "a share of 0"),
        ({"workers": [{"name": "a", "pods": 8, "accelerator": GPUS}]}, "at most 15 devices.*have 16"),
    ],
)
def test_what_would_leave_a_worker_out_is_refused(spec, message):
    with pytest.raises(SpecError, match=message):
        built(**spec)


@pytest.mark.parametrize("name", ["LLAMA_ARG_RPC", "LLAMA_ARG_DEVICE"])
def test_their_variables_are_withheld_with_a_warning(name):
    head = built(env=env(**{name: "x"}))
    assert (name in head.env, head.outcome(name)) == (False, "unsupported")


def test_without_workers_the_rpc_flag_is_the_users():
    assert built(workers=[], args=["--rpc", "a:1"]).flag("--rpc") == "a:1"


@pytest.mark.parametrize(("level", "verbosity"), [("error", "4"), ("info", "4"), ("debug", "5")])
def test_the_log_always_says_where_the_layers_are(level, verbosity):
    assert built(env=env(LOG_LEVEL=level)).flag("--log-verbosity") == verbosity
