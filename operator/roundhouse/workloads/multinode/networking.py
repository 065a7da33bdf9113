"""What a `podTemplate` may not do to a group's network, and what `hostNetwork` needs beside it."""

from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.status import Reason

_OTHER_NETWORKS = ("k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/default-network")
_PUBLISHES = "would put a worker, which asks for no password, outside its NetworkPolicy; leave it out"
UNFENCED = "podTemplate: no NetworkPolicy applies with hostNetwork; fence the group's nodes with a firewall"


def addressable(pod: Object) -> Object:
    """Heads and workers find each other by names in the cluster's DNS."""
    spec = pod["spec"]
    for field in ("hostname", "subdomain"):
        if field in spec:
            raise _refusal(f"spec.{field}", "Roundhouse names the pods of a group; leave it out")
    if spec.get("hostNetwork"):
        return pod | {"spec": {"dnsPolicy": "ClusterFirstWithHostNet"} | spec}
    return pod


def check_admissible(head: Object) -> None:
    if head["spec"].get("hostNetwork"):
        problem = "the workers' NetworkPolicy could not tell the head from its node; leave it out"
        raise _refusal("spec.hostNetwork", problem)


def check_unpublished(worker: Object) -> None:
    spec = worker["spec"]
    if spec.get("hostNetwork"):
        raise _refusal("spec.hostNetwork", _PUBLISHES)
    for kind in ("containers", "initContainers"):
        if any(port.get("hostPort") for each in spec.get(kind, ()) for port in each.get("ports", ())):
            raise _refusal(f"spec.{kind}", f"hostPort {_PUBLISHES}")
    for key in _OTHER_NETWORKS:
        if key in worker["metadata"]["annotations"]:
            raise _refusal("metadata.annotations", f"{key} {_PUBLISHES}")


def _refusal(path: str, problem: str) -> SpecError:
    return SpecError(Reason.INVALID_SPEC, f"podTemplate.{path}: {problem}")
