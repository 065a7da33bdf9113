"""Reads a pod's report: what nvidia-smi says of the one device that the pod should see."""

import re
from dataclasses import dataclass

import msgspec

from roundhouse.api.placeholder import SMI_FIELDS
from roundhouse.api.quantities import MIB
from roundhouse.controller.placeholders.interface import DeviceError
from roundhouse.diagnosis.findings import sanitize_message

_UUID = re.compile(r"GPU-[-0-9a-zA-Z]{1,64}")
_MEBIBYTES = re.compile(r"[0-9]{1,9}")


class _Report(msgspec.Struct, rename="camel"):
    pod_uid: str
    exit_code: int
    output: str


@dataclass(frozen=True)
class Reading:
    """One device at one moment. The sizes are in bytes, and None if the device does not report them."""

    uuid: str
    memory: int | None
    """The used and the free memory together, as engines see it. It leaves out what the driver reserves."""
    free_memory: int | None
    is_partitioned: bool = False
    """Whether MIG is on. The UUID is then that of the whole GPU, which the pod does not hold."""


def parse_report(text: bytes | str, pod_uid: str) -> Reading:
    """Return the one device in the report of the pod with this UID.

    Raises a DeviceError otherwise, whose message continues a sentence about the pod: "sees 2 devices".
    """
    try:
        report = msgspec.json.decode(text, type=_Report)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DeviceError("made no valid report") from None
    if report.pod_uid != pod_uid:
        raise DeviceError("does not respond, and another pod has its address")
    rows = [[cell.strip() for cell in line.split(",")] for line in report.output.splitlines()]
    # nvidia-smi may print warnings between the rows.
    rows = [row for row in rows if len(row) == len(SMI_FIELDS) and _UUID.fullmatch(row[0])]
    if len(rows) > 1:
        raise DeviceError(f"sees {len(rows)} devices")
    if not rows:
        output = sanitize_message(report.output, max_length=200)
        raise DeviceError(f"sees no device ({output or f'nvidia-smi exited with {report.exit_code}'})")
    uuid, used, free, mig_mode = rows[0]
    is_partitioned = mig_mode == "Enabled"
    # A device that shares the host's memory says [N/A].
    if not (_MEBIBYTES.fullmatch(used) and _MEBIBYTES.fullmatch(free)) or int(used) + int(free) == 0:
        return Reading(uuid, None, None, is_partitioned)
    return Reading(uuid, (int(used) + int(free)) * MIB, int(free) * MIB, is_partitioned)
