"""Parses what `nvidia-smi`, the DCGM exporter, `qaic-util` and a cgroup report about a pod's hardware."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from roundhouse.api.objects import Pod
from roundhouse.api.timestamps import parse_timestamp
from roundhouse.cli.commands.doctor.parse.prometheus import parse_samples

_SMI_CSV_FORMAT = "--format=csv,noheader,nounits"
_SMI_GPU_FIELDS = (
    "index",
    "uuid",
    "temperature.gpu",
    "clocks_throttle_reasons.active",  # the only name that old drivers know, and new drivers still accept it
    "ecc.errors.uncorrected.volatile.total",
    "pcie.link.width.current",
    "pcie.link.width.max",
    "memory.used",
)

# The commands whose output this module parses.
SMI_DEVICES = ("nvidia-smi", f"--query-gpu={','.join(_SMI_GPU_FIELDS)}", _SMI_CSV_FORMAT)
SMI_PROCESSES = ("nvidia-smi", "--query-compute-apps=gpu_uuid,used_gpu_memory,process_name", _SMI_CSV_FORMAT)
SMI_TOPOLOGY = ("nvidia-smi", "topo", "-m")
QAIC_DEVICES = ("/opt/qti-aic/tools/qaic-util", "-q")
# Reads the file of cgroup v2, or else that of cgroup v1.
CPU_STAT = ("sh", "-c", "cd /sys/fs/cgroup && cat cpu.stat 2>/dev/null || cat cpu/cpu.stat")

_DCGM_SAMPLE_SECONDS = 30  # how often the exporter reads the GPUs, by default
_DCGM_FIRST_BLANK_VALUE = 0x7FFFFFF0  # DCGM uses the numbers from here up as codes for "no value"
_FIELD_BY_DCGM_METRIC = {
    "DCGM_FI_DEV_GPU_TEMP": "celsius",
    "DCGM_FI_DEV_GPU_TEMP_CELSIUS": "celsius",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": "throttle_reasons",
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": "throttle_reasons",
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": "ecc_errors",
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": "remap_failed",
    "DCGM_FI_DEV_XID_ERRORS": "xid",
}


@dataclass(frozen=True)
class DeviceReading:
    """What is known about one device. A field is None if no tool reported it."""

    name: str
    uuid: str = ""
    celsius: int | None = None
    throttle_reasons: int | None = None
    """NVML's bit mask of the reasons why the clocks are held down."""
    ecc_errors: int | None = None
    """Uncorrected errors since the driver was loaded."""
    remap_failed: int | None = None
    """Not 0 if the GPU has failed to replace a faulty row of its memory with a spare row."""
    xid: int | None = None
    """The number of the last error that NVIDIA's driver reported."""
    pcie_lanes: int | None = None
    max_pcie_lanes: int | None = None
    own_mebibytes: int | None = None
    """Memory that the pod's own processes use."""
    foreign_mebibytes: int | None = None
    """Memory that processes outside the pod use."""
    other_pods: tuple[str, ...] | None = None
    """The NAMESPACE/NAME of each other pod that shares the device."""
    status: str | None = None
    """A Qualcomm card's status, which is `Ready` if the card is healthy."""
    programs: int | None = None
    """How many compiled programs a Qualcomm card is running."""


def parse_smi(gpu_csv: str, process_csv: str) -> list[DeviceReading]:
    """Parse the output of `SMI_DEVICES` and `SMI_PROCESSES`.

    A container sees only its own processes by name, so the rest of the memory in use belongs to others.
    """
    own_sizes: defaultdict[str, list[int | None]] = defaultdict(list)
    for uuid, memory, process_name in _csv_rows(process_csv, 3):
        if process_name and not process_name.startswith("["):  # such as [Not Found]
            own_sizes[uuid].append(_parse_number(memory))
    devices = []
    for index, uuid, *cells in _csv_rows(gpu_csv, len(_SMI_GPU_FIELDS)):
        if _parse_number(index) is None:
            continue
        celsius, throttle_reasons, ecc_errors, lanes, max_lanes, used = map(_parse_number, cells)
        own = _own_memory(own_sizes[uuid])
        devices.append(
            DeviceReading(
                name=f"GPU {index}",
                uuid=uuid,
                celsius=celsius,
                throttle_reasons=throttle_reasons,
                ecc_errors=ecc_errors,
                pcie_lanes=lanes,
                max_pcie_lanes=max_lanes,
                own_mebibytes=own,
                foreign_mebibytes=None if used is None or own is None else used - own,
            )
        )
    return devices


def _own_memory(sizes: list[int | None]) -> int | None:
    """Sum the MiB of the pod's processes on a GPU. Returns None if a size is unknown, or none was listed."""
    return None if not sizes or None in sizes else sum(filter(None, sizes))


def parse_smi_topology(matrix: str) -> dict[tuple[int, int], str]:
    """Parse the output of `SMI_TOPOLOGY` into the kind of link, such as NV4 or SYS, of each pair of GPUs."""
    lines = [line.split() for line in re.sub(r"\x1b\[[0-9;]*m", "", matrix).splitlines()]
    gpu_lines = [line for line in lines if line and re.fullmatch(r"GPU[0-9]{1,4}", line[0])]
    rows = gpu_lines[1:]  # the headings also begin with GPU0
    numbers = [int(row[0].removeprefix("GPU")) for row in rows]
    return {
        (first, second): link
        for first, row in zip(numbers, rows, strict=True)
        for second, link in zip(numbers, row[1:], strict=False)
        if first < second
    }


