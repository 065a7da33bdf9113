"""An endpoint leaves a GPU that has a hardware fault."""

import pytest

from roundhouse.api.names import ENDPOINT_LABEL, ROLE_LABEL
from tests.support.controller.handles import SERVING
from tests.support.kube.pods import LOADING, READY, container, is_live, label_of, node_of, uid_of

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
MEMBER = {"pool": {"name": "lab"}}


def crash(message=ECC):
    return container(state={"terminated": {"exitCode": 1, "message": message}})


def avoiding_pods(cluster):
    """Return the live pods that only keep an endpoint's pods away from their node."""
    pods = cluster.server.list("Pod", "default")
    return [pod for pod in pods if is_live(pod) and not label_of(pod, ENDPOINT_LABEL)]


def confirm_job_has_pod(cluster, model):
    """Do what Kubernetes' Job controller does once it has created a Job's pod."""
    (job,) = model.children("Job")
    cluster.server.set_status(job, {"active": 1})
    cluster.wait()


def replace_faulty_pod(cluster, model):
    """Have the pending pod fail on a faulty GPU, and wait until it is replaced."""
    pod = model.start_pod(crash())
    confirm_job_has_pod(cluster, model)
    assert uid_of(pod) not in model.pod_uids


def test_the_pod_is_replaced_once_the_scheduler_has_been_told_to_avoid_its_node(cluster):
    model = cluster.add_scripted_endpoint()
    faulty = model.start_pod(crash())
    assert model.summary() == ("Loading", "DeviceFault", {"Progressing", "Degraded"})
    assert "new pods avoid node node" in model.condition("Degraded")["message"]
    assert model.pod_uids == {uid_of(faulty)}

    confirm_job_has_pod(cluster, model)
    (avoiding,) = avoiding_pods(cluster)
    (preference,) = avoiding["spec"]["affinity"]["podAntiAffinity"][
        "preferredDuringSchedulingIgnoredDuringExecution"
    ]
    selector = preference["podAffinityTerm"]["labelSelector"]
    labels = model.pending_pod["metadata"]["labels"]
    assert node_of(avoiding) == "node"
    assert selector["matchLabels"].items() <= labels.items()
    assert labels[ROLE_LABEL] in selector["matchExpressions"][0]["values"]

    cluster.set_gpus(32, node="spare")
    model.start_pod(READY)
    (fault,) = model.status["deviceFaults"]
    assert (model.summary(), fault["node"], ECC in fault["message"]) == (SERVING, "node", True)
    assert f"avoid node node until {fault['until'][11:19]} UTC" in model.condition("Degraded")["message"]
    assert ("Warning", "DeviceFault") in model.events


def test_healthy_replicas_stay_through_the_fault_an_operator_restart_and_the_end_of_the_hour(cluster):
    model = cluster.add_scripted_endpoint(replicas=2)
    template = model.deployment["spec"]["template"]
    healthy = model.start_pod(READY)
    replace_faulty_pod(cluster, model)
    replacement = model.start_pod(READY)
    faults = model.status["deviceFaults"]

    avoiding = avoiding_pods(cluster)
    cluster.restart_operator()
    assert (model.status["deviceFaults"], avoiding_pods(cluster), len(avoiding)) == (faults, avoiding, 1)

    cluster.skip(3500)
    assert model.status["deviceFaults"] == faults
    cluster.wait(100)
    assert ("deviceFaults" in model.status, avoiding_pods(cluster)) == (False, [])
    assert model.pod_uids == {uid_of(healthy), uid_of(replacement)}
    assert model.deployment["spec"]["template"] == template


def test_with_no_room_elsewhere_the_second_pod_stays_for_the_hour(cluster):
    model = cluster.add_scripted_endpoint()
    replace_faulty_pod(cluster, model)
    second = model.start_pod(crash())
    cluster.skip(3000)
    assert (model.pod_uids, model.summary()[:2]) == ({uid_of(second)}, ("Failed", "DeviceFault"))
    assert "no room elsewhere" in model.condition("Degraded")["message"]

    cluster.skip(700)
    cluster.wait(10)
    assert (uid_of(second) in model.pod_uids, len(model.created_pods)) == (False, 3)


