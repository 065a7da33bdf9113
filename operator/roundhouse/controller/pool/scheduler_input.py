"""Turns a pool's endpoints, pods and nodes into the scheduler's inputs. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundhouse.api.names import (
    ENDPOINT_LABEL,
    FETCH_ROLE,
    GROUP_LABEL,
    HEAD_ROLE,
    RELEASED_TO_ANNOTATION,
    WORKER_SET_LABEL,
    FullName,
    Object,
    label_value,
)
from roundhouse.api.objects import KubeObject, Pod
from roundhouse.api.pool import Pool
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.allocation.messages import AllocationRequest
from roundhouse.scheduler.inputs import ANYWHERE, Member, MemberPod, Node, PodRequest
from roundhouse.scheduler.nodes import devices_held, nodes_offering, usable_nodes
from roundhouse.scheduler.status import granted_replicas


class MemberInput:
    """What the operator has observed of one endpoint that names the pool."""

    def __init__(
        self, namespace: str, name: str, request: AllocationRequest | None, demand: Demand, pods: list[Object]
    ) -> None:
        self.key = (namespace, name)
        self.namespace = namespace
        self.name = name
        self.full_name = str(FullName(name, namespace))
        self.request = request
        """None until the endpoint has been reconciled."""
        self.demand = demand
        self.pods = [Pod.parse(pod) for pod in pods]


@dataclass(frozen=True)
class ClusterDevices:
    """The cluster's nodes, volumes and device-holding pods, cut down to the fields that pools need."""

    resource: str | None
    """The extended resource that counts the pool's devices. None if the pool does not track nodes."""
    nodes: Sequence[Object]
    volumes: Sequence[Object]
    pods: Sequence[Object]


def scheduler_nodes(pool: Pool, observed: list[MemberInput], cluster: ClusterDevices) -> list[Node]:
    """Return the pool's nodes, each with the devices that pods of non-members hold there.

    A pool that does not track nodes gets a single stand-in node, `ANYWHERE`, with the pool's whole
    capacity.
    """
    if cluster.resource is None:
        return [Node(ANYWHERE, pool.spec.capacity or 0)]
    member_labels = {(member.namespace, label_value(member.name)) for member in observed}
    foreign_pods = [
        pod.raw
        for pod in map(KubeObject.parse, cluster.pods)
        if (pod.namespace, pod.label(ENDPOINT_LABEL)) not in member_labels
    ]
    return nodes_offering(pool.spec.node_selector, cluster.resource, cluster.nodes, foreign_pods)


def scheduler_member(pool: Pool, observed: MemberInput, cluster: ClusterDevices) -> Member:
    """Return the scheduler's view of one member: its request, its demand and its pods.

    A member that has made no request yet is taken to want the replicas that the pool has already granted
    it.
    """
    request = observed.request
    pod_requests = _pod_requests(request, observed.namespace, cluster) if request else ()
    pods = _member_pods(observed.pods, pod_requests, cluster.resource)
    if request is None:
        return Member(
            observed.full_name, (), wanted=granted_replicas(pool.status, observed.full_name), pods=pods
        )
    return Member(
        name=observed.full_name,
        pod_requests=pod_requests,
        wanted=request.wanted,
        waiting_since=observed.demand.waiting_since if request.wanted else None,
        in_flight=observed.demand.in_flight,
        last_used=observed.demand.last_used,
        priority=request.priority,
        pinned=request.pinned,
        wake_timeout=request.wake_timeout,
        is_joining=request.is_joining,
        pods=pods,
        revision=KubeObject.parse(request.head_template).revision,
    )


def name_in_seat(pod: Pod) -> str:
    """Return the name by which the pool records the pod in a seat, which is one pod's grant of devices.

    A worker's name gets the start of its UID appended. That tells the worker from its replacement, to which
    the StatefulSet gives the same name although the old seat may not suit it.
    """
    return f"{pod.name}/{pod.uid[:8]}" if pod.label(WORKER_SET_LABEL) else pod.name


def _pod_requests(
    request: AllocationRequest, namespace: str, cluster: ClusterDevices
) -> tuple[PodRequest, ...]:
    """Return what each pod of one replica needs: the head first, then the workers."""
    pod_requests = [
        PodRequest(HEAD_ROLE, request.devices, _allowed_nodes(request.head_template, namespace, cluster))
    ]
    for workers in request.workers:
        nodes = _allowed_nodes(workers.pod, namespace, cluster)
        pod_requests += [
            PodRequest(_seat_kind(Pod.parse(workers.pod)), workers.devices, nodes)
        ] * workers.pods
    return tuple(pod_requests)


def _seat_kind(pod: Pod) -> str:
    """Return the pod's role, or "role/worker set" for a worker. The scheduler matches pods to seats by it."""
    return "/".join(filter(None, (pod.role, pod.label(WORKER_SET_LABEL))))


def _allowed_nodes(template: Object, namespace: str, cluster: ClusterDevices) -> frozenset[str]:
    """Return the nodes on which a pod made from this template may run.

    For a pool that does not track nodes, the result is only the stand-in node `ANYWHERE`.
    """
    if cluster.resource is None:
        return frozenset({ANYWHERE})
    volumes = [each for each in cluster.volumes if each["spec"]["claimRef"].get("namespace") == namespace]
    return usable_nodes(template["spec"], cluster.nodes, volumes)


def _member_pods(
    pods: list[Pod], pod_requests: Sequence[PodRequest], resource: str | None
) -> tuple[MemberPod, ...]:
    """Return the member's pods that need a seat: those with devices, and all pods of a group.

    A seat is one pod's grant of devices. `resource` is the extended resource that counts the devices, or
    None if the pool does not track nodes. A pod that has a node is then placed on the stand-in node
    `ANYWHERE`.
    """
    requested_devices = {request.kind: request.devices for request in pod_requests}
    found = []
    for pod in pods:
        if pod.has_ended or pod.role == FETCH_ROLE:
            continue
        # Without an extended resource, the pod's spec does not say how many devices it has.
        devices = devices_held(pod.raw, resource) if resource else requested_devices.get(_seat_kind(pod), 1)
        is_in_group = bool(pod.label(GROUP_LABEL))  # such a pod has a gate even without devices
        if not devices and not is_in_group:
            continue
        node = pod.node_name or pod.annotations.get(RELEASED_TO_ANNOTATION)
        found.append(
            MemberPod(
                name=name_in_seat(pod),
                kind=_seat_kind(pod),
                devices=devices,
                node=node if resource or node is None else ANYWHERE,
                is_bound=bool(pod.node_name),
                is_terminating=pod.is_terminating,
                ready_since=pod.ready_since,
                group=pod.group if is_in_group else None,
            )
        )
    return tuple(found)