def has_engine_been_down(pod: Pod, now: float) -> bool:
    """Return whether the engine has been down, as between crashes, for longer than a DCGM sample lasts."""
    engine = pod.engine_status
    if engine is None or engine.waiting is None or engine.previous_termination is None:
        return False
    finished_at = engine.previous_termination.finished_at
    return bool(finished_at) and now - parse_timestamp(finished_at) > _DCGM_SAMPLE_SECONDS


def parse_dcgm(
    metrics: str, namespace: str, pod: str, uuids: Collection[str], *, is_engine_down: bool = False
) -> list[DeviceReading]:
    """Parse a node's DCGM metrics, and return the GPUs that they assign to the pod or that have these UUIDs.

    With `is_engine_down`, the pod itself uses no GPU memory, so all memory in use on its GPUs is counted as
    belonging to other processes.
    """
    field_by_metric = dict(_FIELD_BY_DCGM_METRIC)
    if is_engine_down:
        field_by_metric["DCGM_FI_DEV_FB_USED"] = "foreign_mebibytes"
    own_pod = f"{namespace}/{pod}"
    devices: dict[str, DeviceReading] = {}
    pods_by_uuid: defaultdict[str, set[str]] = defaultdict(set)
    for sample in parse_samples(metrics):
        labels = sample.labels
        uuid = labels.get("UUID")
        if not uuid:
            continue
        device = devices.setdefault(uuid, DeviceReading(f"GPU {labels.get('gpu', '?')}", uuid))
        if labels.get("pod"):
            user = f"{labels.get('namespace', '')}/{labels['pod']}"
            is_mig_slice = bool(labels.get("GPU_I_ID"))
            if user == own_pod or not is_mig_slice:  # a pod on another slice takes nothing from this pod
                pods_by_uuid[uuid].add(user)
        field = field_by_metric.get(sample.name)
        if field and 0 <= sample.value < _DCGM_FIRST_BLANK_VALUE:
            devices[uuid] = _fill_missing(device, {field: int(sample.value)})
    return [
        replace(device, other_pods=tuple(sorted(pods_by_uuid[uuid] - {own_pod})) or None)
        for uuid, device in devices.items()
        if uuid in uuids or own_pod in pods_by_uuid[uuid]
    ]


def merge_readings(preferred: list[DeviceReading], others: list[DeviceReading]) -> list[DeviceReading]:
    """Merge two tools' readings by UUID. Where both have a value, the value in `preferred` is kept."""
    devices = {device.uuid: device for device in preferred}
    for device in others:
        devices[device.uuid] = _fill_missing(devices.get(device.uuid, device), asdict(device))
    return list(devices.values())


def _fill_missing(device: DeviceReading, values: dict[str, Any]) -> DeviceReading:
    """Return the reading with `values` put into those of its fields that are None."""
    return replace(device, **{name: value for name, value in values.items() if getattr(device, name) is None})


def parse_qaic(text: str, device_files: Collection[str]) -> list[DeviceReading]:
    """Parse the output of `QAIC_DEVICES` into a reading for each Qualcomm card.

    If `device_files` is not empty, only the cards with those files are kept. A pod whose spec names device
    files is privileged, so the tool lists all of the node's cards.
    """
    devices = []
    for block in re.split(r"(?m)^QID ", text)[1:]:
        number, *lines = block.splitlines() or [""]
        values = _key_values(lines, ":")
        if device_files and "Dev Link" in values and values["Dev Link"] not in device_files:
            continue
        lanes, max_lanes, programs = (
            _parse_number(values.get(key, "").removeprefix("x"))
            for key in ("Current Link Width", "Max Link Width", "Networks Active")
        )
        devices.append(
            DeviceReading(
                name=f"QID {number.strip()}",
                pcie_lanes=lanes,
                max_pcie_lanes=max_lanes,
                status=values.get("Status"),
                programs=programs,
            )
        )
    return devices


def parse_throttled_share(cpu_stat: str) -> float | None:
    """Return the share of scheduling periods in which the container hit its CPU limit.

    `cpu_stat` is the output of `CPU_STAT`. Returns None if that output counts no periods.
    """
    values = _key_values(cpu_stat.splitlines(), " ")
    periods = _parse_number(values.get("nr_periods", ""))
    throttled = _parse_number(values.get("nr_throttled", ""))
    return throttled / periods if periods and throttled is not None else None


def _parse_number(text: str) -> int | None:
    """Parse a decimal or hexadecimal number. Returns None for a placeholder such as [N/A]."""
    text = text.strip()
    if re.fullmatch(r"0x[0-9a-fA-F]{1,16}", text):
        return int(text, 16)
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _csv_rows(text: str, width: int) -> list[list[str]]:
    """Split each line into `width` cells, of which the last may hold commas. Shorter lines are dropped."""
    rows = ([cell.strip() for cell in line.split(",", width - 1)] for line in text.splitlines())
    return [row for row in rows if len(row) == width]


def _key_values(lines: list[str], separator: str) -> dict[str, str]:
    """Split each line at its first `separator`, and return the stripped halves as keys and values."""
    pairs = (line.partition(separator) for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}
