"""The script that starts vLLM within its share. The weights here are only headers, so they take no space."""

import json
import random

import pytest

from roundhouse.api.quantities import GIB, MIB
from roundhouse.api.status import Reason
from roundhouse.diagnosis.logs import diagnose_log
from roundhouse.engines.vllm import start
from tests.support.specs.members import STANDBY, start_vllm
from tests.support.specs.rendering import Built

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
BGE_M3 = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "vocab_size": 250002,
    "max_position_embeddings": 8194,
}


def write_weights(path, size, dtype="BF16", name="layers.0.weight"):
    """Write the header of a safetensors file that has one matrix of `size` bytes."""
    tensors = {"__metadata__": {}, name: {"dtype": dtype, "shape": [1, 1], "data_offsets": [0, size]}}
    header = json.dumps(tensors).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def write_model(folder, config=LLAMA_8B, size=15 * GIB, dtype="BF16"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(folder / "model.safetensors", size, dtype)
    return folder


def flags_for(folder, share, *args):
    words = start.share_flags(folder, start.parse_options(list(args)), share)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def measure(folder, *args):
    return start.weights_size(folder, start.read_config(folder), start.parse_options(list(args)))


def member(tmp_path, **spec):
    return Built(sharing=STANDBY, model=f"file://{write_model(tmp_path / 'model')}", **spec)


def test_a_share_gets_a_fraction_and_a_kv_cache_that_no_neighbour_can_change(tmp_path):
    built = member(tmp_path, accelerator={"memory": "24Gi"}, args=["--chat-template", "costs $$(5) a_b"])
    started = start_vllm(built, tmp_path)
    assert started.flag("--gpu-memory-utilization") == "0.2937"
    assert 5 * GIB < int(started.flag("--kv-cache-memory-bytes")) < 7 * GIB
    assert started.flag("--chat-template") == "costs $(5) a_b"
    assert started.words[0] == str(tmp_path / "model")


@pytest.mark.parametrize(
    ("share", "added"), [(72 * GIB, ["--gpu-memory-utilization", "0.8937"]), (80 * GIB, [])]
)
def test_whole_devices_get_a_fraction_only_if_a_part_is_kept_for_standby(tmp_path, share, added):
    built = member(tmp_path)
    assert start_vllm(built, tmp_path, share=share).words == built.args + added


def test_a_share_that_is_too_small_fails_with_the_sizes_before_vllm_starts(tmp_path):
    started = start_vllm(member(tmp_path, accelerator={"memory": "16Gi"}), tmp_path)
    assert (started.exit_code, started.words) == (1, None)
    finding = diagnose_log(started.log, {"spec": {"containers": []}})
    assert finding.reason == Reason.SHARE_TOO_SMALL
    for text in ("15360Mi of weights", "accelerator.memory is 16384Mi", "Raise accelerator.memory"):
        assert text in finding.message


@pytest.mark.parametrize("state", ["draining", "suspending", "suspended", "resuming", ""])
def test_an_engine_does_not_restart_while_its_pod_is_not_awake(tmp_path, state):
    started = start_vllm(member(tmp_path, accelerator={"memory": "24Gi"}), tmp_path, state=state)
    assert (started.exit_code, started.words) == (1, None)
    assert "not started again" in started.log


def test_an_unbound_pod_does_not_start(tmp_path):
    started = start_vllm(member(tmp_path), tmp_path, share=0)
    assert (started.exit_code, started.words) == (1, None)
    assert "not started by its pool" in started.log


@pytest.mark.parametrize(
    ("dtype", "args", "size"),
    [
        ("BF16", [], 8 * GIB),
        ("F32", [], 4 * GIB),
        ("BF16", ["--dtype", "float32"], 16 * GIB),
        ("BF16", ["-q", "fp8"], 4 * GIB),
        ("I32", ["--dtype=float32"], 8 * GIB),
    ],
)
def test_weights_are_measured_as_they_are_loaded(tmp_path, dtype, args, size):
    assert measure(write_model(tmp_path, size=8 * GIB, dtype=dtype), *args) == size


def test_weights_that_a_folder_holds_several_times_count_once(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(bytes(100))
    (tmp_path / "training_args.bin").write_bytes(bytes(7))
    assert measure(tmp_path) == 100
    write_weights(tmp_path / "consolidated.safetensors", 2 * GIB)
    assert measure(tmp_path) == 2 * GIB
    for name in ("model-1.safetensors", "model-2.safetensors", "model-old.safetensors"):
        write_weights(tmp_path / name, GIB)
    index = {
        "weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors", "c": "model-2.safetensors"}
    }
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert measure(tmp_path) == 2 * GIB


def test_measuring_writes_the_termination_message(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "TERMINATION_LOG", tmp_path / "message")
    start.main("measure", str(write_model(tmp_path)), "org/repo", "--data-parallel-size", "2")
    assert (tmp_path / "message").read_text() == str(30 * GIB)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", bytes([2, *bytes(7)]) + b"[]"])
def test_damaged_weights_are_left_to_vllms_own_error(tmp_path, content):
    (write_model(tmp_path) / "model.safetensors").write_bytes(content)
    assert flags_for(tmp_path, 24 * GIB).keys() == {
        "--max-model-len",
        "--max-num-seqs",
        "--max-num-batched-tokens",
    }


@pytest.mark.parametrize(
    ("args", "is_sized"),
    [
        (["--speculative-config", '{"method":"ngram","num_speculative_tokens":2}'], True),
        (["--speculative_config", '{"method":"eagle","model":"org/draft"}'], False),
        (["-sc.model", "org/draft"], False),
    ],
)
def test_vllm_sizes_the_cache_itself_beside_a_draft_model(tmp_path, args, is_sized):
    assert ("--kv-cache-memory-bytes" in flags_for(write_model(tmp_path), 24 * GIB, *args)) is is_sized


def test_an_embedder_is_bounded_by_its_batch_and_its_longest_input(tmp_path):
    write_model(tmp_path, BGE_M3, size=2200 * MIB, dtype="F32")
    whole_context = flags_for(tmp_path, 4 * GIB, "--runner", "pooling")
    assert (whole_context["--max-num-seqs"], whole_context["--max-num-batched-tokens"]) == (23, 8194)
    short = flags_for(tmp_path, 4 * GIB, "--runner", "pooling", "--max_model_len=4k")
    assert short["--max-num-batched-tokens"] == 4000
    with pytest.raises(start.ShareTooSmallError):
        flags_for(tmp_path, 4 * GIB, "--runner", "pooling", "--max-num-batched-tokens", "128K")


def test_the_users_batch_limits_are_kept_and_take_from_the_cache(tmp_path):
    write_model(tmp_path)
    large = flags_for(tmp_path, 40 * GIB, "--max-num-seqs", "1024", "--max-num-batched-tokens", "16384")
    assert large.keys() == {"--max-model-len", "--kv-cache-memory-bytes"}
    assert (
        large["--kv-cache-memory-bytes"] < flags_for(tmp_path, 40 * GIB)["--kv-cache-memory-bytes"] - 4 * GIB
    )


def test_the_flags_never_add_up_to_more_than_the_share(tmp_path):
    chance = random.Random(1)
    fitted = 0
    for _ in range(200):
        weights, share = chance.randrange(MIB, 30 * GIB, 2), chance.randrange(64 * MIB, 80 * GIB)
        tokens = chance.choice([4, 512, 16384])
        write_model(tmp_path, chance.choice([LLAMA_8B, BGE_M3, {}]), weights)
        try:
            flags = flags_for(tmp_path, share, "--max-num-batched-tokens", str(tokens))
        except start.ShareTooSmallError:
            assert share < weights + 6 * GIB
            continue
        fitted += 1
        fraction = float(start.fraction_flags(share, 80 * GIB)[1])
        assert weights + flags["--kv-cache-memory-bytes"] < fraction * 80 * GIB <= share - start.CUDA_CONTEXT
        assert flags["--max-num-seqs"] <= tokens
    assert 100 < fitted < 200


def test_the_context_is_fitted_to_the_cache_unless_the_user_sets_it(tmp_path):
    write_model(tmp_path)  # its whole context needs 16Gi of cache
    assert flags_for(tmp_path, 24 * GIB)["--max-model-len"] == -1
    assert "--max-model-len" not in flags_for(tmp_path, 24 * GIB, "--max-model-len", "8192")


def test_sampling_is_counted_for_a_config_without_a_vocabulary_size(tmp_path):
    gemma = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    silent = flags_for(write_model(tmp_path, {"text_config": gemma}, 8 * GIB), 40 * GIB)
    stated = flags_for(write_model(tmp_path, gemma | {"vocab_size": 262208}, 8 * GIB), 40 * GIB)
    assert abs(silent["--kv-cache-memory-bytes"] - stated["--kv-cache-memory-bytes"]) < MIB


@pytest.mark.parametrize(
    ("scaling", "tokens"),
    [({"rope_type": "llama3"}, 8192), ({"type": "yarn"}, 8192), ({"rope_type": "linear"}, 4 * 8192)],
)
def test_the_longest_input_is_scaled_as_vllm_scales_it(scaling, tokens):
    config = {"max_position_embeddings": 8192, "rope_scaling": scaling | {"factor": 4.0}}
    assert start.longest_input(config) == tokens
