"""Finds the pods and the processes that the soak works with."""

from contextlib import suppress

from benchmarks.soak.records import MEMBERS, REAL, SCRIPTED, Process, Target
from benchmarks.soak.workload import REPLICAS
from hack import cluster
from hack.clients import get, kubectl
from hack.process import HackError
from hack.settings import NAMESPACE
from roundhouse.api.names import ENDPOINT_LABEL, HEAD_ROLE
from roundhouse.api.objects import Pod, creation_order

Pods = dict[Target, list[Pod]]
"""The live pods of each kind of process, oldest first."""

_ENGINE_TARGETS = {SCRIPTED: Target.SCRIPTED_ENGINE, REAL: Target.REAL_ENGINE} | dict.fromkeys(
    MEMBERS, Target.MEMBER
)
_COMPONENT_TARGETS = {"gateway": Target.GATEWAY, "operator": Target.OPERATOR}
_USUAL_COUNTS = {
    Target.SCRIPTED_ENGINE: REPLICAS,
    Target.REAL_ENGINE: REPLICAS,
    Target.GATEWAY: 2,
    Target.OPERATOR: 1,
}


def list_pods(namespace: str) -> Pods:
    """Return the engines' pods in the soak's namespace, and Roundhouse's own pods."""
    pods: Pods = {target: [] for target in Target}
    for pod in sorted(map(Pod.parse, get("pods", "--all-namespaces")["items"]), key=creation_order):
        target = None
        if pod.namespace == namespace and pod.role == HEAD_ROLE:
            target = _ENGINE_TARGETS[pod.label(ENDPOINT_LABEL)]
        elif pod.namespace == NAMESPACE:
            target = _COMPONENT_TARGETS.get(pod.label("app.kubernetes.io/component"))
        if target and pod.is_live:
            pods[target].append(pod)
    return pods


def are_ready(pods: Pods) -> bool:
    """Return whether all replicas, gateways and operators are ready, and a member is awake."""
    return any(pod.is_serving for pod in pods[Target.MEMBER]) and all(
        sum(pod.is_ready for pod in pods[target]) >= count for target, count in _USUAL_COUNTS.items()
    )


def container_id(pod: Pod) -> str:
    """Return the id of the pod's first container, or "" if it has not started."""
    statuses = pod.container_statuses
    return statuses[0].container_id.removeprefix("containerd://") if statuses else ""


def pids_of(pod: Pod) -> tuple[int, ...]:
    """Return the ids, on the node, of the processes in the pod's first container."""
    listing = cluster.run_inside("ctr", "--namespace=k8s.io", "tasks", "ps", container_id(pod))
    return tuple(int(row.split()[0]) for row in listing.splitlines()[1:])


def process_of(target: Target, pod: Pod) -> Process:
    return Process(target=target, name=pod.name, pids=pids_of(pod), address=pod.ip or "")


def api_server() -> Process:
    pid = int(cluster.run_inside("pidof", "kube-apiserver"))
    return Process(target=Target.API_SERVER, name="the API server", pids=(pid,))


def api_server_is_ready() -> bool:
    with suppress(HackError):
        return bool(kubectl("get", "--raw=/readyz", "--request-timeout=5s"))
    return False
