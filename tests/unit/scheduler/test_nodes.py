import pytest

from roundhouse.scheduler.inputs import Node
from roundhouse.scheduler.nodes import (
    devices_held,
    nodes_offering,
    slim_node,
    slim_pod,
    slim_volume,
    usable_nodes,
)

GPU = "nvidia.com/gpu"


def node(name, labels=None, devices="2", healthy=None, ready="True", beat="1", **spec):
    status = {
        "capacity": {GPU: devices, "cpu": "8"},
        "allocatable": {GPU: healthy or devices, "cpu": "7900m"},
        "conditions": [{"type": "Ready", "status": ready, "lastHeartbeatTime": beat}],
        "images": [{"names": [beat]}],
    }
    return slim_node({"metadata": {"name": name, "labels": labels or {}}, "spec": spec, "status": status})


def container(devices, **fields):
    return {"resources": {"limits": {GPU: devices, "memory": "1Gi"}}} | fields


def pod(*containers, phase="Running", **spec):
    return {
        "metadata": {"name": "p"},
        "spec": {"containers": list(containers)} | spec,
        "status": {"phase": phase},
    }


def taint(key, effect="NoSchedule"):
    return {"key": key, "value": "yes", "effect": effect}


SIDECAR = container("1", restartPolicy="Always")


@pytest.mark.parametrize(
    ("whole", "devices"),
    [
        (pod(container("1"), container(2), {}), 3),
        (pod(container("1k")), 1000),
        (pod(container("1Ki"), container("1e3"), container("500m")), 2025),
        (pod(container("1"), initContainers=[container("2"), container("3")]), 3),
        (pod(container("1"), initContainers=[SIDECAR]), 2),
        (pod(container("1"), initContainers=[SIDECAR, container("3")]), 4),
        (pod(container("1"), initContainers=[container("3"), SIDECAR]), 3),
        (pod(container("1"), phase="Failed"), 0),
        (pod(container("1"), phase="Succeeded"), 0),
    ],
)
def test_devices_are_summed_as_the_scheduler_does(whole, devices):
    assert devices_held(whole, GPU) == devices_held(slim_pod(whole), GPU) == devices


def test_slim_objects_drop_what_does_not_matter():
    assert node("a", beat="1") == node("a", beat="2")
    assert slim_pod(pod({}, nodeName="a")) == {"metadata": {"name": "p"}}


def test_a_pools_nodes():
    team = {"team": "lab"}
    nodes = [
        node("a", team, healthy="1"),
        node("cordoned", team, unschedulable=True),
        node("cpu", team, devices="0"),
        node("full-disk", team, taints=[taint("node.kubernetes.io/disk-pressure")]),
        node("lost", team, ready="Unknown"),
        node("other-team"),
        node("plugin-restarting", team, healthy="0"),
    ]
    foreign = [slim_pod(pod(container("1"), nodeName="a")), slim_pod(pod(container("1"), phase="Pending"))]
    closed = [Node(name, 2, is_open=False) for name in ("cordoned", "full-disk", "lost", "plugin-restarting")]
    assert nodes_offering(team, GPU, nodes, foreign) == [Node("a", 1, foreign_devices=1), *closed]


def required(*terms):
    selector = {"nodeSelectorTerms": list(terms)}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}}


def term(operator, *values, key="size", kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ({}, "abc"),
        ({"nodeSelector": {"size": "1"}}, "a"),
        (required(term("In", "1", "2")), "ab"),
        (required(term("NotIn", "1")), "bc"),
        (required(term("Exists")), "ab"),
        (required(term("Gt", "1"), term("DoesNotExist")), "bc"),
        (required(term("Lt", "2")), "a"),
        (required(term("Gt", "large")), ""),
        (required(term("Exists") | term("In", "b", key="metadata.name", kind="matchFields")), "b"),
        (required({}), ""),
        ({"tolerations": [{"operator": "Exists"}]}, "abcd"),
        ({"tolerations": [{"key": "reserved", "value": "yes"}]}, "abcd"),
        ({"tolerations": [{"key": "reserved", "value": "no"}]}, "abc"),
        ({"tolerations": [{"key": "reserved", "operator": "Exists", "effect": "NoExecute"}]}, "abc"),
        ({"volumes": [{"persistentVolumeClaim": {"claimName": "cache"}}]}, "b"),
        ({"volumes": [{"persistentVolumeClaim": {"claimName": "unbound"}}, {"emptyDir": {}}]}, "abc"),
    ],
)
def test_the_nodes_that_a_pod_can_use(spec, names):
    nodes = [
        node("a", {"size": "1"}, taints=[taint("node.kubernetes.io/unreachable", "NoExecute")]),
        node("b", {"size": "2"}, taints=[taint("spot", "PreferNoSchedule")]),
        node("c"),
        node("d", taints=[taint("reserved")]),
    ]
    local = {
        "claimRef": {"name": "cache"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term("In", "2")]}},
    }
    volumes = [slim_volume({"metadata": {"name": "v"}, "spec": each}) for each in (local, {})]
    assert usable_nodes(spec, nodes, volumes) == frozenset(names)
