import json

import pytest

from roundhouse.engines.ollama.standby import PLACEMENT_MODEL, STANDBY
from roundhouse.engines.standby import ServedModel, StandbyError

MODEL = ServedModel("m", "generate")


def listing(*models):
    return json.dumps({"models": models}).encode()


def check_placement(first_percent, size_on_device):
    read_first, _, compare, _ = STANDBY.resume(MODEL)
    assert read_first.is_done(
        200, listing({"name": "m:latest"}, {"name": f"{PLACEMENT_MODEL}:{first_percent}"})
    )
    return compare.is_done(200, listing({"size": 1000, "size_vram": size_on_device}))


@pytest.mark.parametrize(("first_percent", "size_on_device"), [(100, 1000), (0, 0), (60, 605), (60, 1000)])
def test_a_model_may_resume_with_as_much_on_the_device_as_at_its_start(first_percent, size_on_device):
    assert check_placement(first_percent, size_on_device)


@pytest.mark.parametrize(("first_percent", "size_on_device"), [(100, 999), (100, 0), (60, 500)])
def test_a_model_that_moved_to_the_cpu_fails_its_resume(first_percent, size_on_device):
    with pytest.raises(StandbyError, match=f"put {size_on_device // 10}% .* against {first_percent}%"):
        check_placement(first_percent, size_on_device)


@pytest.mark.parametrize("body", [b"", listing(), listing({"name": 1, "size": 0, "size_vram": 0})])
@pytest.mark.parametrize("step", [0, 2])
def test_a_response_without_a_placement_fails_the_resume(step, body):
    with pytest.raises(StandbyError):
        STANDBY.resume(MODEL)[step].is_done(200, body)


def test_a_suspend_waits_until_nothing_is_loaded():
    _, wait = STANDBY.suspend(MODEL)
    assert not wait.is_done(200, listing({"name": "m:latest"}))
    assert wait.is_done(200, listing())
