"""Whether a pool admits an endpoint, and what joining it adds to the spec."""

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint, Membership, Spec, Workers
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.workloads.multinode.topology import worker_errors, worker_spec


def join_pool(endpoint: Endpoint, pool: Pool | None, config: ClusterConfig) -> Endpoint:
    """Return the endpoint with its pool's accelerator and node selector, so that its revision has them.

    `pool` is the pool that the spec names, or None if it does not exist. An endpoint that names no pool is
    returned unchanged. Raises a SpecError if the pool is missing or does not admit the endpoint.
    """
    spec = endpoint.spec
    if spec.pool is None:
        return endpoint
    if not config.has_pools:
        raise SpecError(Reason.POOL_NOT_FOUND, "pool: pools are off; set the chart's pools.enabled to true")
    if pool is None:
        name = spec.pool.name
        message = f"pool.name: there is no AcceleratorPool {name}; kubectl get acceleratorpools lists them"
        raise SpecError(Reason.POOL_NOT_FOUND, message)
    if refusal := _membership_refusal(spec.pool, endpoint.metadata.namespace, pool):
        raise SpecError(Reason.POOL_REFUSED, refusal)

    # A pod of a group that holds no devices stays out of the pool, and is left to Kubernetes' scheduler.
    head = spec
    if not _only_workers_have_devices(spec):
        head = spec.model_copy(update=_pool_fields(spec, spec, pool))
    entries = []
    for index, workers in enumerate(spec.workers):
        effective = worker_spec(head, workers)
        if effective.accelerator.type == "cpu":
            entries.append(workers)
            continue
        with worker_errors(index):
            entries.append(workers.model_copy(update=_pool_fields(workers, effective, pool)))
    return endpoint.model_copy(update={"spec": head.model_copy(update={"workers": entries})})


def _only_workers_have_devices(spec: Spec) -> bool:
    accelerators = (worker_spec(spec, workers).accelerator for workers in spec.workers)
    return spec.accelerator.type == "cpu" and any(each.type != "cpu" for each in accelerators)


def _pool_fields(written: Spec | Workers, effective: Spec, pool: Pool) -> Object:
    """Return the `accelerator` and `node_selector` values that put some of an endpoint's pods in the pool.

    `written` is what the caller updates with them: the spec, or one entry of `workers`. `effective` is the
    full spec of those pods, with what they inherit from the head. Raises a SpecError if `effective` conflicts
    with the pool.
    """
    if refusal := _placement_refusal(effective, pool):
        raise SpecError(Reason.POOL_REFUSED, refusal)
    pool_type = {"type": pool.spec.accelerator.type}
    return {
        "accelerator": written.accelerator and written.accelerator.model_copy(update=pool_type),
        "node_selector": effective.node_selector | pool.spec.node_selector,
    }


def _membership_refusal(membership: Membership, namespace: str, pool: Pool) -> str | None:
    """Return why the pool refuses the endpoint's namespace, priority or pinning, or None if it admits all."""
    name = pool.metadata.name
    max_priority = pool.spec.max_priority
    if not {"*", namespace} & set(pool.spec.namespaces):
        return f"pool.name: the pool {name} does not admit this namespace; add {namespace} to its namespaces"
    if membership.priority > max_priority:
        return f"pool.priority: the pool {name} allows at most {max_priority}; raise its maxPriority"
    if membership.pinned and not pool.spec.allow_pinned:
        return f"pool.pinned: the pool {name} allows no pinning; set its allowPinned"
    return None


def _placement_refusal(spec: Spec, pool: Pool) -> str | None:
    """Return why the spec's accelerator or choice of nodes conflicts with the pool's, if either does."""
    name = pool.metadata.name
    if spec.accelerator.type not in (None, pool.spec.accelerator.type):
        return f"accelerator.type: the pool {name} holds {pool.spec.accelerator.type} devices"
    for key, value in pool.spec.node_selector.items():
        if spec.node_selector.get(key, value) != value:
            return f"nodeSelector.{key}: the pool {name} needs {value}"
    if "nodeName" in spec.pod_template.spec:
        return f"podTemplate.spec.nodeName: the pool {name} chooses the node; use nodeSelector"
    return None
