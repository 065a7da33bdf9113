"""A pool's members and nodes, as its planner takes them. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundhouse.api.names import (
    ENDPOINT_LABEL,
    FETCH_ROLE,
    GROUP_LABEL,
    HEAD_ROLE,
    RELEASED_TO_ANNOTATION,
    WORKER_SET_LABEL,
    Object,
    label_value,
)
from roundhouse.api.pods import group_of, has_ended, is_stopping, label_of, ready_since, revision_of, role_of
from roundhouse.api.pool import Pool
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.allocation.messages import Claim
from roundhouse.scheduler.inputs import ANYWHERE, Member, Node, Part, Pod
from roundhouse.scheduler.nodes import devices_held, nodes_of, usable_nodes
from roundhouse.scheduler.status import granted


@dataclass(frozen=True)
class Applicant:
    namespace: str
    name: str
    claim: Claim | None
    """None until it has had a pass."""
    demand: Demand
    pods: list[Object]

    @property
    def full_name(self) -> str:
        return f"{self.name}@{self.namespace}"


@dataclass(frozen=True)
class Premises:
    """The cluster's nodes, volumes and device-holding pods, cut down."""

    resource: str | None
    """What counts the pool's devices on a node. None where they are counted and not located."""
    nodes: Sequence[Object]
    volumes: Sequence[Object]
    holders: Sequence[Object]


def pool_nodes(pool: Pool, applicants: list[Applicant], premises: Premises) -> list[Node]:
    if premises.resource is None:
        return [Node(ANYWHERE, pool.spec.capacity or 0)]
    own = {(each.namespace, label_value(each.name)) for each in applicants}
    foreign = [
        pod
        for pod in premises.holders
        if (pod["metadata"]["namespace"], pod["metadata"].get("labels", {}).get(ENDPOINT_LABEL)) not in own
    ]
    return nodes_of(pool.spec.node_selector, premises.resource, premises.nodes, foreign)


def member_of(applicant: Applicant, pool: Pool, premises: Premises) -> Member:
    claim, demand = applicant.claim, applicant.demand
    parts = _parts(claim, applicant.namespace, premises) if claim else ()
    planned = {part.kind: part.devices for part in parts}
    holding = tuple(
        fact
        for pod in applicant.pods
        if not has_ended(pod) and role_of(pod) != FETCH_ROLE
        # A group's pod without devices has a gate too.
        if (fact := _pod(pod, planned, premises.resource)).devices or label_of(pod, GROUP_LABEL)
    )
    if claim is None:
        return Member(applicant.full_name, (), granted(pool.status, applicant.full_name), pods=holding)
    return Member(
        name=applicant.full_name,
        parts=parts,
        wanted=claim.wanted,
        waiting_since=demand.waiting_since if claim.wanted else None,
        in_flight=demand.in_flight,
        last_used=demand.last_used,
        priority=claim.priority,
        pinned=claim.pinned,
        wake_timeout=claim.wake_timeout,
        is_joining=claim.is_joining,
        pods=holding,
        revision=revision_of(claim.pod),
    )


def _parts(claim: Claim, namespace: str, premises: Premises) -> tuple[Part, ...]:
    parts = [Part(HEAD_ROLE, claim.devices, _usable(claim.pod, namespace, premises))]
    for each in claim.workers:
        parts += [Part(_kind(each.pod), each.devices, _usable(each.pod, namespace, premises))] * each.pods
    return tuple(parts)


def seat_name(pod: Object) -> str:
    """A StatefulSet gives a new pod the name of the old, whose place may not suit it."""
    name: str = pod["metadata"]["name"]
    return f"{name}/{pod['metadata']['uid'][:8]}" if label_of(pod, WORKER_SET_LABEL) else name


def _kind(pod: Object) -> str:
    return "/".join(filter(None, (role_of(pod), label_of(pod, WORKER_SET_LABEL))))


def _usable(template: Object, namespace: str, premises: Premises) -> frozenset[str]:
    if premises.resource is None:
        return frozenset({ANYWHERE})
    volumes = [each for each in premises.volumes if each["spec"]["claimRef"].get("namespace") == namespace]
    return usable_nodes(template["spec"], premises.nodes, volumes)


def _pod(pod: Object, planned: dict[str, int], resource: str | None) -> Pod:
    bound_to = pod["spec"].get("nodeName")
    node = bound_to or pod["metadata"].get("annotations", {}).get(RELEASED_TO_ANNOTATION)
    return Pod(
        name=seat_name(pod),
        kind=_kind(pod),
        devices=devices_held(pod, resource) if resource else planned.get(_kind(pod), 1),
        node=node if resource or node is None else ANYWHERE,
        is_bound=bool(bound_to),
        is_stopping=is_stopping(pod),
        ready_since=ready_since(pod),
        group=group_of(pod) if label_of(pod, GROUP_LABEL) else None,
    )
