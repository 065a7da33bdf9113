"""Decides which preempted members keep their pod on standby.

Two sums must hold. On each device, the holders' shares and the standby pods' remainders must fit the device's
memory. On each node, the host memory that pods take for standby must fit the pool's `standbyMemory`. When a
sum overflows, the member that has been on standby longest loses its pod. A holder is a replica that has been
granted devices, and a remainder is the device memory that a suspended pod keeps.
"""

from collections import Counter
from collections.abc import Mapping

from roundhouse.api.quantities import format_quantity
from roundhouse.scheduler.places import devices_of, node_of
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import StandbyPod


def end_unwanted_standbys(snapshot: PoolSnapshot) -> None:
    """End the standby of each pod that its member or its pool no longer wants to resume."""
    for standby in list(snapshot.standby.values()):
        if why := _why_unwanted(snapshot, standby):
            snapshot.end_standby(standby.member, why)


def _why_unwanted(snapshot: PoolSnapshot, standby: StandbyPod) -> str | None:
    """Return why the standby pod will never be resumed, or None if it may be."""
    member, seat = snapshot.members[standby.member], standby.seat
    pod = snapshot.pod_in(member.name, seat)
    if snapshot.standby_memory is None:
        return "the pool has no sharing.standbyMemory"
    if snapshot.holders_of(member.name):
        return "another replica of it has devices"
    if not snapshot.places.withdrawn.isdisjoint(devices_of(seat)):
        return f"node {seat.node} has lost devices"
    if 0 < snapshot.places.memory_for(seat.share, seat.node) < seat.memory:
        return "the pool's sharing.deviceMemory was lowered"
    if pod is None or not member.pod_requests:
        return None  # what the member wants is not known yet
    if pod.revision != member.revision:
        return "it has a new revision"
    return None if member.may_be_on_standby else "it was unloaded or stopped, or has reached its idleTimeout"


def enforce_standby_limits(snapshot: PoolSnapshot) -> None:
    """End as many standbys as the devices' memory, the nodes' host memory and the pool's capacity require."""
    if not snapshot.standby:
        return
    _enforce_capacity(snapshot)
    _enforce_device_memory(snapshot)
    _enforce_host_memory(snapshot)


def host_memory_of_holders(snapshot: PoolSnapshot) -> Counter[str]:
    """Return, by node, the host memory that holders' pods take while resuming, or keep after a standby."""
    memory: Counter[str] = Counter()
    for holder in snapshot.holders.values():
        pod = snapshot.pod_in(holder.member, holder.seats[0]) if holder.seats else None
        if pod and (pod.keeps_host_memory or holder.standby_since is not None):
            memory[holder.seats[0].node] += pod.host_memory
    return memory


def host_memory_of(snapshot: PoolSnapshot, standby: StandbyPod) -> int:
    """Return the bytes of its node's `standbyMemory` that a standby pod takes."""
    pod = snapshot.pod_in(standby.member, standby.seat)
    return pod.host_memory if pod else 0


def _enforce_capacity(snapshot: PoolSnapshot) -> None:
    """End standbys on devices without a holder, the oldest first, if the pool would exceed its capacity."""
    if snapshot.rules.capacity is None:
        return
    kept = set(snapshot.granted_room)
    for standby in reversed(list(snapshot.standby.values())):
        added = set(devices_of(standby.seat)) - kept
        if added and len(kept) + len(added) > snapshot.capacity:
            why = f"the pool's capacity is {snapshot.capacity}, and other devices are in use"
            snapshot.end_standby(standby.member, why)
        else:
            kept |= added


def _enforce_device_memory(snapshot: PoolSnapshot) -> None:
    """End standbys on each device on which the shares and the remainders do not fit together."""
    for place, size in snapshot.places.sizes.items():
        remainders = {each.member: snapshot.remainder_of(each) for each in snapshot.standby_on(place)}
        for member in _overflow(remainders, size - snapshot.granted_memory[place]):
            why = (
                f"its device on {node_of(place)} has no room for the {format_quantity(remainders[member])}"
                " that it keeps there; lower the members' accelerator.memory, or add devices"
            )
            snapshot.end_standby(member, why)


def _enforce_host_memory(snapshot: PoolSnapshot) -> None:
    """End standbys on each node on which the pods take more host memory than the pool's `standbyMemory`."""
    allowed = snapshot.standby_memory or 0
    by_node: dict[str, dict[str, int]] = {}
    for standby in snapshot.standby.values():
        by_node.setdefault(standby.seat.node, {})[standby.member] = host_memory_of(snapshot, standby)
    of_holders = host_memory_of_holders(snapshot)
    for node, sizes in by_node.items():
        for member in _overflow(sizes, allowed - of_holders[node]):
            why = (
                f"the pool's sharing.standbyMemory of {format_quantity(allowed)} has no room on {node} for"
                f" the {format_quantity(sizes[member])} that it takes; raise sharing.standbyMemory"
            )
            snapshot.end_standby(member, why)


def _overflow(sizes: Mapping[str, int], room: int) -> list[str]:
    """Return the members that must lose their standby, so that the `sizes` of the others fit in `room`.

    `sizes` has the member that has been on standby longest first, and members are dropped in that order. A
    member that would not fit even alone is dropped before all others, since dropping them could not save it.
    A member that takes no memory stays.
    """
    excess = sum(sizes.values()) - room
    going = []
    for member in sorted(sizes, key=lambda each: sizes[each] <= room):
        if excess <= 0:
            break
        if sizes[member]:
            going.append(member)
            excess -= sizes[member]
    return going
