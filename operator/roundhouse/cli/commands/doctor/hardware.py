"""Judges a pod's devices, and says what the readings did not cover."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from roundhouse.cli.commands.doctor.findings import Finding, State, counted, listed, ok, unknown
from roundhouse.cli.commands.doctor.readings import Device

CHECK = "hardware"
FOREIGN_MEBIBYTES = 1024  # the driver's own use stays below this
THROTTLED_SHARE = 0.25
_AWAY = "move the endpoint to another node with nodeSelector"
_RESET = "drain the node and reset the device; if the fault returns, replace it"
# An idle GPU sets 0x1. A busy one often sets 0x4, its power cap, which is how it is meant to run.
_THROTTLES = (
    (0x20 | 0x40, "is throttled by heat", "check the node's fans and airflow"),
    (0x80, "is throttled by its power brake", "check the node's power supply and cables"),
    (0x8, "is slowed down by its hardware", "check the node's cooling and power supply"),
)
_POWER_CAP = 0x4
_FATAL_XIDS = {
    48: "a double-bit ECC error",
    64: "a failure to remap memory",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    95: "an uncontained ECC error",
    119: "a GSP timeout",
    120: "a GSP error",
    140: "an unrecovered ECC error",
}


@dataclass(frozen=True)
class Reading:
    place: str
    """The pod and its node."""
    devices: Sequence[Device] = ()
    sources: Sequence[str] = ()
    links: Mapping[tuple[int, int], str] = field(default_factory=dict)
    failures: Sequence[str] = ()
    """Why a source gave nothing."""


def judge_devices(reading: Reading) -> list[Finding]:
    place, devices = reading.place, reading.devices
    if not devices:
        return [unknown(CHECK, f"{place}: {'; '.join(reading.failures) or 'no device was listed'}")]
    found = [fault for device in devices for fault in _faults(f"{place}: {device.name}", device)]
    if far := [f"{one}-{other}" for (one, other), link in reading.links.items() if link == "SYS"]:
        found.append(
            _slowing(
                f"{place}: GPUs {listed(far)} reach each other only across CPU sockets (SYS)",
                "lower accelerator.count and raise replicas, or move a factor of options.tensorParallel to "
                "options.pipelineParallel",
                "give the kubelet the topology manager policy `restricted`",
            )
        )
    covered = _coverage(reading)
    if not found and (seen := [topic for topic, is_covered in covered.items() if is_covered]):
        facts = (
            [f"up to {max(heat)} °C"] if (heat := [each.celsius for each in devices if each.celsius]) else []
        )
        facts += [f"joined by {listed(sorted(set(reading.links.values())))}"] if reading.links else []
        facts += ["at the power cap"] if any((each.throttling or 0) & _POWER_CAP for each in devices) else []
        summary = ", ".join([counted(len(devices), "device"), *facts])
        found.append(ok(CHECK, f"{place}: {summary}; no fault in {listed(seen)} ({listed(reading.sources)})"))
    if unseen := [topic for topic, is_covered in covered.items() if not is_covered]:
        why = "; ".join([f"not in what {' and '.join(reading.sources)} gave", *reading.failures])
        found.append(unknown(CHECK, f"{listed(unseen)} of {place}: {why}"))
    return found


def _coverage(reading: Reading) -> dict[str, bool]:
    def given(*names: str) -> bool:
        return all(any(getattr(each, name) is not None for name in names) for each in reading.devices)

    has_topology = len(reading.devices) == 1 or bool(reading.links)
    return {
        "throttling": given("throttling"),
        "ECC": given("ecc_errors"),
        "links": given("lanes") and has_topology,
        "foreign processes": given("foreign_mebibytes", "other_pods", "programs"),
    }


def _faults(name: str, device: Device) -> Iterator[Finding]:
    if device.status not in (None, "Ready"):
        yield Finding(CHECK, State.BROKEN, f"{name} has the status {device.status}", [_RESET, _AWAY])
    if device.ecc_errors:
        errors = counted(device.ecc_errors, "uncorrected ECC error")
        yield Finding(CHECK, State.BROKEN, f"{name} has had {errors}", [_RESET, _AWAY])
    if device.remap_failed:
        yield Finding(CHECK, State.BROKEN, f"{name} could not remap faulty memory", ["replace it", _AWAY])
    if device.xid in _FATAL_XIDS:
        message = f"{name} last reported XID {device.xid}, {_FATAL_XIDS[device.xid]}"
        yield Finding(CHECK, State.BROKEN, message, [_RESET, _AWAY])
    elif device.xid:
        advice = "look the number up in NVIDIA's XID catalog; a program's own fault can cause it"
        yield Finding(CHECK, State.WARNING, f"{name} last reported XID {device.xid}", [advice])
    # The general bit is set along with its causes.
    for mask, words, advice in _THROTTLES:
        if (device.throttling or 0) & mask:
            heat = f", at {device.celsius} °C" if device.celsius else ""
            yield _slowing(f"{name} {words}{heat}", advice, _AWAY)
            break
    if device.lanes and device.most_lanes and device.lanes < device.most_lanes:
        message = f"{name} uses {device.lanes} of {device.most_lanes} PCIe lanes, which slows loading"
        yield Finding(
            CHECK, State.WARNING, message, ["check its slot, unless it was idle: that narrows links"]
        )
    yield from _company(name, device)


def _company(name: str, device: Device) -> Iterator[Finding]:
    if device.other_pods:
        advice = "name a profile whose devices are not shared in accelerator.type"
        yield _slowing(f"{name} is shared with {listed(device.other_pods)}", advice)
    elif (device.foreign_mebibytes or 0) > FOREIGN_MEBIBYTES:
        message = f"{name} holds {device.foreign_mebibytes} MiB for processes outside this pod"
        yield _slowing(message, "run nvidia-smi on the node to name them", _AWAY)
    elif (device.programs or 0) > 1:
        message = f"{name} runs {device.programs} programs, so another process may be using it"
        yield _slowing(message, "name a device that is free in accelerator.devices", _AWAY)


def judge_cpu(place: str, limit: str, throttled: float | None) -> Finding:
    if throttled is None:
        return unknown(CHECK, f"{place}: its cgroup has no count of throttling")
    message = f"{place}: has hit its CPU limit in {throttled:.0%} of the periods since it started"
    if throttled < THROTTLED_SHARE:
        return ok(CHECK, message)
    return _slowing(message, f"raise or remove resources.limits.cpu (now {limit})")


def _slowing(message: str, *advice: str) -> Finding:
    return Finding(CHECK, State.WARNING, message, advice, {"slows": True})
