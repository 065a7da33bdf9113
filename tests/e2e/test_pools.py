"""More models than devices, on the real scheduler."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from hack import models
from hack.clients import apply, get, kubectl
from hack.process import HackError, wait_until
from hack.settings import NAMESPACE, NODE
from roundhouse.api.names import API_VERSION
from roundhouse.kube import kinds
from roundhouse.scheduler.withdrawal import NO_CAPACITY_GRACE_SECONDS
from tests.support.cluster.api import read
from tests.support.cluster.namespace import SMOL
from tests.support.cluster.operator import leader, metric
from tests.support.cluster.pod_watch import GPU, PodHistory
from tests.support.cluster.sources import WEB, start_web
from tests.support.kube.pods import condition, role_of

CAPITALS = {"france": "Paris", "italy": "Rome", "japan": "Tokyo", "spain": "Madrid"}


class Pool:
    def __init__(self, space, client):
        self.space, self.client, self.name = space, client, space.name

    def apply(self, **spec):
        spec = {"accelerator": {"type": "nvidia"}, "namespaces": [self.name], "minResidency": "1s"} | spec
        head = {"apiVersion": API_VERSION, "kind": "AcceleratorPool", "metadata": {"name": self.name}}
        apply(head | {"spec": spec})

    def add(self, country, membership=None, **changes):
        """Each member has its own question in its template, so that its answer tells which one it is."""
        template = (
            f"<|im_start|>user\nWhat is the capital of {country.title()}?<|im_end|>\n<|im_start|>assistant\n"
            "{# {{ messages }} #}"
        )
        options = SMOL["options"] | {"chatTemplate": template}
        pool = {"name": self.name} | (membership or {})
        self.space.apply(country, **SMOL | {"options": options, "pool": pool} | changes)

    def serve(self, country, membership=None, **changes):
        self.add(country, membership, **changes)
        self.space.wait_ready(country)

    def ask(self, country, **options):
        assert CAPITALS[country] in self.space.ask(self.client, country, **options)

    @property
    def status(self):
        return read(kinds.POOL, name=self.name).get("status", {})

    def listed(self, field):
        return sorted(each["endpoint"].partition("@")[0] for each in self.status.get(field, ()))

    def evictions(self, country):
        return [each["message"] for each in self.space.events(country) if each["reason"] == "Evicted"]


@pytest.fixture
def pool(space, client):
    yield Pool(space, client)
    kubectl("delete", "acceleratorpool", space.name, "--ignore-not-found")


@pytest.mark.parametrize(
    "eviction", ["LeastRecentlyUsed", pytest.param("RoundRobin", marks=pytest.mark.slow)]
)
def test_four_models_share_two_devices(space, pool, gpus, eviction):
    gpus(2)
    pool.apply(eviction=eviction)
    with PodHistory(space.name) as history:
        for country in CAPITALS:
            pool.add(country)
        for country in CAPITALS:
            space.wait_ready(country)
        assert sorted(space.status(each)["phase"] for each in CAPITALS) == ["Ready"] * 2 + ["Sleeping"] * 2

        wanted = [*CAPITALS] * 6
        random.Random(5).shuffle(wanted)
        with ThreadPoolExecutor(12) as threads:
            list(threads.map(pool.ask, wanted))
    assert history.most_devices() == 2

    evictions = [(victim, message) for victim in CAPITALS for message in pool.evictions(victim)]
    assert len(evictions) >= 2
    for victim, message in evictions:
        assert any(f"{other}@{space.name}" in message for other in CAPITALS.keys() - {victim})
    assert metric(leader(), "roundhouse_pool_evictions_total", {"pool": pool.name}) == len(evictions)
    assert metric(leader(), "roundhouse_pool_devices_used", {"pool": pool.name}) == 2
    row = kubectl("get", "acceleratorpool", pool.name, "--no-headers")
    assert all(holder in row for holder in pool.listed("holders"))


def test_a_huge_unrelated_pod_does_not_disturb_the_operator(space, pool, gpus):
    """The API server writes each `<` as six bytes, so every event of this pod is a line of 6 MB."""

    def operator_run():
        name = leader()
        return name, read(kinds.POD, NAMESPACE, name)["status"]["containerStatuses"][0]["restartCount"]

    def wait_for_capacity(devices):
        wait_until(lambda: pool.status.get("capacity") == devices, f"a capacity of {devices}", 30)

    gpus(2)
    pool.apply()
    wait_for_capacity(2)
    before = operator_run()

    # The pod takes a device, so the pool's capacity shows that its events were read. It never starts.
    env = [{"name": f"V{number}", "value": "<" * 100_000} for number in range(10)]
    container = {"name": "huge", "image": "absent", "imagePullPolicy": "Never", "env": env}
    spec = {"containers": [container | {"resources": {"limits": {GPU: "1"}}}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "huge"}, "spec": spec}
    space.enforce("baseline")
    # Without --raw, kubectl would escape each `<` too, and the request would be too large.
    kubectl("create", f"--raw={kinds.POD.path(space.name)}", "--filename=-", stdin=json.dumps(pod))
    wait_for_capacity(1)
    space.kubectl("delete", "pod", "huge", "--force", "--grace-period=0")
    wait_for_capacity(2)
    assert operator_run() == before


@pytest.mark.heavy
def test_a_member_that_crashes_fails_its_waiters_and_evicts_once(space, pool, gpus):
    gpus(1)
    pool.apply()
    pool.serve("france")
    pool.serve("italy", model="pvc://models/missing.gguf")
    assert space.wait_for("italy", "Ready", True, "NeverStarted")

    with PodHistory(space.name) as history:
        with pytest.raises(openai.InternalServerError, match=r"missing\.gguf"):
            pool.ask("italy", timeout=60)
        wait_until(lambda: not pool.listed("holders"), "its device to be freed", 30)
        pool.ask("france")
        for _ in range(10):
            with pytest.raises(openai.InternalServerError, match=r"missing\.gguf"):
                pool.ask("italy", timeout=10)
        pool.ask("france")
    assert (len(history.pods_of("italy")), len(pool.evictions("france"))) == (1, 1)
    assert space.status("italy")["phase"] == "Failed"

    pool.serve("italy")
    pool.ask("italy")


def test_withdrawn_devices_evict_their_holder_until_they_return(space, pool, gpus):
    gpus(1)
    pool.apply()
    pool.serve("france")
    gpus(0)
    wait_until(lambda: not space.pods("france"), "the holder to be evicted", NO_CAPACITY_GRACE_SECONDS + 30)
    status = pool.status
    ready = condition({"status": status}, "Ready")
    assert (status["capacity"], ready["status"], ready["reason"]) == (0, "False", "NoDevices")
    wait_until(
        lambda: any("too few" in each for each in pool.evictions("france")), "the eviction's Event", 10
    )

    gpus(1)
    wait_until(lambda: pool.status["capacity"] == 1, "the device to count again", 20)
    space.wait_for("france", "Degraded", False)
    pool.ask("france")


@pytest.mark.slow
def test_a_client_that_gives_up_evicts_nobody(space, pool, gpus):
    gpus(1)
    pool.apply(minResidency="15s")
    pool.serve("france")
    resident_until = time.monotonic() + 15
    pool.serve("italy")
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(pool.ask, "italy", timeout=4)
        assert "france@" in space.wait_for("italy", "Ready", False, "WaitingForDevices")["message"]
        assert (space.status("italy")["phase"], pool.listed("waiters")) == ("Waiting", ["italy"])
        with pytest.raises(openai.APITimeoutError):
            asking.result()
    space.wait_for("italy", "Ready", True, "NeverStarted")
    time.sleep(max(resident_until + 2 - time.monotonic(), 0))
    assert (pool.listed("holders"), pool.listed("waiters"), pool.evictions("france")) == (["france"], [], [])


@pytest.mark.slow
def test_pinned_and_foreign_devices_are_left_alone_and_a_large_member_takes_the_rest(space, pool, gpus):
    gpus(4)
    space.serve("outsider", accelerator={"type": "nvidia"})
    pool.apply(allowPinned=True)
    pool.serve("france", {"pinned": True})
    pool.serve("italy")
    pool.serve("japan")
    pool.serve("spain", accelerator={"type": "nvidia", "count": 2})
    assert pool.status["capacity"] == 3

    pool.ask("spain")
    assert pool.listed("holders") == ["france", "spain"]
    assert space.status("outsider")["phase"] == "Ready"

    pool.add("peru", accelerator={"type": "nvidia", "count": 5})
    space.wait_for("peru", "Degraded", True, "NeverFits")
    with pytest.raises(openai.InternalServerError, match="NeverFits"):
        space.ask(pool.client, "peru", timeout=10)


@pytest.mark.slow
def test_engines_of_two_kinds_take_turns(space, client, pool, gpus):
    gpus(1)
    pool.apply()
    pool.serve("france")
    space.apply("other", engine="ollama", model=f"pvc://models/{models.GGUF}", pool={"name": pool.name})
    space.wait_ready("other")
    assert "Paris" in space.ask(client, "other")
    pool.ask("france")


@pytest.mark.slow
def test_joining_leaving_and_a_pool_that_is_made_again(space, pool, gpus):
    gpus(1)
    space.serve("france", accelerator={"type": "nvidia"})
    before = space.pod_ids("france")
    pool.add("france")
    space.wait_for("france", "Configured", False, "PoolNotFound")
    pool.apply(namespaces=["another"])
    assert space.name in space.wait_for("france", "Configured", False, "PoolRefused")["message"]
    assert space.pod_ids("france") == before

    pool.apply()
    space.wait_for("france", "Ready", True, "Serving")
    member = space.pod_ids("france")
    kubectl("delete", "acceleratorpool", pool.name)
    space.wait_for("france", "Configured", False, "PoolNotFound")
    pool.apply()
    space.wait_for("france", "Ready", True, "Serving")
    assert (pool.listed("holders"), space.pod_ids("france")) == (["france"], member)

    space.serve("france", accelerator={"type": "nvidia"})
    wait_until(lambda: not pool.listed("holders"), "its grant to end", 30)


@pytest.mark.slow
def test_an_elastic_pool_leaves_a_pod_for_the_node_autoscaler(space, pool, gpus):
    pool.apply(elastic=True, capacity=1)
    pool.add("france")
    space.wait_for("france", "Ready", False, "InsufficientDevices")
    (pod,) = space.pods("france")
    assert not pod["spec"].get("schedulingGates")
    assert "affinity" not in pod["spec"]
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(pool.ask, "france")
        gpus(1)
        asking.result()


@pytest.mark.disruptive
def test_a_pod_goes_to_the_node_that_was_granted(space, pool, gpus):
    """The second node has no kubelet. It is emptier, so the scheduler alone would choose it."""
    gpus(1)
    offer = {GPU: "2", "cpu": "64", "memory": "64Gi", "pods": "10"}
    status = {"capacity": offer, "allocatable": offer, "conditions": [{"type": "Ready", "status": "True"}]}
    apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "spare"}, "status": status})
    try:
        kubectl("taint", "node", "spare", "node.kubernetes.io/not-ready:NoSchedule-")
    except HackError:  # the node controller was quicker
        assert not get("node", "spare")["spec"].get("taints")
    try:
        pool.apply()
        wait_until(lambda: pool.status.get("capacity") == 3, "both nodes to count", 20)
        pool.serve("france")
        pool.add("italy", accelerator={"type": "nvidia", "count": 2})
        wait_until(lambda: any(pod["spec"].get("nodeName") for pod in space.pods("italy")), "a node", 20)
        nodes = [pod["spec"]["nodeName"] for each in ("france", "italy") for pod in space.pods(each)]
        assert nodes == [NODE, "spare"]
    finally:
        kubectl("delete", "node", "spare")


@pytest.mark.slow
def test_a_member_moves_on_when_the_scheduler_refuses_its_pod(space, pool, gpus):
    gpus(1)
    pool.apply()
    pool.serve("france")
    pool.serve("italy", resources={"requests": {"cpu": "1000"}}, scaling={"wakeTimeout": "50s"})
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(pool.ask, "italy")
        space.wait_for("italy", "Ready", False, "Unschedulable")
        pool.ask("france")
        with pytest.raises(openai.InternalServerError):
            asking.result()
    assert len(pool.evictions("france")) == 1


@pytest.mark.slow
def test_members_swap_under_a_quota_and_one_that_it_never_admits_evicts_once(space, pool, gpus):
    gpus(1)
    space.create("ResourceQuota", "q", spec={"hard": {f"requests.{GPU}": "1", "requests.hugepages-2Mi": "0"}})
    pool.apply()
    pool.serve("france")
    pool.serve("italy")
    pool.ask("italy", timeout=60)
    pool.ask("france", timeout=60)

    pool.serve("japan", resources={"limits": {"hugepages-2Mi": "2Mi", "memory": "1Gi"}})
    for _ in range(3):
        with pytest.raises(openai.InternalServerError, match="QuotaExceeded"):
            pool.ask("japan", timeout=60)
        pool.ask("france", timeout=60)
    assert sum("japan@" in message for message in pool.evictions("france")) == 1


@pytest.mark.slow
def test_a_policy_that_keeps_one_members_pod_gated_stalls_no_other(space, pool, gpus, request):
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": space.name}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}
    check = {"expression": "!object.metadata.name.startsWith('france')", "message": "frozen"}
    rules = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    binding = {"policyName": space.name, "validationActions": ["Deny"]}
    for kind, spec in (("ValidatingAdmissionPolicy", rules), ("ValidatingAdmissionPolicyBinding", binding)):
        apply(head | {"kind": kind, "spec": spec})
        request.addfinalizer(lambda kind=kind: kubectl("delete", kind, space.name, "--ignore-not-found"))
    time.sleep(2)  # the API server reads policies once a second
    gpus(2)
    pool.apply()
    pool.add("france")
    pool.serve("italy")
    assert "frozen" in space.wait_for("france", "Ready", False, "WaitingForDevices")["message"]
    kubectl("delete", "ValidatingAdmissionPolicyBinding", space.name)
    pool.ask("france")


@pytest.mark.heavy
def test_a_member_downloads_without_a_device(space, pool, gpus, disk):
    gpus(1)
    pool.apply()
    pool.serve("france")
    start_web(space, models.directory())
    disk("italy-cache")
    with PodHistory(space.name) as history:
        pool.add("italy", model=f"{WEB}/{models.GGUF}", cache={"size": "1Gi", "storageClassName": "by-hand"})
        space.wait_for("italy", "Ready", True, "NeverStarted", 120)
    assert [role_of(pod) for pod in history.pods_of("italy").values()] == ["fetch"]
    assert (history.most_devices(), pool.listed("holders")) == (1, ["france"])

    space.kubectl("delete", "pod", "web", "--grace-period=1")
    pool.ask("italy")


@pytest.mark.slow
def test_a_group_with_a_head_on_the_cpu_swaps_as_one(space, pool, gpus):
    gpus(2)
    pool.apply()
    pool.serve("france")
    pool.serve("italy")
    workers = [{"name": "gpu", "pods": 2, "accelerator": {"type": "nvidia"}}]
    pool.serve("japan", accelerator={"type": "cpu"}, workers=workers)
    with PodHistory(space.name) as history:
        pool.ask("japan")
        assert [(each["devices"], len(each["seats"])) for each in pool.status["holders"]] == [(2, 3)]
        pool.ask("france")
        wait_until(lambda: not space.pods("japan"), "the whole group to go", 30)
    assert history.most_devices() == 2
