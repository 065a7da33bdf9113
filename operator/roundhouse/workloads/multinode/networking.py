"""Checks that a user's `podTemplate` keeps a group's pods findable by each other and hidden from others."""

from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.status import Reason

HOST_NETWORK_WARNING = (
    "podTemplate: no NetworkPolicy applies with hostNetwork; fence the group's nodes with a firewall"
)

_EXTRA_NETWORK_ANNOTATIONS = ("k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/default-network")
_EXPOSES_WORKER = "would put a worker, which asks for no password, outside its NetworkPolicy; leave it out"


def with_group_dns(template: Object) -> Object:
    """Return the pod template of a head or worker, set to use the cluster's DNS even with `hostNetwork`.

    Heads and workers find each other by the DNS names that Roundhouse gives them, so this raises a SpecError
    if the template sets `hostname` or `subdomain`.
    """
    spec = template["spec"]
    for field in ("hostname", "subdomain"):
        if field in spec:
            raise _template_error(f"spec.{field}", "Roundhouse names the pods of a group; leave it out")
    if spec.get("hostNetwork"):
        return template | {"spec": {"dnsPolicy": "ClusterFirstWithHostNet"} | spec}
    return template


def check_head_is_selectable(head: Object) -> None:
    """Raise a SpecError if the head uses `hostNetwork`, where the workers' NetworkPolicy cannot select it."""
    if head["spec"].get("hostNetwork"):
        problem = "the workers' NetworkPolicy could not tell the head from its node; leave it out"
        raise _template_error("spec.hostNetwork", problem)


def check_worker_is_private(worker: Object) -> None:
    """Raise a SpecError if the worker's template makes it reachable in a way that no NetworkPolicy covers."""
    spec = worker["spec"]
    if spec.get("hostNetwork"):
        raise _template_error("spec.hostNetwork", _EXPOSES_WORKER)
    for kind in ("containers", "initContainers"):
        if any(port.get("hostPort") for each in spec.get(kind, ()) for port in each.get("ports", ())):
            raise _template_error(f"spec.{kind}", f"hostPort {_EXPOSES_WORKER}")
    for key in _EXTRA_NETWORK_ANNOTATIONS:
        if key in worker["metadata"]["annotations"]:
            raise _template_error("metadata.annotations", f"{key} {_EXPOSES_WORKER}")


def _template_error(path: str, problem: str) -> SpecError:
    return SpecError(Reason.INVALID_SPEC, f"podTemplate.{path}: {problem}")
