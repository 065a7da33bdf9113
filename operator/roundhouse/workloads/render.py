"""All children of an endpoint at once, for `roundhouse render`.

The operator calls the same builders, but starts groups step by step and decides the replica count itself.
"""

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.guard import is_guarded
from roundhouse.api.names import Object
from roundhouse.workloads.children import DeploymentSize, deployment, supporting_resources
from roundhouse.workloads.guard.hashes import hashes_config_map
from roundhouse.workloads.multinode.objects import (
    Group,
    group_network_policy,
    head_deployment,
    worker_stateful_sets,
    workers_service,
)
from roundhouse.workloads.revisions import Revision


def render_children(
    endpoint: Endpoint, revision: Revision, config: ClusterConfig, system_namespace: str
) -> list[Object]:
    """Return the objects that the endpoint owns when `spec.replicas` run, except its ControllerRevisions.

    The objects are in the order in which to apply them: whatever makes pods comes after its NetworkPolicy.
    """
    replicas = endpoint.spec.replicas
    objects = supporting_resources(endpoint, revision, config, system_namespace, replicas)
    if is_guarded(revision.pod):
        # Only the operator knows the tokens. Without hashes, the guard admits just health checks and metrics.
        objects.append(hashes_config_map(endpoint, ()))
    if not revision.workers:
        return [*objects, deployment(endpoint, revision, DeploymentSize(replicas))]

    objects.append(workers_service(endpoint))
    is_running = replicas > 0
    # A stopped endpoint keeps the objects of its first group, scaled to zero.
    for number in range(max(replicas, 1)):
        # Any membership hash will do: a head gets a replica only if its group has a hash.
        group = Group(number, revision, membership_hash="starting" if is_running else "")
        objects.append(group_network_policy(endpoint, group, config))
        objects += worker_stateful_sets(endpoint, group, is_running, labels={})
        objects.append(head_deployment(endpoint, group, labels={}))
    return objects
