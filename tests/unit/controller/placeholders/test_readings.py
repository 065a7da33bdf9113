import pytest

from roundhouse.api.quantities import MIB
from roundhouse.controller.placeholders.interface import DeviceError
from roundhouse.controller.placeholders.readings import Reading, parse_report
from tests.support.placeholders import report


@pytest.mark.parametrize(
    ("output", "reading"),
    [
        ("GPU-a, 1, 81088, Disabled\n", Reading("GPU-a", 81089 * MIB, 81088 * MIB)),
        ("GPU-a, 24000, 0, [N/A]\r\n", Reading("GPU-a", 24000 * MIB, 0)),
        ("WARNING: infoROM is corrupted, at, gpu, 0\nGPU-a, 1, 2, [N/A]", Reading("GPU-a", 3 * MIB, 2 * MIB)),
        ("GPU-a, [N/A], [N/A], [N/A]\n", Reading("GPU-a", None, None)),
        ("GPU-a, 0, 0, [N/A]\n", Reading("GPU-a", None, None)),
        ("GPU-a, -1, ², [N/A]\n", Reading("GPU-a", None, None)),
        (
            "GPU-a, [Insufficient Permissions], [Insufficient Permissions], Enabled\n",
            Reading("GPU-a", None, None, is_partitioned=True),
        ),
    ],
)
def test_one_device(output, reading):
    assert parse_report(report("uid", output), "uid") == reading


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "made no valid report"),
        (b"\xff", "made no valid report"),
        (b'{"podUid": "\xff", "exitCode": 0, "output": ""}', "made no valid report"),
        ('{"podUid": "uid"}', "made no valid report"),
        (report("other", "GPU-a, 1, 2, [N/A]"), "does not respond, and another pod has its address"),
        (report("uid", "", exit_code=9), "sees no device (nvidia-smi exited with 9)"),
        (
            report("uid", "No devices\x1b\nwere found.\n", exit_code=6),
            "sees no device (No devices were found)",
        ),
        (report("uid", "all, 1, 2, [N/A]"), "sees no device (all, 1, 2, [N/A])"),
        (report("uid", "GPU-a, 1, 2, [N/A]\nGPU-b, 1, 2, [N/A]"), "sees 2 devices"),
    ],
)
def test_anything_else_says_what_the_pod_saw(text, problem):
    with pytest.raises(DeviceError) as caught:
        parse_report(text, "uid")
    assert str(caught.value) == problem
