"""Reads the hardware of an endpoint's pods, with tools in their containers and the node's DCGM exporter."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from roundhouse.api.config import Family
from roundhouse.api.errors import RoundhouseError, SpecError
from roundhouse.api.names import ENGINE_CONTAINER
from roundhouse.api.objects import Pod
from roundhouse.api.redaction import redact
from roundhouse.cli.client.responses import excerpt
from roundhouse.cli.commands.doctor.findings import Check, Finding, ok, unknown
from roundhouse.cli.commands.doctor.gather.pods import EndpointPods, find_port, is_running
from roundhouse.cli.commands.doctor.gather.reader import ClusterReader
from roundhouse.cli.commands.doctor.judge.hardware import PodReadings, judge_cpu_throttling, judge_devices
from roundhouse.cli.commands.doctor.judge.node_devices import find_vendor
from roundhouse.cli.commands.doctor.parse import device_tools
from roundhouse.cli.commands.doctor.parse.device_tools import DeviceReading
from roundhouse.workloads.pod.accelerators import hardware_named

_MAX_PODS = 16
_DEFAULT_DCGM_PORT = 9400


async def check_hardware(endpoint_pods: EndpointPods) -> list[Finding]:
    """Read and judge the hardware of the endpoint's running pods, at most `_MAX_PODS` of them."""
    try:
        pods = await endpoint_pods.running()
    except RoundhouseError as error:
        return [unknown(Check.HARDWARE, error)]
    if not pods:
        return [unknown(Check.HARDWARE, "none of its pods is running")]
    by_pod = await asyncio.gather(*(_check_pod(endpoint_pods, pod) for pod in pods[:_MAX_PODS]))
    findings = [finding for pod_findings in by_pod for finding in pod_findings]
    if len(pods) > _MAX_PODS:
        findings.append(unknown(Check.HARDWARE, f"the pods after the first {_MAX_PODS} of {len(pods)}"))
    return findings


async def _check_pod(endpoint_pods: EndpointPods, pod: Pod) -> list[Finding]:
    """Read one pod's devices or CPU throttling with the tools for its hardware, and judge the readings."""
    reader = endpoint_pods.installation.reader
    location = f"{pod.name} on {pod.node_name}"
    try:
        match _hardware_family(endpoint_pods, pod):
            case "nvidia":
                return judge_devices(await _read_nvidia(reader, pod, location))
            case "qaic":
                device_files = endpoint_pods.endpoint.spec.get("accelerator", {}).get("devices", ())
                output = await _run_tool(reader, pod, device_tools.QAIC_DEVICES)
                devices = device_tools.parse_qaic(output, device_files)
                return judge_devices(PodReadings(location, devices, sources=["qaic-util"]))
            case "cpu" if limit := pod.limits(ENGINE_CONTAINER).get("cpu"):
                output = await _run_tool(reader, pod, device_tools.CPU_STAT)
                return [judge_cpu_throttling(location, limit, device_tools.parse_throttled_share(output))]
            case "cpu":
                return [ok(Check.HARDWARE, f"{location}: no device, and no CPU limit to throttle it")]
            case other:
                return [unknown(Check.HARDWARE, f"{location}: doctor cannot read {other or 'these'} devices")]
    except RoundhouseError as error:
        return [unknown(Check.HARDWARE, f"{location}: {error}")]


def _hardware_family(endpoint_pods: EndpointPods, pod: Pod) -> Family | None:
    """Return the kind of hardware that the pod runs on, or None if its accelerator profile is unknown."""
    if pod.device_ids:  # a pool with sharing has bound it, so it requests no device
        return "nvidia"
    for resource in pod.limits(ENGINE_CONTAINER):
        if vendor := find_vendor(resource):
            return vendor.family
    # A pod without a vendor's resource uses the CPU, Dynamic Resource Allocation or device files. Only its
    # accelerator profile says which.
    endpoint = endpoint_pods.endpoint
    profile = endpoint.spec.get("accelerator", {}).get("type")
    for worker in endpoint.status.get("workers", ()):
        if worker["pod"] == pod.name:
            profile = worker.get("accelerator", "").partition(" ")[0]  # as in "nvidia x2"
    try:
        return hardware_named(profile or "cpu", endpoint_pods.installation.config).family
    except SpecError:
        return None


async def _read_nvidia(reader: ClusterReader, pod: Pod, location: str) -> PodReadings:
    """Read a pod's GPUs with nvidia-smi and from the node's DCGM exporter, and merge the readings.

    If one tool fails, the failure is recorded and the other tool's readings are still returned. `location`
    names the pod and its node in messages.
    """
    devices: list[DeviceReading] = []
    links = {}
    sources = []
    failures = []
    try:
        devices = await _read_smi(reader, pod)
        sources.append("nvidia-smi")
        if len(devices) > 1:
            links = device_tools.parse_smi_topology(await _run_tool(reader, pod, device_tools.SMI_TOPOLOGY))
    except RoundhouseError as error:
        failures.append(f"nvidia-smi: {error}")
    try:
        dcgm_devices = await _read_dcgm(reader, pod, [*pod.device_ids, *(device.uuid for device in devices)])
        devices = device_tools.merge_readings(devices, dcgm_devices)  # nvidia-smi's values are newer
        sources.append("DCGM")
    except RoundhouseError as error:
        failures.append(f"the DCGM exporter: {error}")
    return PodReadings(location, devices, sources=sources, links=links, failures=failures, share=pod.share)


async def _read_smi(reader: ClusterReader, pod: Pod) -> list[DeviceReading]:
    """Read the pod's GPUs with nvidia-smi. A failure to list the GPUs' processes is ignored."""
    gpu_csv = await _run_tool(reader, pod, device_tools.SMI_DEVICES)
    process_csv = ""
    with suppress(RoundhouseError):
        process_csv = await _run_tool(reader, pod, device_tools.SMI_PROCESSES)
    return device_tools.parse_smi(gpu_csv, process_csv)


async def _read_dcgm(reader: ClusterReader, pod: Pod, uuids: list[str]) -> list[DeviceReading]:
    """Ask the DCGM exporter on the pod's node about the pod's GPUs and the GPUs with these UUIDs."""
    is_engine_down = device_tools.has_engine_been_down(pod, time.time())
    neighbours = await reader.list_pods(fieldSelector=f"spec.nodeName={pod.node_name}")
    exporter = next(filter(_is_running_dcgm_exporter, neighbours), None)
    if exporter is None:
        raise RoundhouseError("none runs on that node")
    port = find_port(exporter, lambda name: name.endswith("metrics")) or _DEFAULT_DCGM_PORT
    metrics = await reader.scrape_by_proxy(exporter, port)
    devices = device_tools.parse_dcgm(metrics, pod.namespace, pod.name, uuids, is_engine_down=is_engine_down)
    if not devices:
        raise RoundhouseError("it gives this pod no GPU; set its DCGM_EXPORTER_KUBERNETES=true")
    return devices


def _is_running_dcgm_exporter(pod: Pod) -> bool:
    app_names = (pod.label("app"), pod.label("app.kubernetes.io/name"))
    return is_running(pod) and any(name.endswith("dcgm-exporter") for name in app_names)


async def _run_tool(reader: ClusterReader, pod: Pod, command: Sequence[str]) -> str:
    """Run a command in the pod's engine container and return its output. Raises if the command fails."""
    result = await reader.exec_in_engine(pod, command)
    if result.exit_code:
        output = excerpt(redact((result.stderr or result.stdout)[:2000]))
        raise RoundhouseError(f"{command[0]} exited with {result.exit_code}: {output}")
    return result.stdout
