"""What doctor makes of the install, nodes, policies and endpoints."""

import copy

import pytest

from roundhouse.api.crd import definitions
from roundhouse.api.pods import moment
from roundhouse.cli.commands.doctor import devices, endpoints, install, policies
from roundhouse.cli.commands.doctor.findings import text_of, warning
from tests.support.doctor.samples import engine_pod, node, running, served

GPU = "nvidia.com/gpu"
LAB = {"lab": {"kubernetes.io/metadata.name": "lab", "team": "ml"}}
NFD = "feature.node.kubernetes.io"


def test_missing_and_outdated_crds():
    ours = definitions()
    found = install.judge_served(ours, {"resources": [{"name": "inferenceendpoints"}]})
    assert (found.state, "AcceleratorPool" in found.message) == ("broken", True)
    assert install.judge_schema(ours[0], ours[0]) == []
    old = copy.deepcopy(ours[0])
    spec = old["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    del spec["routing"], spec["workers"]["items"]["properties"]["pods"]
    (found,) = install.judge_schema(ours[0], old)
    assert set(found.message.partition("lacks ")[2].split(", ")) == {"spec.routing", "spec.workers.pods"}


def test_a_lease_that_moves_is_alive_whatever_the_clock():
    def lease(second, holder="operator-1"):
        renewed = f"2026-01-01T00:00:{second:02}.000000Z"
        return {"spec": {"holderIdentity": holder, "renewTime": renewed, "leaseDurationSeconds": 15}}

    def state(earlier, later, offset):
        return install.judge_lease(earlier, later, moment("2026-01-01T00:00:00Z") + offset, "home").state

    assert state(lease(0), lease(0), 10) == "ok"
    for skew in (-600, 600):
        assert state(lease(0), lease(4), skew) == "ok"
        assert state(lease(0), lease(0), skew) == "broken"
    assert state(lease(0), lease(0, holder=""), 1) == state(None, None, 1) == "broken"


def test_gateways():
    well = {"metadata": {"name": "a"}, "status": running()}
    waiting = {"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]}
    stuck = {"metadata": {"name": "b"}, "status": waiting}
    judged = [install.judge_gateways(pods, "home") for pods in ([well], [well, stuck], [stuck], [])]
    assert [each.state for each in judged] == ["ok", "warning", "broken", "broken"]
    assert judged[1].message == "1 of 2 ready in home; b: ImagePullBackOff"


def plugins(*nodes, slices=(), profiles=()):
    return devices.judge_plugins(nodes, devices.offered(nodes, profiles), slices)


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
    (found,) = plugins(node("a", labels, {GPU: "0", "cpu": "8"}))
    assert found.state == ("warning" if vendor else "ok")
    assert not vendor or f"have {vendor} devices offer none: a (" in found.message


def test_a_taint_is_a_sign_and_any_way_of_offering_counts():
    taints = [{"key": GPU, "effect": "NoSchedule"}]
    bare = node("a", taints=taints)
    assert plugins(bare)[0].state == "warning"
    assert "unless through DRA" in plugins(bare, slices=None)[0].message
    for (found,) in (
        plugins(node("a", capacity={GPU: "0", "nvidia.com/mig-1g.5gb": "7"}, taints=taints)),
        plugins(node("a", capacity={"example.com/card": "1"}, taints=taints), profiles={"example.com/card"}),
        plugins(bare, slices=[{"spec": {"driver": "gpu.nvidia.com", "nodeName": "a"}}]),
    ):
        assert found.state == "ok"
    (found,) = plugins(node("a", capacity={GPU: "8"}, allocatable={GPU: "7"}))
    assert (found.state, found.message) == ("warning", f"not every {GPU} is allocatable on a (7 of 8)")


def test_free_devices_leave_out_held_ones_and_closed_nodes():
    nodes = [node(name, capacity={GPU: "4"}, unschedulable=name == "c") for name in "abc"]
    pod, _ = engine_pod("chat", accelerator={"type": "nvidia", "count": 2})
    found = devices.judge_free(GPU, nodes, [pod])
    assert found.message == f"{GPU}: 6 of 12 free on 3 nodes, at most 4 on one; no pod can use those on c"
    assert "pool" in devices.judge_free(GPU, nodes[:1], [pod, pod]).advice[0]


def pair(values=None):
    (one, first), (other, second) = (
        engine_pod(name, address=f"10.0.0.{number}", values=values) for number, name in enumerate("xy", 1)
    )
    return [one, other], first + second


def test_the_trial_asks_an_engine_for_its_health_page():
    pods, rules = pair()
    trial = policies.choose_trial(pods, rules, LAB)
    assert (trial.source, trial.target) == (pods[1], pods[0])
    assert trial.command[-3:] == ["10.0.0.1", "8000", "/health"]
    assert policies.choose_trial(pods[:1], rules, LAB) is None
    assert policies.choose_trial(pods, rules, {}) is None
    assert policies.judge_unguarded(pods, rules) == []


@pytest.mark.parametrize(
    ("peer", "is_admitted"),
    [
        ({"podSelector": {}}, True),
        ({"namespaceSelector": {"matchLabels": {"team": "ml"}}}, True),
        ({"namespaceSelector": {"matchExpressions": [{"key": "x", "operator": "DoesNotExist"}]}}, True),
        (
            {"namespaceSelector": {"matchExpressions": [{"key": "x", "operator": "NotIn", "values": ["a"]}]}},
            True,
        ),
        ({"ipBlock": {"cidr": "10.0.0.0/24"}}, True),
        ({"ipBlock": {"cidr": "fd00::/8"}}, False),
        (
            {"namespaceSelector": {"matchExpressions": [{"key": "team", "operator": "In", "values": ["a"]}]}},
            False,
        ),
        ({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "prometheus"}}}, False),
    ],
)
def test_a_connection_that_a_policy_admits_is_no_test(peer, is_admitted):
    pods, rules = pair({"networkPolicy": {"extraFrom": [peer]}})
    assert (policies.choose_trial(pods, rules, LAB) is None) == is_admitted


