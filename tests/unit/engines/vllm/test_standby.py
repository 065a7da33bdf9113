"""vLLM's sleep mode: its flags, and the steps that suspend and resume it."""

import io
import wave
from email.parser import BytesParser

import pytest

from roundhouse.engines.standby import ServedModel, StandbyError
from roundhouse.engines.vllm.standby import STANDBY as VLLM_STANDBY
from tests.support.specs.members import STANDBY
from tests.support.specs.rendering import Built

CHAT_MODEL = ServedModel("chat", "generate")


@pytest.mark.parametrize(
    ("spec", "is_on"),
    [
        ({"sharing": STANDBY}, True),
        ({"sharing": {}}, False),
        ({"sharing": STANDBY, "pool": {"name": "lab", "standby": False}}, False),
        ({"accelerator": {"type": "nvidia"}}, False),
    ],
)
def test_the_sleep_routes_exist_only_for_standby(spec, is_on):
    built = Built(**spec)
    assert built.revision.can_standby is is_on
    assert ("--enable-sleep-mode" in built.args) is is_on
    assert ("VLLM_SERVER_DEV_MODE" in built.env) is is_on
    assert built.revision.warnings == []


@pytest.mark.parametrize(
    "spec", [{"adapters": [{"name": "a", "model": "org/a"}]}, {"args": ["--enable_lora"]}]
)
def test_a_model_with_adapters_starts_cold(spec):
    built = Built(sharing=STANDBY, **spec)
    assert not built.revision.can_standby
    assert "--enable-sleep-mode" not in built.args
    assert "adapters" in built.revision.warnings[0]


def test_suspending_clears_the_image_caches_and_then_sleeps_without_cutting_requests():
    paths = [step.path for step in VLLM_STANDBY.suspend(CHAT_MODEL)]
    assert paths == ["/reset_mm_cache", "/sleep?level=1&mode=wait"]


@pytest.mark.parametrize(
    ("task", "path"), [("generate", "/v1/completions"), ("embed", "/v1/embeddings"), ("rerank", "/v1/rerank")]
)
def test_a_resume_is_checked_with_a_request_of_the_models_task(task, path):
    wake, check = VLLM_STANDBY.resume(ServedModel("served", task))
    assert (wake.path, check.path, check.body["model"]) == ("/wake_up", path, "served")


def test_a_transcriber_is_checked_with_a_recording():
    body = VLLM_STANDBY.resume(ServedModel("served", "transcribe"))[-1].body
    form = BytesParser().parsebytes(f"Content-Type: {body.content_type}\r\n\r\n".encode() + body.content)
    fields = {
        part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
        for part in form.get_payload()
    }
    assert fields["model"] == b"served"
    with wave.open(io.BytesIO(fields["file"])) as recording:
        assert recording.getnframes() == recording.getframerate() / 10


def test_a_wake_fails_unless_vllm_says_that_it_woke():
    is_done = VLLM_STANDBY.resume(CHAT_MODEL)[0].is_done
    assert is_done(200, b'{"status":"awake","tags":null}')
    assert is_done(200, b"")  # as older releases respond
    with pytest.raises(StandbyError, match="still sleeps"):
        is_done(200, b'{"status":"sleeping","tags":null}')
    with pytest.raises(StandbyError, match="CUDA out of memory"):
        is_done(500, b"CUDA out of memory")
