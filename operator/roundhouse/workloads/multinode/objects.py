"""The objects of a group, which is one replica that is spread over a head and workers.

Each group has a Deployment for its head, a StatefulSet for each entry of `workers`, and a NetworkPolicy.
"""

from dataclasses import dataclass

from roundhouse.api import names
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import Object
from roundhouse.workloads.children import DeploymentSize, child_metadata, deployment
from roundhouse.workloads.labels import endpoint_selector
from roundhouse.workloads.multinode.worker_pods import WorkerSet
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import with_gate


@dataclass(frozen=True)
class Group:
    """The state of one group, which is stored in the labels of its head's Deployment."""

    number: int
    revision: Revision
    has_gate: bool = False
    """Whether its pods wait behind the pool's scheduling gate."""
    restart_generation: int = 0
    """Goes up each time that the group is restarted."""
    membership_hash: str = ""
    """A hash of the group's pods when its head was started or began to serve. "" while there is no head."""

    @property
    def template_hash(self) -> str:
        """A hash that changes whenever the group's workers must be replaced.

        Workers carry the hash as a label, so a worker with another hash is left over from an earlier start.
        """
        return names.digest(f"{self.revision.id} {self.has_gate} {self.restart_generation}")

    @property
    def worker_pods(self) -> int:
        """How many workers the group has when it is complete."""
        return sum(each.pods for each in self.revision.workers)

    @property
    def labels(self) -> dict[str, str]:
        """The label that marks an object or pod as part of this group."""
        return {names.GROUP_LABEL: str(self.number)}


def head_deployment_name(endpoint: str, number: int) -> str:
    """Return the name of the head's Deployment in group `number` of the endpoint named `endpoint`.

    Group 0 uses the same name as the Deployment of an endpoint without workers.
    """
    return names.head_hostname(endpoint, str(number)) if number else names.child_name(endpoint)


def head_deployment(endpoint: Endpoint, group: Group, labels: dict[str, str]) -> Object:
    """Return the Deployment of the group's head, labelled with the group's state and with `labels`.

    The Deployment has no replica until `group.membership_hash` is set, which happens once the workers are
    ready.
    """
    name = endpoint.metadata.name
    state = {
        names.RESTART_GENERATION_LABEL: str(group.restart_generation),
        names.TEMPLATE_HASH_LABEL: group.template_hash,
    }
    if group.membership_hash:
        state[names.MEMBERSHIP_HASH_LABEL] = group.membership_hash
    size = DeploymentSize(
        replicas=1 if group.membership_hash else 0,
        labels=group.labels | state | labels,
        has_gate=group.has_gate,
    )
    head = deployment(endpoint, group.revision, size)
    head["metadata"]["name"] = head_deployment_name(name, group.number)

    spec = head["spec"]
    template = _with_labels(spec["template"], group.labels)
    address = {
        "hostname": names.head_hostname(name, str(group.number)),
        "subdomain": names.workers_service_name(name),
    }
    spec["template"] = template | {"spec": template["spec"] | address}
    spec["strategy"] = {"type": "Recreate"}  # a worker serves one head
    # Group 0's Deployment may date from before the endpoint had workers, and a selector cannot change.
    if group.number:
        spec["selector"] = {"matchLabels": spec["selector"]["matchLabels"] | group.labels}
    return head


def worker_stateful_sets(
    endpoint: Endpoint, group: Group, is_running: bool, labels: dict[str, str]
) -> list[Object]:
    """Return the group's StatefulSet for each entry of `workers`, with `labels` added.

    The StatefulSets have zero replicas unless `is_running`.
    """
    return [_stateful_set(endpoint, group, each, is_running, labels) for each in group.revision.workers]


def workers_service(endpoint: Endpoint) -> Object:
    """Return the headless Service that gives each head and worker a DNS name, even before it is ready."""
    name = endpoint.metadata.name
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(endpoint) | {"name": names.workers_service_name(name)},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": endpoint_selector(name)},
    }


def group_network_policy(endpoint: Endpoint, group: Group, config: ClusterConfig) -> Object:
    """Return the NetworkPolicy that lets only pods of the same group reach the group's workers.

    Workers authenticate nobody, so the policy is made even if the chart turns policies off. If the workers
    connect to their head, the policy also lets them reach the head and each other.
    """
    whole_group = endpoint_selector(endpoint.metadata.name) | group.labels
    is_symmetric = group.revision.head_admits_workers
    # Selecting a head that has no policy of its own would shut the gateway out.
    covers_head = is_symmetric and config.network_policy.enabled
    targets = whole_group if covers_head else whole_group | {names.ROLE_LABEL: names.WORKER_ROLE}
    peers = whole_group if is_symmetric else whole_group | {names.ROLE_LABEL: names.HEAD_ROLE}
    name = names.head_hostname(endpoint.metadata.name, str(group.number))
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": child_metadata(endpoint, group.labels) | {"name": name},
        "spec": {
            "podSelector": {"matchLabels": targets},
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": {"matchLabels": peers}}]}],
        },
    }


def _stateful_set(
    endpoint: Endpoint, group: Group, workers: WorkerSet, is_running: bool, labels: dict[str, str]
) -> Object:
    """Return the StatefulSet of one entry of `workers` in one group, with `labels` added to its own."""
    name = endpoint.metadata.name
    set_labels = group.labels | {names.ROLE_LABEL: names.WORKER_ROLE, names.WORKER_SET_LABEL: workers.name}
    hash_label = {names.TEMPLATE_HASH_LABEL: group.template_hash}
    template = _with_labels(workers.pod, set_labels | hash_label)
    metadata = child_metadata(
        endpoint, set_labels | hash_label | labels | {names.REVISION_LABEL: group.revision.id}
    )
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": metadata | {"name": names.worker_set_name(name, workers.name, str(group.number))},
        "spec": {
            "replicas": workers.pods if is_running else 0,
            "serviceName": names.workers_service_name(name),
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},  # the operator replaces them, once the head has drained
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": endpoint_selector(name) | set_labels},
            "template": with_gate(template) if group.has_gate else template,
        },
    }


def _with_labels(template: Object, labels: dict[str, str]) -> Object:
    return template | {"metadata": template["metadata"] | {"labels": template["metadata"]["labels"] | labels}}