@pytest.mark.parametrize("change", ["group", "worker", "hostNetwork", "allowAll"])
def test_what_is_never_a_target(change):
    pods, rules = pair()
    for pod in pods:
        labels = {"group": {"roundhouse.dev/group": "0"}, "worker": {"roundhouse.dev/role": "worker"}}
        pod["metadata"]["labels"] |= labels.get(change, {})
        pod["spec"]["hostNetwork"] = change == "hostNetwork"
    if change == "allowAll":
        rules.append({"metadata": {"namespace": "lab"}, "spec": {"podSelector": {}, "ingress": [{}]}})
    assert policies.choose_trial(pods, rules, LAB) is None


def test_pods_without_a_policy_are_named():
    (found,) = policies.judge_unguarded(*pair({"networkPolicy": {"enabled": False}}))
    assert found.message.startswith("no policy guards lab/x, lab/y")


@pytest.mark.parametrize(
    ("outcome", "state"),
    [
        ((0, "connected\n200\n", ""), "warning"),
        ((124, "", ""), "ok"),
        ((1, "", "bash: connect: Connection refused"), "ok"),
        ((0, "connected\n503\n", ""), None),
        ((124, "connected\n", ""), None),
        ((127, "", "timeout: failed to run command 'bash'"), None),
        ((1, "", "bash: connect: Network is unreachable"), None),
    ],
)
def test_only_a_clear_outcome_is_a_verdict(outcome, state):
    pods, _ = pair()
    found = policies.judge_trial(policies.Trial(*pods), *outcome, pods)
    assert (found and found.state) == state


@pytest.mark.parametrize(
    ("names", "state"),
    [
        ("kube-flannel-ds calico-node", "ok"),
        ("kube-flannel-ds", "warning"),
        ("kindnet", "unknown"),
        ("", "unknown"),
    ],
)
def test_a_plugins_name_is_only_a_guess(names, state):
    sets = [{"metadata": {"name": name}, "status": {"numberReady": 1}} for name in names.split()]
    found = policies.judge_plugin(sets, "one pod", [])
    assert found.state == state
    assert found.message.startswith(("probably", "could not check"))
    assert "one pod" in found.message


def test_an_endpoints_diagnosis():
    crash = ("EngineCrashed", "set options.maxModelLen to 12000 or less")
    edited = served()
    edited["metadata"]["generation"] = 2
    items = [served(), served(phase="Stopped"), edited, served() | {"status": {}}]
    items += [served(phase="Failed", degraded=crash, available=False), served(degraded=("RolledBack", "why"))]
    judged = list(map(endpoints.judge_endpoint, items))
    assert [each.state for each in judged] == ["ok", "ok", "warning", "broken", "broken", "broken"]
    assert judged[4].message == f"chat@lab: {': '.join(crash)}"
    assert "still takes requests" in judged[5].message
    *troubled, rest = endpoints.overview(judged, "in lab")
    assert (troubled, rest.message) == (judged[2:], "2 of 6 endpoints in lab without trouble")


def test_ignored_settings_and_layers_on_the_cpu():
    item = served()
    item["status"]["settings"] = [{"name": "A", "outcome": "unsupported"}, {"name": "B", "outcome": "passed"}]
    item["status"]["layers"] = [{"head": "h", "total": 31, "onCpu": cpu} for cpu in (0, 9)]
    messages = [each.message for each in endpoints.judge_settings(item)]
    assert messages == ["the engine does not take A", "9 of 31 layers are on the CPU of h"]


def test_words_from_the_cluster_stay_text():
    text = text_of(warning("endpoint", "a\x1b[2J\nok b", "c\rd"))
    assert [line.split() for line in text.split("\n")] == [
        ["warning", "endpoint", "a", "[2J", "ok", "b"],
        ["try:", "c", "d"],
    ]
