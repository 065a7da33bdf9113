"""Measures how long the operator takes to reconcile many stopped endpoints.

The peer is `kubectl apply --server-side` of the child objects that the operator would create.
"""

import asyncio
import json
import os
import re
import time
from collections.abc import Sequence
from functools import partial

from benchmarks import dev_cluster
from benchmarks.harness import Figure, Report, Sample, interleaved, ratio
from hack.clients import kubectl
from hack.process import HackError
from hack.settings import NAMESPACE
from roundhouse.api.names import Object
from roundhouse.controller.observe.observer import CHILD_KINDS
from roundhouse.kube.client import Client
from roundhouse.kube.informer import Informer
from roundhouse.kube.kinds import ENDPOINT

_TEMPLATE_NAME = "specimen"
_TIMEOUT_SECONDS = 60
_MIN_SIZE_WITH_TARGET = 1000


async def run(sizes: Sequence[int], rounds: int) -> Report:
    """Compare the operator with kubectl for each number of endpoints in `sizes`."""
    report: Report = []
    seconds_per_endpoint = {}
    async with dev_cluster.roundhouse() as client:
        children = await _template_children(client)
        for size in sorted(sizes):
            spent: list[float] = []
            trials = {
                f"{size} endpoints": partial(_operator_trial, client, size, spent),
                f"kubectl, {size * len(children)} children": partial(_kubectl_trial, children, size),
            }
            ours, peer = await interleaved(trials, rounds)
            cpu = Sample(f"operator's CPU for each of {size}", [1000 * one / size for one in spent], "ms")
            report += [
                ours,
                peer,
                ratio(ours, peer, at_most=1.0 if size >= _MIN_SIZE_WITH_TARGET else None),
                cpu,
            ]
            seconds_per_endpoint[size] = ours.median / size
        report.append(Figure("operator's peak memory in MB", _peak_megabytes(), at_most=200))
    if len(seconds_per_endpoint) > 1:
        smallest, largest = min(sizes), max(sizes)
        growth = seconds_per_endpoint[largest] / seconds_per_endpoint[smallest]
        report.append(Figure(f"time for each of {largest} / for each of {smallest}", growth, at_most=1.25))
    return report


async def _template_children(client: Client) -> list[Object]:
    """Create one endpoint and return its children, cut down to the fields that the operator wrote."""
    async with dev_cluster.namespace() as namespace:
        await _apply_and_settle(client, namespace, [_TEMPLATE_NAME])
        children = []
        for kind in CHILD_KINDS:
            listed = await client.find(kind.path(namespace)) or {}
            for item in listed.get("items", ()):
                (ours,) = (one for one in item["metadata"]["managedFields"] if one["operation"] == "Apply")
                written = _managed_fields(item, ours["fieldsV1"])
                head = {"apiVersion": kind.api_version, "kind": kind.name}
                children.append(written | head | {"metadata": item["metadata"]})
        return children


def _managed_fields(value: Object, fields: Object) -> Object:
    """Return the parts of `value` that `fields`, the `fieldsV1` of a managedFields entry, lists.

    This drops the API server's defaults, which would make kubectl's objects larger than the operator's.
    """
    kept: Object = {}
    for key, item in value.items():
        if (inner := fields.get(f"f:{key}")) is None:
            continue
        if inner and isinstance(item, dict):
            kept[key] = _managed_fields(item, inner)
        elif isinstance(item, list) and (keyed := [name for name in inner if name.startswith("k:")]):
            kept[key] = [
                _managed_fields(entry, inner[name])
                for entry in item
                for name in keyed
                if json.loads(name[2:]).items() <= entry.items()
            ]
        else:
            kept[key] = item
    return kept


async def _operator_trial(client: Client, size: int, cpu_seconds: list[float]) -> float:
    """Return the seconds that `size` new endpoints take to settle.

    The operator's CPU time is appended to `cpu_seconds`.
    """
    async with dev_cluster.namespace() as namespace:
        before = _cpu_seconds()
        seconds = await _apply_and_settle(client, namespace, _names(size))
        cpu_seconds.append(_cpu_seconds() - before)
        return seconds


async def _kubectl_trial(children: list[Object], size: int) -> float:
    """Return the seconds that kubectl takes to apply `size` copies of `children`."""
    async with dev_cluster.namespace() as namespace:
        copies = [
            dev_cluster.unmanaged_copy(child, child["metadata"]["name"], namespace) for child in children
        ]
        template = "\n".join(map(json.dumps, copies))
        text = "\n".join(template.replace(_TEMPLATE_NAME, name) for name in _names(size))
        started = time.perf_counter()
        _apply(text)
        return time.perf_counter() - started


async def _apply_and_settle(client: Client, namespace: str, names: list[str]) -> float:
    """Apply stopped endpoints, and return the seconds until each has a status for its current generation."""
    text = "\n".join(json.dumps(dev_cluster.endpoint(name, namespace, replicas=0)) for name in names)
    waiting, progress = set(names), asyncio.Event()

    def changed(_: Object | None, endpoint: Object | None) -> None:
        if (
            endpoint
            and endpoint.get("status", {}).get("observedGeneration") == endpoint["metadata"]["generation"]
        ):
            waiting.discard(endpoint["metadata"]["name"])
        progress.set()

    endpoints = Informer(client, ENDPOINT, namespaces=[namespace], on_change=changed)
    watching = asyncio.create_task(endpoints.run())
    try:
        await asyncio.wait_for(endpoints.synced.wait(), _TIMEOUT_SECONDS)
        started = time.perf_counter()
        await asyncio.to_thread(_apply, text)
        while waiting:
            progress.clear()
            await asyncio.wait_for(progress.wait(), _TIMEOUT_SECONDS)
        seconds = time.perf_counter() - started
    except TimeoutError:
        message = f"no endpoint has changed for {_TIMEOUT_SECONDS} s, and {len(waiting)} have no status"
        raise HackError(f"{message}: see the operator's log") from None
    finally:
        watching.cancel()
    if wrong := [each["status"] for each in endpoints if each["status"]["phase"] != "Stopped"]:
        raise HackError(f"{len(wrong)} endpoints are not Stopped. One has the status {wrong[0]}")
    return seconds


def _names(size: int) -> list[str]:
    return [f"model-{number}" for number in range(size)]


def _apply(text: str) -> None:
    kubectl("apply", "--server-side", "--filename=-", stdin=text)


def _read_operator_file(file: str) -> str:
    return kubectl("exec", f"--namespace={NAMESPACE}", "deployment/roundhouse-operator", "--", "cat", file)


def _cpu_seconds() -> float:
    """Return the user and system time that the operator has used."""
    user, system = _read_operator_file("/proc/1/stat").rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _peak_megabytes() -> float:
    """Return the most resident memory that the operator has had."""
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", _read_operator_file("/proc/1/status"))
    return int(kibibytes) * 1024 / 1e6
