"""Endpoints do not hold each other up, and leave nothing behind in the operator."""

import pytest

from roundhouse.controller.manager import ENDPOINT_WORKERS
from roundhouse.controller.metrics import OperatorMetrics
from tests.support.kube.pods import container
from tests.support.specs.rendering import endpoint

CRASHED = container(state={"terminated": {"exitCode": 1, "message": "boom"}})
DOWNLOADING = {"initContainerStatuses": [{"name": "fetch", "ready": False, "state": {"running": {}}}]}
CREATING = container(state={"waiting": {"reason": "ContainerCreating"}})
FROM_MAP = {"envFrom": [{"configMapRef": {"name": "map", "optional": True}}]}


def is_log(request):
    return request.subresource == "log"


def slow_down(cluster, is_slow, seconds=60):
    """Make the matching requests take long. Returns a list that collects them as they begin."""
    begun = []

    def delay(request):
        if not is_slow(request):
            return 0
        begun.append(request)
        return seconds

    cluster.server.delay_seconds = delay
    return begun


SLOW_READS = {
    "logs of crashes": (CRASHED, {}, is_log),
    "logs of downloads": (DOWNLOADING, {}, is_log),
    "Events": (CREATING, {}, lambda request: (request.verb, request.kind) == ("list", "Event")),
    "ConfigMaps": (CREATING, FROM_MAP, lambda request: (request.verb, request.kind) == ("get", "ConfigMap")),
}


@pytest.mark.parametrize("case", SLOW_READS)
def test_slow_reads_delay_no_other_endpoint(cluster, case):
    status, spec, is_slow = SLOW_READS[case]
    sleeper = cluster.serve("sleeper")
    sleeper.demand(unload=True)
    for number in range(ENDPOINT_WORKERS):
        cluster.kubelet.scripted_endpoints.add(f"slow-{number}")
        cluster.server.create(endpoint(f"slow-{number}", model="a/b", **spec))
    cluster.wait()
    slow_reads = slow_down(cluster, is_slow)
    for pod in cluster.server.list("Pod", "default"):
        cluster.kubelet.report(pod, status)
    cluster.wait(12)
    assert len(slow_reads) == ENDPOINT_WORKERS

    cluster.gateway.report("sleeper@default", waiting=1)
    cluster.wait(0.02)
    assert sleeper.replicas == 1


def test_the_logs_of_one_endpoint_cost_it_one_delay(cluster):
    model = cluster.add_scripted_endpoint(replicas=4)
    slow_down(cluster, is_log, seconds=3)
    for pod in model.pods:
        cluster.kubelet.report(pod, CRASHED)
    cluster.wait(3.5)
    assert model.summary()[1] == "EngineCrashed"


def test_only_a_few_endpoints_are_written_at_a_time(cluster):
    begun = slow_down(cluster, lambda request: request.verb == "apply")
    for number in range(ENDPOINT_WORKERS + 2):
        cluster.server.create(endpoint(f"model-{number}", model="a/b"))
    cluster.wait()
    assert len(begun) == ENDPOINT_WORKERS


def live_and_die(cluster, name):
    """Create an endpoint, and delete it while its log is being read and a gateway has its request."""
    scaling = {"maxReplicas": 3, "idleTimeout": "1h"}
    model = cluster.add_scripted_endpoint(name, namespace=name, scaling=scaling, **FROM_MAP)
    model.demand(in_flight=1, waiting=1)
    slow_down(cluster, is_log, seconds=3)
    model.start_pod(CRASHED, log="boom")
    model.delete()
    model.demand(in_flight=1, idle_seconds=0)
    model.demand()
    cluster.wait(4)


def test_no_operator_remembers_a_deleted_endpoint(cluster):
    operators = [cluster.operator, cluster.start_operator()]
    live_and_die(cluster, "first-to-go")
    # A task's variables may hold the last item of a loop, so another endpoint must take that place.
    live_and_die(cluster, "second-to-go")
    for operator in operators:
        assert [text for text in operator.remembered_texts() if "first-to-go" in text] == []


def test_the_count_of_reconciles_says_that_it_includes_pools(cluster):
    cluster.add_pool()
    assert cluster.operator.metric("roundhouse_operator_reconciles_total", result="success")
    (family,) = OperatorMetrics().reconciles.describe()
    assert "endpoints and pools" in family.documentation
