"""What doctor makes of the nodes' devices."""

import pytest

from roundhouse.cli.commands.doctor.judge import node_devices
from tests.support.doctor.samples import engine_pod, node

GPU = "nvidia.com/gpu"
NFD = "feature.node.kubernetes.io"


def plugins(*nodes, slices=(), profiles=()):
    return node_devices.judge_device_plugins(nodes, node_devices.offered_resources(nodes, profiles), slices)


@pytest.mark.parametrize(
    ("labels", "vendor"),
    [
        ({f"{NFD}/pci-0302_10de.present": "true"}, "NVIDIA"),
        ({f"{NFD}/pci-10de.present": "true"}, "NVIDIA"),
        ({"cloud.google.com/gke-accelerator": "nvidia-l4"}, "NVIDIA"),
        ({f"{NFD}/amd-gpu": "true"}, "AMD"),
        ({f"{NFD}/pci-1da3.present": "true"}, "Gaudi"),
        ({"qualcomm.com/qaic": "true"}, "Qualcomm"),
        ({"nvidia.com/gpu.present": "false", "nvidia.com/gpu": "false"}, None),
        ({f"{NFD}/pci-0280_17cb.present": "true", f"{NFD}/pci-0300_1002.present": "true"}, None),
    ],
)
def test_nodes_that_seem_to_have_devices(labels, vendor):
    (finding,) = plugins(node("a", labels, {GPU: "0", "cpu": "8"}))
    assert finding.state == ("warning" if vendor else "ok")
    assert not vendor or f"have {vendor} devices offer none: a (" in finding.message


def test_a_taint_is_a_hint_and_any_way_of_offering_counts():
    taints = [{"key": GPU, "effect": "NoSchedule"}]
    bare = node("a", taints=taints)
    assert plugins(bare)[0].state == "warning"
    assert "unless through DRA" in plugins(bare, slices=None)[0].message
    for (finding,) in (
        plugins(node("a", capacity={GPU: "0", "nvidia.com/mig-1g.5gb": "7"}, taints=taints)),
        plugins(node("a", capacity={"example.com/card": "1"}, taints=taints), profiles={"example.com/card"}),
        plugins(bare, slices=[{"spec": {"driver": "gpu.nvidia.com", "nodeName": "a"}}]),
    ):
        assert finding.state == "ok"
    (finding,) = plugins(node("a", capacity={GPU: "8"}, allocatable={GPU: "7"}))
    assert (finding.state, finding.message) == ("warning", f"not every {GPU} is allocatable on a (7 of 8)")


def test_free_devices_leave_out_held_ones_and_closed_nodes():
    nodes = [node(name, capacity={GPU: "4"}, unschedulable=name == "c") for name in "abc"]
    pod, _ = engine_pod("chat", accelerator={"type": "nvidia", "count": 2})
    finding = node_devices.judge_free_devices(GPU, nodes, [pod])
    assert finding.message == f"{GPU}: 6 of 12 free on 3 nodes, at most 4 on one; no pod can use those on c"
    assert "pool" in node_devices.judge_free_devices(GPU, nodes[:1], [pod, pod]).advice[0]
