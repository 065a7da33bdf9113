"""Whether a pool admits an endpoint, and what joining it adds to the spec."""

from typing import TypeVar

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint, Spec, Workers
from roundhouse.api.errors import SpecError
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.workloads.multinode.topology import blaming, spec_of_workers

_Part = TypeVar("_Part", Spec, Workers)


def as_member(endpoint: Endpoint, pool: Pool | None, config: ClusterConfig) -> Endpoint:
    """The endpoint with its pool's accelerator and selector, which so become part of its revision."""
    spec = endpoint.spec
    if spec.pool is None:
        return endpoint
    name = spec.pool.name
    if not config.has_pools:
        raise SpecError(Reason.POOL_NOT_FOUND, "pool: pools are off; set the chart's pools.enabled to true")
    if pool is None:
        message = f"pool.name: there is no AcceleratorPool {name}; kubectl get acceleratorpools lists them"
        raise SpecError(Reason.POOL_NOT_FOUND, message)
    if refusal := _refusal(endpoint, pool):
        raise SpecError(Reason.POOL_REFUSED, refusal)
    head = spec if _is_on_cpu(spec) else _joined(spec, spec, pool)
    workers = []
    for index, each in enumerate(spec.workers):
        with blaming(index):
            own = spec_of_workers(head, each)
            workers.append(each if own.accelerator.type == "cpu" else _joined(each, own, pool))
    return endpoint.model_copy(update={"spec": head.model_copy(update={"workers": workers})})


def _is_on_cpu(head: Spec) -> bool:
    """A pod of a group that holds no devices is left to the scheduler."""
    sets = (spec_of_workers(head, each).accelerator for each in head.workers)
    return head.accelerator.type == "cpu" and any(each.type != "cpu" for each in sets)


def _joined(part: _Part, spec: Spec, pool: Pool) -> _Part:
    """`spec` is what holds for the pods of `part`."""
    if refusal := _pod_refusal(spec, pool):
        raise SpecError(Reason.POOL_REFUSED, refusal)
    kind = {"type": pool.spec.accelerator.type}
    joined = {
        "accelerator": part.accelerator and part.accelerator.model_copy(update=kind),
        "node_selector": spec.node_selector | pool.spec.node_selector,
    }
    return part.model_copy(update=joined)


def _refusal(endpoint: Endpoint, pool: Pool) -> str | None:
    spec, rules, name = endpoint.spec, pool.spec, pool.metadata.name
    namespace = endpoint.metadata.namespace
    if not {"*", namespace} & set(rules.namespaces):
        return f"pool.name: the pool {name} does not admit this namespace; add {namespace} to its namespaces"
    if spec.pool and spec.pool.priority > rules.max_priority:
        return f"pool.priority: the pool {name} allows at most {rules.max_priority}; raise its maxPriority"
    if spec.pool and spec.pool.pinned and not rules.allow_pinned:
        return f"pool.pinned: the pool {name} allows no pinning; set its allowPinned"
    return None


def _pod_refusal(spec: Spec, pool: Pool) -> str | None:
    rules, name = pool.spec, pool.metadata.name
    if spec.accelerator.type not in (None, rules.accelerator.type):
        return f"accelerator.type: the pool {name} holds {rules.accelerator.type} devices"
    for key, value in rules.node_selector.items():
        if spec.node_selector.get(key, value) != value:
            return f"nodeSelector.{key}: the pool {name} needs {value}"
    if "nodeName" in spec.pod_template.spec:
        return f"podTemplate.spec.nodeName: the pool {name} chooses the node; use nodeSelector"
    return None
