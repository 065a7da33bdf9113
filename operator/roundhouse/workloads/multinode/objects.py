"""The objects of a replica that is spread over a head and workers."""

from dataclasses import dataclass

from roundhouse.api import names
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import Object
from roundhouse.workloads.children import Size, child_metadata, deployment, surroundings
from roundhouse.workloads.multinode.worker_pods import WorkerSet
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import gated


@dataclass(frozen=True)
class Group:
    number: int
    revision: Revision
    has_gate: bool = False
    turn: int = 0
    """Counts its restarts."""
    members: str = ""
    """What its pods were when the head was started, or began to serve. Empty while it has no head."""

    @property
    def stamp(self) -> str:
        """On its workers. One with another stamp is left from an earlier start."""
        return names.digest(f"{self.revision.id} {self.has_gate} {self.turn}")

    @property
    def worker_pods(self) -> int:
        return sum(each.pods for each in self.revision.workers)

    @property
    def labels(self) -> dict[str, str]:
        return {names.GROUP_LABEL: str(self.number)}


def head_name(endpoint: str, number: int) -> str:
    """The first is the Deployment that an endpoint without workers has."""
    return names.head_host(endpoint, str(number)) if number else names.child_name(endpoint)


def head_deployment(endpoint: Endpoint, group: Group, labels: dict[str, str]) -> Object:
    name = endpoint.metadata.name
    state = {names.TURN_LABEL: str(group.turn), names.STAMP_LABEL: group.stamp}
    state |= {names.MEMBERS_LABEL: group.members} if group.members else {}
    size = Size(1 if group.members else 0, group.labels | state | labels, group.has_gate)
    plain = deployment(endpoint, group.revision, size)
    template = _labelled(plain["spec"]["template"], group.labels)
    address = {"hostname": names.head_host(name, str(group.number)), "subdomain": names.workers_service(name)}
    spec = plain["spec"] | {
        "strategy": {"type": "Recreate"},  # a worker serves one head
        "template": template | {"spec": template["spec"] | address},
    }
    if group.number:
        spec["selector"] = {"matchLabels": spec["selector"]["matchLabels"] | group.labels}
    return plain | {"metadata": plain["metadata"] | {"name": head_name(name, group.number)}, "spec": spec}


def worker_sets(endpoint: Endpoint, group: Group, is_running: bool, labels: dict[str, str]) -> list[Object]:
    return [_stateful_set(endpoint, group, each, is_running, labels) for each in group.revision.workers]


def workers_service(endpoint: Endpoint) -> Object:
    """Gives each worker and head a name, from before it is ready."""
    name = endpoint.metadata.name
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(endpoint) | {"name": names.workers_service(name)},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": _own(endpoint)},
    }


def group_policy(endpoint: Endpoint, group: Group, config: ClusterConfig) -> Object:
    """Workers check nobody, so they have it also where the chart turns policies off."""
    members = _own(endpoint) | group.labels
    is_mutual = group.revision.head_admits_workers
    # Selecting a head that has no policy of its own would shut the gateway out.
    guards_head = is_mutual and config.network_policy.enabled
    guarded = members if guards_head else members | {names.ROLE_LABEL: names.WORKER_ROLE}
    admitted = members if is_mutual else members | {names.ROLE_LABEL: names.HEAD_ROLE}
    name = names.head_host(endpoint.metadata.name, str(group.number))
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": child_metadata(endpoint, group.labels) | {"name": name},
        "spec": {
            "podSelector": {"matchLabels": guarded},
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": {"matchLabels": admitted}}]}],
        },
    }


def first_start(endpoint: Endpoint, revision: Revision, config: ClusterConfig, home: str) -> list[Object]:
    """All children, with every group running. The operator gets there in steps."""
    objects = [
        *surroundings(endpoint, revision, config, home, endpoint.spec.replicas),
        workers_service(endpoint),
    ]
    for number in range(endpoint.spec.replicas or 1):
        group = Group(number, revision, members="starting" if endpoint.spec.replicas else "")
        objects += [
            group_policy(endpoint, group, config),
            *worker_sets(endpoint, group, bool(group.members), {}),
        ]
        objects.append(head_deployment(endpoint, group, {}))
    return objects


def _stateful_set(
    endpoint: Endpoint, group: Group, workers: WorkerSet, is_running: bool, labels: dict[str, str]
) -> Object:
    name = endpoint.metadata.name
    own = group.labels | {names.ROLE_LABEL: names.WORKER_ROLE, names.WORKER_SET_LABEL: workers.name}
    stamp = {names.STAMP_LABEL: group.stamp}
    template = _labelled(workers.pod, own | stamp)
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": child_metadata(endpoint, own | stamp | labels | {names.REVISION_LABEL: group.revision.id})
        | {"name": names.worker_set_name(name, workers.name, str(group.number))},
        "spec": {
            "replicas": workers.pods if is_running else 0,
            "serviceName": names.workers_service(name),
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},  # the operator replaces them, once the head has drained
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": _own(endpoint) | own},
            "template": gated(template) if group.has_gate else template,
        },
    }


def _own(endpoint: Endpoint) -> dict[str, str]:
    return {names.ENDPOINT_LABEL: names.label_value(endpoint.metadata.name)}


def _labelled(template: Object, labels: dict[str, str]) -> Object:
    return template | {"metadata": template["metadata"] | {"labels": template["metadata"]["labels"] | labels}}
