"""From the output of the hardware's tools to findings."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import GIB
from roundhouse.cli.commands.doctor.judge.hardware import PodReadings, judge_cpu_throttling, judge_devices
from roundhouse.cli.commands.doctor.parse import device_tools
from tests.support.doctor.samples import PROCESSES, SMI_HEALTHY, SMI_HOT, dcgm, qaic, topology


def judged(devices, link="NV18"):
    readings = PodReadings("pod", devices, ["a tool"], device_tools.parse_smi_topology(topology(link)))
    return [(each.state, each.message) for each in judge_devices(readings)]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_idle_and_power_capped_gpus_are_healthy(ending):
    ((state, message),) = judged(device_tools.parse_smi(SMI_HEALTHY.replace("\n", ending), PROCESSES))
    assert state == "ok"
    assert "2 devices, up to 61 °C, joined by NV18, at the power cap; no fault in throttling, ECC" in message


@pytest.mark.parametrize(
    ("table", "state", "words"),
    [
        (SMI_HOT, "warning", "GPU 0 is throttled by heat, at 91 °C"),
        (SMI_HOT.replace("48,", "88,"), "warning", "power brake"),
        (SMI_HEALTHY.replace("04, 0,", "04, 2,"), "broken", "GPU 0 has had 2 uncorrected ECC errors"),
        (SMI_HEALTHY.replace("16, 16", "4, 16", 1), "warning", "4 of 16 PCIe lanes"),
        (SMI_HEALTHY.replace("70100", "78000", 1), "warning", "8000 MiB for processes outside this pod"),
    ],
)
def test_faults(table, state, words):
    (found,) = judged(device_tools.parse_smi(table, PROCESSES))
    assert found[0] == state
    assert words in found[1]


@pytest.mark.parametrize(
    ("share", "state", "words"),
    [
        (10 * GIB, "ok", "links, use of its share"),
        (8 * GIB, "warning", "10Gi for this pod, whose share is 8Gi"),
    ],
)
def test_a_member_with_a_share_is_judged_by_its_own_use_and_not_by_its_neighbours(share, state, words):
    devices = device_tools.parse_smi(SMI_HEALTHY.splitlines()[0], "GPU-aa, 10240, python3\n")
    (finding,) = judge_devices(PodReadings("pod", devices, ["a tool"], share=share))
    assert (finding.state, words in finding.message) == (state, True)


def test_gpus_on_different_sockets():
    assert device_tools.parse_smi_topology(topology("SYS")) == {(0, 1): "SYS"}
    ((state, message),) = judged(device_tools.parse_smi(SMI_HEALTHY, PROCESSES), "SYS")
    assert (state, "GPUs 0-1" in message) == ("warning", True)


@pytest.mark.parametrize("processes", ["", "GPU-aa, 9000, [Not Found]\n", "GPU-aa, [N/A], python3\n"])
def test_what_a_gpu_does_not_report_is_not_called_healthy(processes):
    table = "a warning, of sorts\n0, GPU-aa, 40, 0x0000000000000000, [N/A], 16, 16, 9000\n"
    healthy, unchecked = judged(device_tools.parse_smi(table, processes))
    assert "no fault in throttling, links (" in healthy[1]
    assert unchecked[1].startswith("could not check: ECC, foreign processes of pod")


def test_dcgm_is_read_for_this_pods_gpus_only():
    metrics = dcgm("ECC_DBE_VOL_TOTAL", 3, "GPU-zz", "another") + dcgm("GPU_TEMP", 9223372036854775794)
    metrics += dcgm("XID_ERRORS", 79) + dcgm("XID_ERRORS", 79, pod="neighbour")
    (device,) = device_tools.parse_dcgm(metrics, "lab", "chat", [])
    assert device == device_tools.DeviceReading("GPU 0", "GPU-aa", xid=79, other_pods=("lab/neighbour",))
    assert [state for state, _ in judged([device])] == ["broken", "warning", "unknown"]
    (other,) = device_tools.parse_dcgm(metrics, "lab", "unmapped", ["GPU-zz"])
    assert other.ecc_errors == 3


@pytest.mark.parametrize(
    ("state", "seconds", "foreign"), [("waiting", 40, 9000), ("waiting", 9, None), ("running", 40, None)]
)
def test_memory_in_use_between_crashes_is_anothers(state, seconds, foreign):
    last = {"terminated": {"finishedAt": "1970-01-01T00:00:00Z"}}
    pod = {"status": {"containerStatuses": [{"name": "engine", "state": {state: {}}, "lastState": last}]}}
    is_engine_down = device_tools.has_engine_been_down(Pod.parse(pod), seconds)
    (device,) = device_tools.parse_dcgm(
        dcgm("FB_USED", 9000), "lab", "chat", [], is_engine_down=is_engine_down
    )
    assert device.foreign_mebibytes == foreign


def test_another_mig_slice_does_not_count_as_sharing():
    metrics = dcgm("GPU_TEMP", 50, GPU_I_ID="1") + dcgm("GPU_TEMP", 50, pod="other", GPU_I_ID="2")
    assert device_tools.parse_dcgm(metrics, "lab", "chat", [])[0].other_pods is None


def test_dcgm_adds_to_nvidia_smi_whose_values_are_newer():
    more = device_tools.parse_dcgm(
        dcgm("XID_ERRORS", 31) + dcgm("CLOCKS_EVENT_REASONS", 64), "lab", "chat", []
    )
    assert judged(device_tools.merge_readings(device_tools.parse_smi(SMI_HEALTHY, PROCESSES), more)) == [
        ("warning", "pod: GPU 0 last reported XID 31")
    ]


def test_qaic():
    text = "LRT IMAGE_VARIANT: x\n" + qaic(0) + qaic(1, "Error") + qaic(2, lanes=4) + qaic(3, programs=2)
    found = judged(device_tools.parse_qaic(text, []))
    assert [state for state, _ in found] == ["broken", "warning", "warning", "unknown"]
    assert [message.split()[2] for _, message in found[:3]] == ["1", "2", "3"]
    assert [state for state, _ in judged(device_tools.parse_qaic(text, ["/dev/accel/accel0"]))] == [
        "ok",
        "unknown",
    ]


@pytest.mark.parametrize(("throttled", "state"), [("10", "ok"), ("150", "warning"), ("", "unknown")])
def test_cpu_limits(throttled, state):
    share = device_tools.parse_throttled_share(f"usage_usec 9\nnr_periods 200\nnr_throttled {throttled}\n")
    assert judge_cpu_throttling("pod", "2", share).state == state


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_damaged_output_never_crashes_it(data):
    whole = SMI_HOT + PROCESSES + topology("SYS") + qaic(0) + dcgm("XID_ERRORS", 48)
    start = data.draw(st.integers(0, len(whole)))
    text = whole[:start] + data.draw(st.text(max_size=5)) + whole[start + data.draw(st.integers(0, 40)) :]
    devices = device_tools.parse_smi(text, text) + device_tools.parse_qaic(text, [])
    with suppress(RoundhouseError):
        devices += device_tools.parse_dcgm(text[-120:].partition("\n")[2], "lab", "chat", [])
    assert judge_devices(PodReadings("pod", devices, ["a tool"], device_tools.parse_smi_topology(text)))
