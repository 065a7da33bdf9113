"""The reasons why a member waits, in words for users.

No message holds an age or a countdown, so a status changes only when the facts do.
"""

from roundhouse.api.durations import format_duration
from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.packing import arrangements
from roundhouse.scheduler.placement import Placement
from roundhouse.scheduler.preemption import Candidate
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Backoff, Holder, WaitReason, devices_by_node
from roundhouse.scheduler.text import format_devices, format_names


def cannot_fit(snapshot: PoolSnapshot, member: Member) -> WaitReason | None:
    """Return why the member would not fit even an empty pool, or None if it would fit.

    A member whose pods are not known yet gets a reason too, but with `never_fits` left False.
    """
    if not member.pod_requests:
        return WaitReason("what its pods need is not known yet")
    needs = f"it needs {_describe_need(member)}"
    if member.devices_per_replica > snapshot.capacity:
        return WaitReason(f"{needs}, and the pool's capacity is {snapshot.capacity}", never_fits=True)
    offered = {name: node.devices for name, node in snapshot.nodes.items()}
    if next(arrangements(member.pod_requests, offered), None) is not None:
        return None

    usable_sizes = [offered[name] for name in _usable_nodes(snapshot, member)]
    if not any(offered.values()):
        cause = "the pool's nodes offer none"
    elif not usable_sizes:
        cause = "its node selector, affinity, tolerations or volumes rule out every node of the pool"
    elif len(member.pod_requests) == 1:
        cause = f"the largest node that it can use has {max(usable_sizes)}"
    else:
        cause = f"they do not fit the nodes that it can use, which have {sum(usable_sizes)} in all"
    return WaitReason(f"{needs}, and {cause}", never_fits=True)


def blocked(snapshot: PoolSnapshot, member: Member) -> WaitReason:
    """Return the reason for a queued member that no allowed preemption can help.

    The message lists everything that is in the member's way.
    """
    usable = _usable_nodes(snapshot, member)
    # Under a capacity, a holder on any node is in the way.
    in_the_way = [
        snapshot.members[holder.member]
        for holder in snapshot.holders.values()
        if snapshot.rules.capacity is not None or not set(holder.nodes).isdisjoint(usable)
    ]
    names_by_cause = {
        "pinned members hold devices": [other.name for other in in_the_way if other.pinned],
        "members of higher priority hold devices": [
            other.name for other in in_the_way if other.priority > member.priority and not other.pinned
        ],
        "pods outside the pool hold devices": [
            node for node in usable if snapshot.nodes[node].foreign_devices
        ],
        "nodes are cordoned or not ready": [node for node in usable if not snapshot.nodes[node].is_open],
    }
    backoff = snapshot.backoffs.get(member.name)
    if backoff and snapshot.now < backoff.evict_at:
        names_by_cause["it displaces nobody for now, as its last pod was not scheduled"] = list(backoff.nodes)

    causes = []
    for cause, names in names_by_cause.items():
        if any(names):
            causes.append(f"{cause} ({format_names(names)})")
        elif names:  # only the node ANYWHERE, which has no name to show
            causes.append(cause)
    return WaitReason(f"waiting for {_describe_need(member)}: {'; '.join(causes)}")


def queued(
    snapshot: PoolSnapshot, placement: Placement, reserved_by: dict[str, str], has_pod_to_stop: bool
) -> WaitReason:
    """Return the reason for a queued member that will get `placement` later.

    `reserved_by` maps each reserved node to the member, earlier in the queue, that reserved it.
    `has_pod_to_stop` says that an old pod of this member must begin to terminate first.
    """
    protected = [victim for victim in placement.victims if victim.preemptible_at > snapshot.now]
    ahead = [reserved_by[node] for node in devices_by_node(placement.seats) if node in reserved_by]
    if protected and not ahead:
        message = "waiting for " + format_names(_describe_protection(snapshot, each) for each in protected)
    elif has_pod_to_stop and not ahead:
        message = "waiting for its own last pod to stop"
    else:
        message = f"waiting in the queue behind {format_names(ahead or reserved_by.values())}"
    not_before = max((victim.preemptible_at for victim in protected if victim.is_ready), default=None)
    return WaitReason(message, not_before=not_before)


def draining(snapshot: PoolSnapshot, holder: Holder) -> WaitReason:
    """Return the reason for a replica whose granted devices are not free yet.

    The message names the members whose stopping pods (leavers) are on the replica's nodes. If there are none
    on those nodes, it names the members of all leavers.
    """
    on_same_nodes = [leaver for leaver in snapshot.leavers if leaver.seat.node in holder.nodes]
    names = sorted(leaver.member for leaver in on_same_nodes or snapshot.leavers)
    if not names:
        return WaitReason(f"waiting for room under the pool's capacity of {snapshot.capacity}")
    leavers = format_names("its own last pod" if name == holder.member else name for name in names)
    return WaitReason(f"waiting for {leavers} to finish running requests and stop")


def backing_off(backoff: Backoff) -> WaitReason:
    """Return the reason for a member whose last pod Kubernetes' scheduler did not bind."""
    where = f" on {backoff.nodes[-1]}" if backoff.nodes and backoff.nodes[-1] else ""
    return WaitReason(
        f"its pod was not scheduled{where} although devices were free, and it will be tried again;"
        " check that the node has the CPU, memory and volumes that it asks for"
    )


def no_held_request(member: Member) -> WaitReason:
    """Return the reason for a member that finds no free devices, and needs a queued request to preempt."""
    need = _describe_need(member)
    return WaitReason(f"waiting for {need} to come free; it displaces others only for a request")


def _describe_protection(snapshot: PoolSnapshot, victim: Candidate) -> str:
    """Return what must happen before the victim may be preempted, in words that follow "waiting for"."""
    name = victim.member.name
    if not victim.is_ready:
        return f"{name} to load and serve its requests"
    if victim.member.has_held_requests:
        return f"{name} to serve the requests that waited for it"
    return f"{name} to have had its minResidency of {format_duration(snapshot.rules.min_residency)}"


def _describe_need(member: Member) -> str:
    """Return what one replica needs, as "1 device" or "4 devices for 2 pods"."""
    pods = sum(1 for request in member.pod_requests if request.devices)
    devices = format_devices(member.devices_per_replica)
    return f"{devices} for {pods} pods" if pods > 1 else devices


def _usable_nodes(snapshot: PoolSnapshot, member: Member) -> list[str]:
    """Return the pool's nodes on which at least one of the member's pods with devices may run."""
    requests = [request for request in member.pod_requests if request.devices]
    return [node for node in snapshot.nodes if any(request.allows(node) for request in requests)]
