"""Judges the readings of a pod's devices, and says what the readings did not cover."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from roundhouse.api.quantities import MIB, format_quantity
from roundhouse.cli.commands.doctor.findings import (
    Check,
    Finding,
    FindingState,
    broken,
    ok,
    pluralize,
    short_list,
    unknown,
    warning,
)
from roundhouse.cli.commands.doctor.parse.device_tools import DeviceReading
from roundhouse.diagnosis.known_failures import HARDWARE_XIDS

_MAX_FOREIGN_MEBIBYTES = 1024  # the driver's own use stays below this
_SHARE_TOLERANCE = 1.05
_HARMFUL_THROTTLED_SHARE = 0.25
_MOVE_ADVICE = "move the endpoint to another node with nodeSelector"
_RESET_ADVICE = "drain the node and reset the device; if the fault returns, replace it"
# Each entry is a mask of NVML's throttle reasons, the words for the message, and the advice. The general bit
# 0x8 comes last, because it is set along with its causes. Two bits are left out because they are not faults:
# an idle GPU sets 0x1, and a busy GPU sets 0x4 when it reaches its power cap.
_THROTTLE_FAULTS = (
    (0x20 | 0x40, "is throttled by heat", "check the node's fans and airflow"),
    (0x80, "is throttled by its power brake", "check the node's power supply and cables"),
    (0x8, "is slowed down by its hardware", "check the node's cooling and power supply"),
)
_POWER_CAP_BIT = 0x4


@dataclass(frozen=True)
class PodReadings:
    """Everything that was read about one pod's devices."""

    location: str
    """The pod and its node, as messages name them."""
    devices: Sequence[DeviceReading] = ()
    sources: Sequence[str] = ()
    """The tools that gave readings."""
    links: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """The kind of link between each pair of GPUs."""
    failures: Sequence[str] = ()
    """An error message for each tool that failed."""
    share: int | None = None
    """In a pool with sharing, the bytes that the pod may use on each device. Other pods use them too."""


def judge_devices(readings: PodReadings) -> list[Finding]:
    """Return a finding for each fault in a pod's devices, or one finding that there is no fault.

    Kinds of fault for which no tool gave a reading are reported as not checked.
    """
    if not readings.devices:
        cause = "; ".join(readings.failures) or "no device was listed"
        return [unknown(Check.HARDWARE, f"{readings.location}: {cause}")]
    findings: list[Finding] = []
    for device in readings.devices:
        subject = f"{readings.location}: {device.name}"
        findings += _errors(subject, device)
        findings += _throttling(subject, device)
        findings += _narrow_pcie_link(subject, device)
        if readings.share is None:
            findings += _sharing(subject, device)
        else:
            findings += _exceeded_share(subject, device, readings.share)
    findings += _links_across_sockets(readings)

    coverage = _coverage(readings)
    covered = [topic for topic, is_covered in coverage.items() if is_covered]
    uncovered = [topic for topic, is_covered in coverage.items() if not is_covered]
    if covered and not findings:
        no_fault = f"no fault in {short_list(covered)} ({short_list(readings.sources)})"
        findings.append(ok(Check.HARDWARE, f"{readings.location}: {_summary(readings)}; {no_fault}"))
    if uncovered:
        cause = "; ".join([f"not in what {' and '.join(readings.sources)} gave", *readings.failures])
        findings.append(unknown(Check.HARDWARE, f"{short_list(uncovered)} of {readings.location}: {cause}"))
    return findings


def judge_cpu_throttling(location: str, limit: str, throttled_share: float | None) -> Finding:
    """Judge whether a pod that runs on the CPU is slowed by its CPU `limit`.

    `location` names the pod and its node. `throttled_share` is the fraction of scheduling periods in which
    the pod hit the limit, or None if that could not be read.
    """
    if throttled_share is None:
        return unknown(Check.HARDWARE, f"{location}: its cgroup has no count of throttling")
    message = f"{location}: has hit its CPU limit in {throttled_share:.0%} of the periods since it started"
    if throttled_share < _HARMFUL_THROTTLED_SHARE:
        return ok(Check.HARDWARE, message)
    return _slowdown(message, f"raise or remove resources.limits.cpu (now {limit})")


def is_slowdown(finding: Finding) -> bool:
    """Return whether a hardware finding is a fault that slows the engine's computing."""
    return bool(finding.data.get("slows"))


def _slowdown(message: str, *advice: str) -> Finding:
    """Return a warning that is marked as a fault which slows the engine's computing."""
    return Finding(Check.HARDWARE, FindingState.WARNING, message, advice, {"slows": True})


def _summary(readings: PodReadings) -> str:
    """Describe healthy devices: their number, highest temperature, links and power cap."""
    parts = [pluralize(len(readings.devices), "device")]
    if temperatures := [device.celsius for device in readings.devices if device.celsius]:
        parts.append(f"up to {max(temperatures)} °C")
    if readings.links:
        parts.append(f"joined by {short_list(sorted(set(readings.links.values())))}")
    if any((device.throttle_reasons or 0) & _POWER_CAP_BIT for device in readings.devices):
        parts.append("at the power cap")
    return ", ".join(parts)


