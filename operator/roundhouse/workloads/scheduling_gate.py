"""The gate that keeps a pool member's pod from being scheduled until the pool grants it a node."""

from collections.abc import Collection

from roundhouse.api.names import POOL_GATE, RELEASED_TO_ANNOTATION, Object
from roundhouse.workloads.pod.binding import Binding, binding_annotations

_GATE = {"name": POOL_GATE}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def with_gate(template: Object) -> Object:
    """Return the pod template with the pool's scheduling gate added."""
    gates = [*template["spec"].get("schedulingGates", ()), _GATE]
    return template | {"spec": template["spec"] | {"schedulingGates": gates}}


def is_gated(pod: Object) -> bool:
    """Return whether a pod or pod template has the pool's scheduling gate."""
    return _GATE in pod["spec"].get("schedulingGates", ())


def was_released(pod: Object) -> bool:
    """Return whether a pool has lifted the pod's gate."""
    return RELEASED_TO_ANNOTATION in pod["metadata"].get("annotations", {})


def ungate_patch(pod: Object, node: str, binding: Binding | None = None) -> Object:
    """Return a merge patch that removes the pool's scheduling gate and restricts the pod to `node`.

    Kubernetes' scheduler still checks that the pod fits there. If `node` is "", the scheduler picks any node.
    In a pool with sharing, the same patch gives the pod the devices in `binding`.
    """
    spec: Object = {"schedulingGates": [gate for gate in pod["spec"]["schedulingGates"] if gate != _GATE]}
    if node:
        spec["affinity"] = affinity_for_nodes(pod["spec"], [node])
    annotations = {RELEASED_TO_ANNOTATION: node} | (binding_annotations(binding) if binding else {})
    return {"metadata": {"annotations": annotations}, "spec": spec}


def affinity_for_nodes(spec: Object, nodes: Collection[str]) -> Object:
    """Return the affinity of a pod's spec, narrowed so that it allows only these nodes.

    A `matchFields` requirement takes only one node name, so each of the pod's node selector terms is repeated
    for each node.
    """
    affinity = spec.get("affinity", {})
    node_affinity = affinity.get("nodeAffinity", {})
    own_terms = node_affinity.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), _node_name_requirement(node)]}
        for term in own_terms
        for node in sorted(nodes)
    ]
    return dict(affinity, nodeAffinity=node_affinity | {_REQUIRED: {"nodeSelectorTerms": terms}})


def _node_name_requirement(node: str) -> Object:
    return {"key": "metadata.name", "operator": "In", "values": [node]}