@pytest.mark.parametrize("later_failure", [ECC, "RuntimeError: No CUDA GPUs are available", "Aborted"])
def test_a_fault_rolls_no_revision_back_however_the_gpu_fails_afterwards(cluster, later_failure):
    model = cluster.add_scripted_endpoint()
    model.start_pod(READY)
    model.edit(model="a/c")
    replace_faulty_pod(cluster, model)
    model.start_pod(crash(later_failure))
    cluster.skip(120)
    cluster.wait(31)
    assert ("rollback" in model.status, model.summary()[1]) == (False, "DeviceFault")


def test_another_error_on_the_faulty_node_is_shown_beside_the_fault(cluster):
    model = cluster.add_scripted_endpoint()
    replace_faulty_pod(cluster, model)
    model.start_pod(crash("KeyError: 'rope_theta'"))
    message = model.condition("Degraded")["message"]
    assert (ECC in message, "rope_theta" in message) == (True, True)


def test_a_programs_own_illegal_access_moves_nothing(cluster):
    model = cluster.add_scripted_endpoint()
    pod = model.start_pod(crash("RuntimeError: CUDA error: an illegal memory access was encountered"))
    cluster.wait(15)
    assert (model.pod_uids, model.children("Job")) == ({uid_of(pod)}, [])
    assert (model.summary()[1], "deviceFaults" in model.status) == ("EngineCrashed", False)


def test_the_pod_is_not_deleted_before_the_fault_is_recorded(cluster):
    model = cluster.add_scripted_endpoint()
    cluster.server.refuse("apply", "InferenceEndpoint", 500)
    pod = model.start_pod(crash())
    cluster.wait(20)
    assert model.pod_uids == {uid_of(pod)}


def test_the_pod_is_replaced_even_if_a_policy_refuses_the_job(cluster):
    model = cluster.add_scripted_endpoint()
    cluster.server.refuse("apply", "Job", 403, "denied the request")
    pod = model.start_pod(crash())
    cluster.wait(10)
    assert (uid_of(pod) in model.pod_uids, model.condition("Configured")["status"]) == (False, "True")


def test_the_job_gives_way_when_a_quota_refuses_the_replacement(cluster):
    model = cluster.add_scripted_endpoint()
    model.start_pod(crash())
    cluster.server.refuse("create", "Pod", 403, "exceeded quota: q")
    confirm_job_has_pod(cluster, model)
    assert (model.summary()[1], avoiding_pods(cluster)) == ("QuotaExceeded", [])


def test_a_gpu_that_its_kubelet_has_lost_is_avoided_too(cluster):
    model = cluster.add_scripted_endpoint()
    refusal = {"reason": "UnexpectedAdmissionError", "message": "Allocate failed due to: GPU is lost"}
    model.start_pod({"phase": "Failed"} | refusal)
    assert [node_of(pod) for pod in avoiding_pods(cluster)] == ["node"]


def test_a_workers_fault_is_not_blamed_on_the_revision_when_its_head_fails_too(cluster):
    group = {"engine": "llamacpp", "model": "pvc://models/m.gguf", "workers": [{"name": "w"}]}
    model = cluster.add_scripted_endpoint(**group)
    worker = model.start_pod(READY)
    head = model.start_pod(LOADING)
    model.report(worker, crash())
    model.report(head, crash("Remote RPC server crashed or returned malformed response"))
    assert model.summary()[:2] == ("Loading", "DeviceFault")
    confirm_job_has_pod(cluster, model)
    cluster.settle()
    assert model.pod_uids.isdisjoint({uid_of(worker), uid_of(head)})


def test_a_pool_places_the_next_pod_on_another_node_also_after_a_sleep(cluster):
    cluster.set_gpus(1)
    cluster.set_gpus(8, node="spare")  # the pool prefers the tighter fit
    cluster.add_pool()
    model = cluster.add_scripted_endpoint(**MEMBER)
    assert node_of(model.start_pod(crash())) == "node"
    assert node_of(model.start_pod(READY)) == "spare"
    assert (model.summary(), "failedStart" in model.status, model.children("Job")) == (SERVING, False, [])

    model.demand(unload=True)
    cluster.restart_operator()
    model.demand(waiting=1)
    assert node_of(model.start_pod(READY)) == "spare"


def test_a_member_with_nowhere_else_to_go_tries_once_more_and_then_frees_the_device(cluster):
    pool = cluster.add_pool()
    model = cluster.add_scripted_endpoint(**MEMBER)
    model.start_pod(crash())
    assert "failedStart" not in model.status
    model.start_pod(crash())
    assert (model.status["failedStart"]["reason"], pool.holders) == ("DeviceFault", [])