def _coverage(readings: PodReadings) -> dict[str, bool]:
    """Return, for each kind of fault, whether every device has a reading that would show it."""
    devices = readings.devices
    has_topology = len(devices) == 1 or bool(readings.links)
    signs_of_sharing = [(device.foreign_mebibytes, device.other_pods, device.programs) for device in devices]
    coverage = {
        "throttling": all(device.throttle_reasons is not None for device in devices),
        "ECC": all(device.ecc_errors is not None for device in devices),
        "links": has_topology and all(device.pcie_lanes is not None for device in devices),
    }
    if readings.share is None:
        return coverage | {
            "foreign processes": all(signs != (None, None, None) for signs in signs_of_sharing)
        }
    return coverage | {"use of its share": all(device.own_mebibytes is not None for device in devices)}


def _errors(subject: str, device: DeviceReading) -> Iterator[Finding]:
    """Yield a finding for each error that the device itself reports. `subject` names the device."""
    if device.status not in (None, "Ready"):
        yield broken(Check.HARDWARE, f"{subject} has the status {device.status}", _RESET_ADVICE, _MOVE_ADVICE)
    if device.ecc_errors:
        errors = pluralize(device.ecc_errors, "uncorrected ECC error")
        yield broken(Check.HARDWARE, f"{subject} has had {errors}", _RESET_ADVICE, _MOVE_ADVICE)
    if device.remap_failed:
        yield broken(Check.HARDWARE, f"{subject} could not remap faulty memory", "replace it", _MOVE_ADVICE)
    if device.xid in HARDWARE_XIDS:
        message = f"{subject} last reported XID {device.xid}, {HARDWARE_XIDS[device.xid]}"
        yield broken(Check.HARDWARE, message, _RESET_ADVICE, _MOVE_ADVICE)
    elif device.xid:
        advice = "look the number up in NVIDIA's XID catalog; a program's own fault can cause it"
        yield warning(Check.HARDWARE, f"{subject} last reported XID {device.xid}", advice)


def _throttling(subject: str, device: DeviceReading) -> Iterator[Finding]:
    """Yield a finding if heat or a power fault throttles the device. `subject` names the device."""
    for mask, words, advice in _THROTTLE_FAULTS:
        if (device.throttle_reasons or 0) & mask:
            temperature = f", at {device.celsius} °C" if device.celsius else ""
            yield _slowdown(f"{subject} {words}{temperature}", advice, _MOVE_ADVICE)
            return


def _narrow_pcie_link(subject: str, device: DeviceReading) -> Iterator[Finding]:
    """Yield a finding if the device uses fewer PCIe lanes than it has."""
    lanes, max_lanes = device.pcie_lanes, device.max_pcie_lanes
    if lanes and max_lanes and lanes < max_lanes:
        message = f"{subject} uses {lanes} of {max_lanes} PCIe lanes, which slows loading"
        yield warning(Check.HARDWARE, message, "check its slot, unless it was idle: that narrows links")


def _sharing(subject: str, device: DeviceReading) -> Iterator[Finding]:
    """Yield a finding if another pod or process seems to use the device."""
    if device.other_pods:
        advice = "name a profile whose devices are not shared in accelerator.type"
        yield _slowdown(f"{subject} is shared with {short_list(device.other_pods)}", advice)
    elif (device.foreign_mebibytes or 0) > _MAX_FOREIGN_MEBIBYTES:
        message = f"{subject} holds {device.foreign_mebibytes} MiB for processes outside this pod"
        yield _slowdown(message, "run nvidia-smi on the node to name them", _MOVE_ADVICE)
    elif (device.programs or 0) > 1:
        message = f"{subject} runs {device.programs} programs, so another process may be using it"
        yield _slowdown(message, "name a device that is free in accelerator.devices", _MOVE_ADVICE)


def _exceeded_share(subject: str, device: DeviceReading, share: int) -> Iterator[Finding]:
    """Yield a finding if the pod uses more of the device than its `share`, which is in bytes."""
    used = (device.own_mebibytes or 0) * MIB
    if used > share * _SHARE_TOLERANCE:
        sizes = f"{format_quantity(used)} for this pod, whose share is {format_quantity(share)}"
        advice = "raise accelerator.memory, or lower options.maxModelLen or options.maxBatchSize"
        yield warning(Check.HARDWARE, f"{subject} holds {sizes}, so its neighbours may run out", advice)


def _links_across_sockets(readings: PodReadings) -> Iterator[Finding]:
    """Yield a finding if some of the pod's GPUs are linked only through the bus between CPU sockets."""
    pairs = [f"{first}-{second}" for (first, second), link in readings.links.items() if link == "SYS"]
    if pairs:
        yield _slowdown(
            f"{readings.location}: GPUs {short_list(pairs)} reach each other only across CPU sockets (SYS)",
            "lower accelerator.count and raise replicas, or move a factor of options.tensorParallel to "
            "options.pipelineParallel",
            "give the kubelet the topology manager policy `restricted`",
        )
