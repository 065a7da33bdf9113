"""Reads one endpoint's pods: their devices, and the counters of engines and gateways."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from roundhouse.api.config import ClusterConfig, Family
from roundhouse.api.errors import RoundhouseError, SpecError
from roundhouse.api.names import (
    ENDPOINT_LABEL,
    ENGINE_CONTAINER,
    FETCH_ROLE,
    HEAD_ROLE,
    Object,
    component_selector,
    label_value,
)
from roundhouse.api.pods import is_live, limits, role_of
from roundhouse.api.redaction import redact
from roundhouse.cli.client.gateway import excerpt
from roundhouse.cli.commands.doctor import readings
from roundhouse.cli.commands.doctor.counters import Scrapes
from roundhouse.cli.commands.doctor.devices import vendor_of
from roundhouse.cli.commands.doctor.findings import Finding, ok, unknown
from roundhouse.cli.commands.doctor.hardware import CHECK, Reading, judge_cpu, judge_devices
from roundhouse.cli.commands.doctor.reader import Reader, RefusedError
from roundhouse.kube.kinds import POD
from roundhouse.workloads.pod.accelerators import hardware_named

MOST_PODS = 16
_DCGM_PORT = 9400


class Sensors:
    def __init__(self, reader: Reader, endpoint: Object, home: str, config: ClusterConfig) -> None:
        self._reader = reader
        self._endpoint = endpoint
        self._home = home
        self._config = config

    async def gateway_counters(self) -> Scrapes:
        pods = await self._reader.items(POD, self._home, labelSelector=component_selector("gateway"))
        return await self._scrape(list(filter(_is_running, pods)), "ops")

    async def engine_counters(self) -> Scrapes:
        return await self._scrape([pod for pod in await self._pods() if role_of(pod) == HEAD_ROLE], "http")

    async def hardware(self) -> list[Finding]:
        try:
            pods = await self._pods()
        except RoundhouseError as error:
            return [unknown(CHECK, error)]
        results = await asyncio.gather(*map(self._examine, pods[:MOST_PODS]))
        found = [finding for result in results for finding in result]
        if len(pods) > MOST_PODS:
            found.append(unknown(CHECK, f"the pods after the first {MOST_PODS} of {len(pods)}"))
        return found or [unknown(CHECK, "none of its pods is running")]

    async def _pods(self) -> list[Object]:
        metadata = self._endpoint["metadata"]
        selector = f"{ENDPOINT_LABEL}={label_value(metadata['name'])}"
        pods = await self._reader.items(POD, metadata["namespace"], labelSelector=selector)
        return [pod for pod in pods if _is_running(pod) and role_of(pod) != FETCH_ROLE]

    async def _scrape(self, pods: Sequence[Object], port_name: str) -> Scrapes:
        async def scrape(pod: Object) -> str | None:
            port = _port(pod, port_name.__eq__)
            try:
                return await self._reader.forwarded_metrics(pod, port) if port else None
            except RefusedError:
                raise
            except RoundhouseError:  # it is still loading, or has no metrics
                return None

        texts = await asyncio.gather(*map(scrape, pods))
        return {pod["metadata"]["name"]: text for pod, text in zip(pods, texts, strict=True) if text}

    def _family(self, pod: Object) -> Family | None:
        for vendor in filter(None, map(vendor_of, limits(pod, ENGINE_CONTAINER))):
            return vendor.family
        # Without a resource: the CPU, DRA, or device files.
        profile = self._endpoint["spec"].get("accelerator", {}).get("type")
        for worker in self._endpoint.get("status", {}).get("workers", ()):
            if worker["pod"] == pod["metadata"]["name"]:
                profile = worker.get("accelerator", "").partition(" ")[0]
        with suppress(SpecError):
            return hardware_named(profile or "cpu", self._config).family
        return None

    async def _examine(self, pod: Object) -> list[Finding]:
        place = f"{pod['metadata']['name']} on {pod['spec'].get('nodeName')}"
        try:
            match self._family(pod):
                case "nvidia":
                    return judge_devices(await self._nvidia(pod, place))
                case "qaic":
                    files = self._endpoint["spec"].get("accelerator", {}).get("devices", ())
                    devices = readings.from_qaic(await self._output(pod, readings.QAIC_DEVICES), files)
                    return judge_devices(Reading(place, devices, ["qaic-util"]))
                case "cpu" if limit := limits(pod, ENGINE_CONTAINER).get("cpu"):
                    stat = await self._output(pod, readings.CPU_STAT)
                    return [judge_cpu(place, limit, readings.throttled_share(stat))]
                case "cpu":
                    return [ok(CHECK, f"{place}: no device, and no CPU limit to throttle it")]
                case other:
                    return [unknown(CHECK, f"{place}: doctor cannot read {other or 'these'} devices")]
        except RoundhouseError as error:
            return [unknown(CHECK, f"{place}: {error}")]

    async def _nvidia(self, pod: Object, place: str) -> Reading:
        devices, sources, failures, links = [], [], [], {}
        try:
            table, processes = await self._output(pod, readings.SMI_DEVICES), ""
            with suppress(RoundhouseError):
                processes = await self._output(pod, readings.SMI_PROCESSES)
            devices = readings.from_smi(table, processes)
            sources.append("nvidia-smi")
            if len(devices) > 1:
                links = readings.links_of(await self._output(pod, readings.SMI_LINKS))
        except RoundhouseError as error:
            failures.append(f"nvidia-smi: {error}")
        try:
            namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
            uuids, at_rest = [each.uuid for each in devices], readings.is_at_rest(pod, time.time())
            more = readings.from_dcgm(await self._dcgm(pod), namespace, name, uuids, at_rest=at_rest)
            if not more:
                raise RoundhouseError("it gives this pod no GPU; set its DCGM_EXPORTER_KUBERNETES=true")
            devices = readings.merged(devices, more)
            sources.append("DCGM")
        except RoundhouseError as error:
            failures.append(f"the DCGM exporter: {error}")
        return Reading(place, devices, sources, links, failures)

    async def _dcgm(self, pod: Object) -> str:
        for other in await self._reader.items(POD, fieldSelector=f"spec.nodeName={pod['spec']['nodeName']}"):
            labels = other["metadata"].get("labels", {})
            names = (labels.get(key, "") for key in ("app", "app.kubernetes.io/name"))
            if _is_running(other) and any(name.endswith("dcgm-exporter") for name in names):
                port = _port(other, lambda name: name.endswith("metrics")) or _DCGM_PORT
                return await self._reader.proxied_metrics(other, port)
        raise RoundhouseError("none runs on that node")

    async def _output(self, pod: Object, command: Sequence[str]) -> str:
        ran = await self._reader.run(pod, command)
        if ran.code:
            said = excerpt(redact((ran.errors or ran.output)[:2000]))
            raise RoundhouseError(f"{command[0]} exited with {ran.code}: {said}")
        return ran.output


def _is_running(pod: Object) -> bool:
    """Not readiness: the gateway uses a pod that has just woken before the kubelet says so."""
    return is_live(pod) and pod.get("status", {}).get("phase") == "Running"


def _port(pod: Object, is_wanted: Callable[[str], bool]) -> int | None:
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", ()))
    return next((int(port["containerPort"]) for port in ports if is_wanted(port.get("name", ""))), None)
