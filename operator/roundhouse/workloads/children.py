"""The objects that an endpoint owns."""

from dataclasses import dataclass, field

from roundhouse.api import names
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import Object
from roundhouse.engines.registry import ENGINES
from roundhouse.workloads.labels import common_labels, head_selector
from roundhouse.workloads.pod.probes import STARTUP_SECONDS
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import gated


@dataclass(frozen=True)
class Size:
    """What sleep, autoscaling and a pool make of the Deployment."""

    replicas: int
    labels: dict[str, str] = field(default_factory=dict)
    has_gate: bool = False


def children(
    endpoint: Endpoint, revision: Revision, config: ClusterConfig, home: str, size: Size | None = None
) -> list[Object]:
    """In the order to apply them: pods come last, behind their policy. `home` is Roundhouse's namespace."""
    pods = deployment(endpoint, revision, size or Size(endpoint.spec.replicas))
    return [*surroundings(endpoint, revision, config, home, pods["spec"]["replicas"]), pods]


def surroundings(
    endpoint: Endpoint, revision: Revision, config: ClusterConfig, home: str, replicas: int
) -> list[Object]:
    """All but what makes pods."""
    objects = [_service(endpoint)]
    if config.network_policy.enabled:
        objects.append(_network_policy(endpoint, config, home))
    if endpoint.spec.replicas and endpoint.spec.most_replicas > 1:
        objects.append(_disruption_budget(endpoint, revision, replicas))
    parts = [part | {"metadata": child_metadata(endpoint) | part["metadata"]} for part in revision.parts]
    return objects + parts


def stored_revision(endpoint: Endpoint, revision: Revision) -> Object:
    metadata = child_metadata(endpoint, {names.REVISION_LABEL: revision.id}, suffix=revision.id)
    head = {"apiVersion": "apps/v1", "kind": "ControllerRevision", "metadata": metadata}
    return head | {"revision": endpoint.metadata.generation, "data": revision.dump()}


def child_metadata(endpoint: Endpoint, labels: dict[str, str] | None = None, suffix: str = "") -> Object:
    own = endpoint.metadata
    metadata: Object = {
        "name": names.child_name(own.name, suffix),
        "namespace": own.namespace,
        "labels": common_labels(own.name) | (labels or {}),
    }
    if own.uid:
        owner = {"apiVersion": endpoint.api_version, "kind": endpoint.kind, "name": own.name, "uid": own.uid}
        metadata["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
    return metadata


def deployment(endpoint: Endpoint, revision: Revision, size: Size) -> Object:
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": child_metadata(endpoint, {names.REVISION_LABEL: revision.id} | size.labels),
        "spec": {
            "replicas": size.replicas,
            "selector": {"matchLabels": head_selector(endpoint.metadata.name)},
            "strategy": _strategy(endpoint, revision, size.replicas),
            "progressDeadlineSeconds": STARTUP_SECONDS,
            "revisionHistoryLimit": 1,
            "template": gated(revision.pod) if size.has_gate else revision.pod,
        },
    }


def _strategy(endpoint: Endpoint, revision: Revision, replicas: int) -> Object:
    strategy = endpoint.spec.rollout.strategy or ("Surge" if _can_surge(revision) else "Replace")
    if strategy == "Surge":
        return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    if replicas > 1:
        return {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    # A rolling update makes the new pod while the old one still counts against a quota, then backs off.
    return {"type": "Recreate"}


def _can_surge(revision: Revision) -> bool:
    """A second pod would need a spare device, or might land on a node that cannot attach the cache."""
    modes = (part["spec"].get("accessModes") for part in revision.parts)
    return not revision.devices and ["ReadWriteOnce"] not in modes


def _service(endpoint: Endpoint) -> Object:
    port = {"name": names.HTTP_PORT_NAME, "port": 80, "protocol": "TCP", "targetPort": names.HTTP_PORT_NAME}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(endpoint),
        "spec": {"type": "ClusterIP", "selector": head_selector(endpoint.metadata.name), "ports": [port]},
    }


def _network_policy(endpoint: Endpoint, config: ClusterConfig, home: str) -> Object:
    roundhouse = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": home}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "roundhouse"}},
    }
    others = config.network_policy.extra_from
    rules = [{"from": [roundhouse, *others], "ports": [{"port": names.HTTP_PORT_NAME, "protocol": "TCP"}]}]
    # A rule without peers would admit everyone.
    if others and (metrics_port := ENGINES[endpoint.spec.engine].metrics_port):
        rules.append({"from": others, "ports": [{"port": metrics_port, "protocol": "TCP"}]})
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": child_metadata(endpoint),
        "spec": {
            "podSelector": {"matchLabels": head_selector(endpoint.metadata.name)},
            "policyTypes": ["Ingress"],
            "ingress": rules,
        },
    }


def _disruption_budget(endpoint: Endpoint, revision: Revision, replicas: int) -> Object:
    budget: Object = {"selector": {"matchLabels": head_selector(endpoint.metadata.name)}, "maxUnavailable": 1}
    if revision.workers:
        # As a number, since a group that is being replaced no longer counts among the expected pods.
        pods = replicas * (1 + sum(each.pods for each in revision.workers))
        own = {names.ENDPOINT_LABEL: names.label_value(endpoint.metadata.name)}
        in_group = [{"key": names.GROUP_LABEL, "operator": "Exists"}]
        budget = {
            "selector": {"matchLabels": own, "matchExpressions": in_group},
            "minAvailable": max(pods - 1, 0),
        }
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": child_metadata(endpoint),
        # A broken model must not block a node drain.
        "spec": budget | {"unhealthyPodEvictionPolicy": "AlwaysAllow"},
    }
