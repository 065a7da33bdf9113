"""What `nvidia-smi`, the DCGM exporter and `qaic-util` say of devices. None is a value not given."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from roundhouse.api.names import ENGINE_CONTAINER, Object
from roundhouse.api.pods import moment
from roundhouse.cli.commands.doctor.counters import samples_of

_CSV = "--format=csv,noheader,nounits"
# Old drivers know only this name for the clock events, and new ones still take it.
_FIELDS = (
    "index,uuid,temperature.gpu,clocks_throttle_reasons.active,ecc.errors.uncorrected.volatile.total,"
    "pcie.link.width.current,pcie.link.width.max,memory.used"
)
SMI_DEVICES = ("nvidia-smi", f"--query-gpu={_FIELDS}", _CSV)
SMI_PROCESSES = ("nvidia-smi", "--query-compute-apps=gpu_uuid,used_gpu_memory,process_name", _CSV)
SMI_LINKS = ("nvidia-smi", "topo", "-m")
QAIC_DEVICES = ("/opt/qti-aic/tools/qaic-util", "-q")
# Version 2's file, then version 1's.
CPU_STAT = ("sh", "-c", "cd /sys/fs/cgroup && cat cpu.stat 2>/dev/null || cat cpu/cpu.stat")

_DCGM_SAMPLE_SECONDS = 30
_DCGM_BLANK = 0x7FFFFFF0  # from here up, DCGM's codes for "no value"
_DCGM_FIELDS = {
    "DCGM_FI_DEV_GPU_TEMP": "celsius",
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": "celsius",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": "throttling",
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": "throttling",
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": "ecc_errors",
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": "remap_failed",
    "DCGM_FI_DEV_XID_ERRORS": "xid",
}


@dataclass(frozen=True)
class Device:
    name: str
    uuid: str = ""
    celsius: int | None = None
    throttling: int | None = None
    """NVML's mask of clock events."""
    ecc_errors: int | None = None
    """Uncorrected, since the driver was loaded."""
    remap_failed: int | None = None
    xid: int | None = None
    lanes: int | None = None
    most_lanes: int | None = None
    foreign_mebibytes: int | None = None
    other_pods: tuple[str, ...] | None = None
    status: str | None = None
    programs: int | None = None


def _number(text: str) -> int | None:
    """Anything else is such as [N/A] or [Insufficient Permissions]."""
    text = text.strip()
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", text):
        return int(text, 16)
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _rows(text: str, width: int) -> list[list[str]]:
    rows = ([cell.strip() for cell in line.split(",", width - 1)] for line in text.splitlines())
    return [row for row in rows if len(row) == width]


def from_smi(devices: str, processes: str) -> list[Device]:
    """A container sees only its own processes by name, so the rest of the memory in use is someone else's."""
    own: defaultdict[str, list[int | None]] = defaultdict(list)
    for uuid, memory, name in _rows(processes, 3):
        if name and not name.startswith("["):
            own[uuid].append(_number(memory))
    found = []
    for index, uuid, *cells in _rows(devices, len(_FIELDS.split(","))):
        if _number(index) is None:
            continue
        celsius, throttling, ecc_errors, lanes, most_lanes, used = map(_number, cells)
        sizes = own[uuid]
        foreign = None if used is None or not sizes or None in sizes else used - sum(filter(None, sizes))
        device = Device(f"GPU {index}", uuid, celsius, throttling, ecc_errors)
        found.append(replace(device, lanes=lanes, most_lanes=most_lanes, foreign_mebibytes=foreign))
    return found


def links_of(matrix: str) -> dict[tuple[int, int], str]:
    """How each two GPUs are joined, from `nvidia-smi topo -m`."""
    lines = [line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", matrix).splitlines()]
    rows = [line for line in lines if line and re.fullmatch(r"GPU[0-9]{1,4}", line[0])]
    numbers = [int(row[0][3:]) for row in rows[1:]]
    return {
        (one, other): link
        for one, row in zip(numbers, rows[1:], strict=True)
        for other, link in zip(numbers, row[1:], strict=False)
        if one < other
    }


def is_at_rest(pod: Object, now: float) -> bool:
    """Its engine has been down for longer than the exporter's samples last, as between crashes."""
    for each in pod.get("status", {}).get("containerStatuses", ()):
        ended = each.get("lastState", {}).get("terminated", {}).get("finishedAt")
        if each["name"] == ENGINE_CONTAINER and "waiting" in each.get("state", {}) and ended:
            return now - moment(ended) > _DCGM_SAMPLE_SECONDS
    return False


def from_dcgm(
    metrics: str, namespace: str, pod: str, uuids: Collection[str], *, at_rest: bool = False
) -> list[Device]:
    """The GPUs that the exporter gives to this pod, or that have these ids."""
    wanted = _DCGM_FIELDS | ({"DCGM_FI_DEV_FB_USED": "foreign_mebibytes"} if at_rest else {})
    devices: dict[str, Device] = {}
    users: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    for sample in samples_of(metrics):
        labels = sample.labels
        if not (uuid := labels.get("UUID")):
            continue
        device = devices.setdefault(uuid, Device(f"GPU {labels.get('gpu', '?')}", uuid))
        is_ours = (labels.get("namespace"), labels.get("pod")) == (namespace, pod)
        # A pod on another MIG slice takes nothing from this one.
        if labels.get("pod") and (is_ours or not labels.get("GPU_I_ID")):
            users[uuid].add((labels.get("namespace", ""), labels["pod"]))
        if (name := wanted.get(sample.name)) and 0 <= sample.value < _DCGM_BLANK:
            devices[uuid] = _filled(device, {name: int(sample.value)})
    return [
        replace(device, other_pods=tuple(sorted(map("/".join, users[uuid] - {(namespace, pod)}))) or None)
        for uuid, device in devices.items()
        if uuid in uuids or (namespace, pod) in users[uuid]
    ]


def merged(first: list[Device], second: list[Device]) -> list[Device]:
    """Where both have a value, the first's stays."""
    devices = {device.uuid: device for device in first}
    for device in second:
        values = {field.name: getattr(device, field.name) for field in fields(Device)}
        devices[device.uuid] = _filled(devices.get(device.uuid, device), values)
    return list(devices.values())


def _filled(device: Device, values: dict[str, Any]) -> Device:
    return replace(device, **{name: value for name, value in values.items() if getattr(device, name) is None})


def from_qaic(text: str, files: Collection[str]) -> list[Device]:
    """A pod that names its device `files` is privileged, and sees all the node's."""
    found = []
    for block in re.split(r"(?m)^QID ", text)[1:]:
        number, *lines = block.splitlines() or [""]
        values = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        if files and "Dev Link" in values and values["Dev Link"] not in files:
            continue
        lanes, most_lanes, programs = (
            _number(values.get(key, "").removeprefix("x"))
            for key in ("Current Link Width", "Max Link Width", "Networks Active")
        )
        device = Device(f"QID {number.strip()}", lanes=lanes, most_lanes=most_lanes)
        found.append(replace(device, status=values.get("Status"), programs=programs))
    return found


def throttled_share(cpu_stat: str) -> float | None:
    """Of the scheduling periods in which the container ran."""
    values = {
        key: _number(value) for key, _, value in (line.partition(" ") for line in cpu_stat.splitlines())
    }
    periods, throttled = values.get("nr_periods"), values.get("nr_throttled")
    return throttled / periods if periods and throttled is not None else None
