"""Judges what nodes offer against what they seem to have, and counts free devices."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from roundhouse.api.config import Family
from roundhouse.api.names import Object
from roundhouse.cli.commands.doctor.findings import Finding, State, counted, listed, ok, warning
from roundhouse.scheduler.nodes import nodes_of

_NFD = r"feature\.node\.kubernetes\.io/"


@dataclass(frozen=True)
class Vendor:
    title: str
    family: Family
    domain: str
    """Of its resources, labels and DRA drivers."""
    signs: str
    """Matches a label or taint, as KEY=VALUE, that nodes with its devices get from something else."""


VENDORS = (
    Vendor(
        "NVIDIA",
        "nvidia",
        "nvidia.com",
        rf"{_NFD}pci-(030[02]_)?10de(_\w+)?\.present=true|nvidia\.com/gpu(\.present=true|\.product=.+|=.*)"
        r"|(cloud\.google\.com/gke-|k8s\.amazonaws\.com/)accelerator=nvidia.*",
    ),
    # AMD's and Qualcomm's PCI ids alone would also match built-in graphics and Wi-Fi.
    Vendor("AMD", "amd", "amd.com", rf"{_NFD}amd-gpu=true|amd\.com/gpu(\.[\w.-]+)?=.*"),
    Vendor("Gaudi", "gaudi", "habana.ai", rf"{_NFD}pci-(\w+_)?1da3(_\w+)?\.present=true|habana\.ai/gaudi=.*"),
    Vendor("Qualcomm", "qaic", "qualcomm.com", rf"{_NFD}pci-1200_17cb\.present=true|qualcomm\.com/qaic=.*"),
)


def vendor_of(name: str) -> Vendor | None:
    """Of a resource or a DRA driver."""
    domain = f".{name.partition('/')[0]}"
    return next((vendor for vendor in VENDORS if domain.endswith(f".{vendor.domain}")), None)


def offered(nodes: Sequence[Object], of_profiles: Collection[str]) -> list[str]:
    names = {name for node in nodes for name in node.get("status", {}).get("capacity", ())}
    return sorted(
        name for name in names if (vendor_of(name) or name in of_profiles) and nodes_of({}, name, nodes, ())
    )


def judge_plugins(
    nodes: Sequence[Object], resources: Sequence[str], slices: Sequence[Object] | None
) -> list[Finding]:
    """`slices` are DRA's ResourceSlices, or None if they could not be read."""
    found = [*_silent(nodes, resources, slices), *_unhealthy(nodes, resources)]
    ways = [*resources, *sorted({f"{each['spec']['driver']} (DRA)" for each in slices or ()})]
    if found or ways:
        return found or [ok("device-plugins", f"nodes offer {listed(ways)}")]
    return [ok("device-plugins", "no node offers devices, or has a label or taint that suggests any")]


def _silent(
    nodes: Sequence[Object], resources: Sequence[str], slices: Sequence[Object] | None
) -> Iterator[Finding]:
    for vendor in VENDORS:
        # A resource of no known vendor is a profile's, and may be this one's under another name.
        own = [name for name in resources if vendor_of(name) in (vendor, None)]
        offering = {node.name for name in own for node in nodes_of({}, name, nodes, ())}
        specs = [each["spec"] for each in slices or ()]
        offering |= {spec.get("nodeName") for spec in specs if vendor_of(spec["driver"]) is vendor}
        silent = [
            f"{node['metadata']['name']} ({sign})"
            for node in nodes
            if node["metadata"]["name"] not in offering and (sign := _sign(node, vendor))
        ]
        if silent:
            doubt = "" if slices is not None else ", unless through DRA, whose slices could not be read"
            yield warning(
                "device-plugins",
                f"nodes that seem to have {vendor.title} devices offer none{doubt}: {listed(silent)}",
                f"install {vendor.title}'s driver and device plugin, or see why its pod there is not ready",
            )


def _sign(node: Object, vendor: Vendor) -> str | None:
    pairs = [*node["metadata"].get("labels", {}).items()]
    pairs += [(taint["key"], taint.get("value", "")) for taint in node.get("spec", {}).get("taints") or ()]
    signs = (f"{key}={value}" for key, value in pairs if value != "false")
    return next((sign for sign in signs if re.fullmatch(vendor.signs, sign)), None)


def _unhealthy(nodes: Sequence[Object], resources: Sequence[str]) -> Iterator[Finding]:
    for name in resources:
        short = [
            f"{node['metadata']['name']} ({healthy} of {present})"
            for node in nodes
            if (present := node.get("status", {}).get("capacity", {}).get(name, "0"))
            != (healthy := node.get("status", {}).get("allocatable", {}).get(name, "0"))
        ]
        if short:
            yield warning(
                "device-plugins",
                f"not every {name} is allocatable on {listed(short)}",
                "read the device plugin's log there: it has stopped, or found a device unhealthy",
            )


def judge_free(resource: str, nodes: Sequence[Object], pods: Sequence[Object]) -> Finding:
    having = nodes_of({}, resource, nodes, pods)
    free = {node.name: max(node.devices - node.foreign, 0) for node in having if node.is_open}
    total, most = sum(node.devices for node in having), max(free.values(), default=0)
    message = f"{resource}: {sum(free.values())} of {total} free on {counted(len(having), 'node')}"
    if most < sum(free.values()):
        message += f", at most {most} on one"
    if closed := [node.name for node in having if not node.is_open]:
        message += f"; no pod can use those on {listed(closed)}"
    data = {"resource": resource, "devices": total, "free": sum(free.values()), "mostOnOneNode": most}
    advice = [] if most else ["to run more models, let them take turns in a pool, or set scaling.idleTimeout"]
    return Finding("free-devices", State.OK if free else State.WARNING, message, advice, data)
