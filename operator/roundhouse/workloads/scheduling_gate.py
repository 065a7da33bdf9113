"""Keeping a pool member's pod from the scheduler until the pool has a place for it."""

from collections.abc import Collection

from roundhouse.api.names import POOL_GATE, RELEASED_TO_ANNOTATION, Object

_GATE = {"name": POOL_GATE}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def gated(template: Object) -> Object:
    gates = [*template["spec"].get("schedulingGates", ()), _GATE]
    return template | {"spec": template["spec"] | {"schedulingGates": gates}}


def is_gated(pod: Object) -> bool:
    return _GATE in pod["spec"].get("schedulingGates", ())


def release(pod: Object, node: str) -> Object:
    """A merge patch that lifts the gate. The scheduler still checks the node, or picks any if it is empty."""
    spec: Object = {"schedulingGates": [gate for gate in pod["spec"]["schedulingGates"] if gate != _GATE]}
    if node:
        spec["affinity"] = narrowed_affinity(pod["spec"], [node])
    return {"metadata": {"annotations": {RELEASED_TO_ANNOTATION: node}}, "spec": spec}


def narrowed_affinity(spec: Object, nodes: Collection[str]) -> Object:
    """The pod's affinity, allowing these nodes only. A field selector takes one name, hence a term each."""
    affinity = spec.get("affinity", {})
    of_nodes = affinity.get("nodeAffinity", {})
    own = of_nodes.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    terms = [
        term | {"matchFields": [*term.get("matchFields", ()), _is_named(node)]}
        for term in own
        for node in sorted(nodes)
    ]
    return dict(affinity, nodeAffinity=of_nodes | {_REQUIRED: {"nodeSelectorTerms": terms}})


def _is_named(node: str) -> Object:
    return {"key": "metadata.name", "operator": "In", "values": [node]}
