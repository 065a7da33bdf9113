"""Applies a pool's quotas: what each namespace is guaranteed, and what it may not exceed.

Amounts are in parts of a device (`PARTS_PER_DEVICE`). A namespace is charged for the replicas that have been
granted devices, and not for pods on standby.
"""

from math import inf

from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.places import PARTS_PER_DEVICE, Place
from roundhouse.scheduler.snapshot import PoolSnapshot


def limit(snapshot: PoolSnapshot, namespace: str) -> float:
    """Return the most parts of a device that the namespace may hold. Infinite if it has no limit."""
    quota = snapshot.rules.quotas.get(namespace)
    return inf if quota is None or quota.limit is None else round(quota.limit * PARTS_PER_DEVICE)


def guarantee(snapshot: PoolSnapshot, namespace: str) -> int:
    """Return the parts of a device that the namespace gets on demand."""
    quota = snapshot.rules.quotas.get(namespace)
    return round(quota.guaranteed * PARTS_PER_DEVICE) if quota else 0


def left_under_limit(snapshot: PoolSnapshot, namespace: str) -> float:
    """Return the parts of a device that the namespace may still be granted. Negative above its limit."""
    return limit(snapshot, namespace) - snapshot.granted_parts[namespace]


def least_parts(snapshot: PoolSnapshot, member: Member) -> int:
    """Return the parts of a device that one replica of the member takes on the largest devices it can use."""
    places = snapshot.places
    return sum(
        places.parts_of(request, max(request.nodes, key=places.device_memory, default=""))
        for request in member.pod_requests
    )


def is_within_guarantee(snapshot: PoolSnapshot, member: Member) -> bool:
    """Return whether the member's namespace would stay within its guarantee if granted one more replica."""
    unused = _unused_guarantee(snapshot, member.namespace)
    return unused > 0 and least_parts(snapshot, member) <= unused


def places_beyond_guarantee(snapshot: PoolSnapshot, member: Member) -> set[Place]:
    """Return the places where one more replica of the member would exceed its namespace's guarantee.

    A share is a larger fraction of a smaller device, so a guarantee may cover it on some nodes only.
    """
    places = snapshot.places
    unused = _unused_guarantee(snapshot, member.namespace)
    nodes = [
        node
        for node in places.on_node
        if sum(places.parts_of(request, node) for request in member.pod_requests) > unused
    ]
    return set(places.on_nodes(nodes))


def _unused_guarantee(snapshot: PoolSnapshot, namespace: str) -> int:
    """Return the parts of a device that are left of the namespace's guarantee. Negative if it borrows."""
    return guarantee(snapshot, namespace) - snapshot.granted_parts[namespace]
