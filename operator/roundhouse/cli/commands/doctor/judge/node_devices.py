"""Compares the devices that nodes offer with those that they seem to have, and counts free devices.

A node offers devices through a device plugin, or through Kubernetes' Dynamic Resource Allocation (DRA).
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from roundhouse.api.config import Family
from roundhouse.api.names import Object
from roundhouse.cli.commands.doctor.findings import (
    Check,
    Finding,
    FindingState,
    ok,
    pluralize,
    short_list,
    warning,
)
from roundhouse.scheduler.nodes import nodes_offering

_NFD = r"feature\.node\.kubernetes\.io/"  # the prefix of Node Feature Discovery's labels


@dataclass(frozen=True)
class Vendor:
    """A maker of accelerators, and the signs by which its devices are recognized on a node."""

    title: str
    family: Family
    domain: str
    """The domain in the names of the vendor's resources, labels and DRA drivers."""
    hint_pattern: str
    """Matches a label or taint, as KEY=VALUE, that a node with these devices has even without a plugin."""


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


def find_vendor(name: str) -> Vendor | None:
    """Return the vendor of a resource such as nvidia.com/gpu, or of a DRA driver such as gpu.nvidia.com."""
    domain = f".{name.partition('/')[0]}"
    return next((vendor for vendor in VENDORS if domain.endswith(f".{vendor.domain}")), None)


def offered_resources(nodes: Sequence[Object], profile_resources: Collection[str]) -> list[str]:
    """Return the names of the device resources, such as nvidia.com/gpu, that at least one node has.

    A resource counts as a device if its vendor is known, or if it is among `profile_resources`, which are the
    resources that the accelerator profiles name.
    """
    names = {name for node in nodes for name in node.get("status", {}).get("capacity", ())}
    device_resources = [name for name in sorted(names) if find_vendor(name) or name in profile_resources]
    # The empty arguments mean that no node selector applies, and that no pods are counted.
    return [name for name in device_resources if nodes_offering({}, name, nodes, ())]


def judge_device_plugins(
    nodes: Sequence[Object], resources: Sequence[str], slices: Sequence[Object] | None
) -> list[Finding]:
    """Warn of nodes whose devices are not offered or not allocatable. Otherwise say what the nodes offer.

    `resources` are the names of the nodes' device resources, such as nvidia.com/gpu. `slices` are DRA's
    ResourceSlices, or None if they could not be read.
    """
    if warnings := [*_unoffered_devices(nodes, resources, slices), *_unallocatable_devices(nodes, resources)]:
        return warnings
    drivers = sorted({f"{resource_slice['spec']['driver']} (DRA)" for resource_slice in slices or ()})
    if resources or drivers:
        return [ok(Check.DEVICE_PLUGINS, f"nodes offer {short_list([*resources, *drivers])}")]
    return [ok(Check.DEVICE_PLUGINS, "no node offers devices, or has a label or taint that suggests any")]


def _unoffered_devices(
    nodes: Sequence[Object], resources: Sequence[str], slices: Sequence[Object] | None
) -> Iterator[Finding]:
    """Yield a warning for each vendor whose devices some nodes seem to have, but do not offer.

    `slices` are DRA's ResourceSlices, or None if they could not be read.
    """
    caveat = ", unless through DRA, whose slices could not be read" if slices is None else ""
    for vendor in VENDORS:
        offering = _nodes_offering(vendor, nodes, resources, slices or ())
        suspects = [
            f"{node['metadata']['name']} ({hint})"
            for node in nodes
            if node["metadata"]["name"] not in offering and (hint := _device_hint(node, vendor))
        ]
        if suspects:
            yield warning(
                Check.DEVICE_PLUGINS,
                f"nodes that seem to have {vendor.title} devices offer none{caveat}: {short_list(suspects)}",
                f"install {vendor.title}'s driver and device plugin, or see why its pod there is not ready",
            )


def _nodes_offering(
    vendor: Vendor, nodes: Sequence[Object], resources: Sequence[str], slices: Sequence[Object]
) -> set[str]:
    """Return the names of the nodes that offer the vendor's devices, through a device plugin or DRA."""
    # A resource without a known vendor comes from a profile, and may be this vendor's under another name.
    vendor_resources = [name for name in resources if find_vendor(name) in (vendor, None)]
    by_plugin = {node.name for name in vendor_resources for node in nodes_offering({}, name, nodes, ())}
    slice_specs = [resource_slice["spec"] for resource_slice in slices]
    by_dra = {spec.get("nodeName") for spec in slice_specs if find_vendor(spec["driver"]) is vendor}
    return by_plugin | by_dra


def _device_hint(node: Object, vendor: Vendor) -> str | None:
    """Return the first label or taint, as KEY=VALUE, which suggests that the node has the vendor's cards."""
    pairs = [*node["metadata"].get("labels", {}).items()]
    pairs += [(taint["key"], taint.get("value", "")) for taint in node.get("spec", {}).get("taints") or ()]
    texts = (f"{key}={value}" for key, value in pairs if value != "false")
    return next((text for text in texts if re.fullmatch(vendor.hint_pattern, text)), None)


def _unallocatable_devices(nodes: Sequence[Object], resources: Sequence[str]) -> Iterator[Finding]:
    """Yield a warning for each resource whose allocatable count differs from its capacity on some node."""
    for resource in resources:
        short_nodes = []
        for node in nodes:
            status = node.get("status", {})
            capacity = status.get("capacity", {}).get(resource, "0")
            allocatable = status.get("allocatable", {}).get(resource, "0")
            if allocatable != capacity:
                short_nodes.append(f"{node['metadata']['name']} ({allocatable} of {capacity})")
        if short_nodes:
            yield warning(
                Check.DEVICE_PLUGINS,
                f"not every {resource} is allocatable on {short_list(short_nodes)}",
                "read the device plugin's log there: it has stopped, or found a device unhealthy",
            )


def judge_free_devices(resource: str, nodes: Sequence[Object], pods: Sequence[Object]) -> Finding:
    """Report how many devices of the resource are free. Warns if no node with such devices takes new pods.

    A device is free if none of the `pods` holds it and its node is open, which means that the node takes new
    pods.
    """
    # The empty selector matches all nodes, and `foreign_devices` counts the devices that `pods` hold.
    device_nodes = nodes_offering({}, resource, nodes, pods)
    free_by_open_node = [max(node.devices - node.foreign_devices, 0) for node in device_nodes if node.is_open]
    total = sum(node.devices for node in device_nodes)
    free = sum(free_by_open_node)
    max_on_one_node = max(free_by_open_node, default=0)
    message = f"{resource}: {free} of {total} free on {pluralize(len(device_nodes), 'node')}"
    if max_on_one_node < free:
        message += f", at most {max_on_one_node} on one"
    if closed := [node.name for node in device_nodes if not node.is_open]:
        message += f"; no pod can use those on {short_list(closed)}"
    state = FindingState.OK if free_by_open_node else FindingState.WARNING
    advice = [] if free else ["to run more models, let them take turns in a pool, or set scaling.idleTimeout"]
    data = {"resource": resource, "devices": total, "free": free, "mostOnOneNode": max_on_one_node}
    return Finding(Check.FREE_DEVICES, state, message, advice, data)
