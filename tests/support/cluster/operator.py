"""The operator's pod in the test cluster."""

from prometheus_client.parser import text_string_to_metric_families

from hack.clients import kubectl
from hack.process import wait_until
from hack.settings import NAMESPACE
from roundhouse.kube import kinds
from tests.support.cluster.api import read

HOME = f"--namespace={NAMESPACE}"
OPERATOR = "--selector=app.kubernetes.io/component=operator"


def operator_metrics(pod):
    return kubectl("get", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{pod}:9090/proxy/metrics")


def metric(pod, name, labels):
    samples = (
        each for family in text_string_to_metric_families(operator_metrics(pod)) for each in family.samples
    )
    return next((each.value for each in samples if (each.name, each.labels) == (name, labels)), 0)


def leader():
    return read(kinds.LEASE, NAMESPACE, "roundhouse-operator")["spec"]["holderIdentity"]


def restart_operator():
    before = leader()
    kubectl("delete", "pods", OPERATOR, HOME)
    wait_until(lambda: leader() not in ("", before), "a new operator", 90)
