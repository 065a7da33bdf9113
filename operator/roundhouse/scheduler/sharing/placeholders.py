"""Decides which devices the pool holds. It holds each through a placeholder pod.

A holder is a replica that has been granted devices, and a seat is one pod's part of that grant.
"""

from roundhouse.scheduler.places import Place, devices_of
from roundhouse.scheduler.snapshot import PoolSnapshot


def devices_to_hold(snapshot: PoolSnapshot) -> set[Place]:
    """Return the devices that need a placeholder.

    A device with a member's pod on it is always included. More are added as far as the pool's capacity
    allows: first the devices of holders that still lack a pod, the oldest holder first, and then the faulty
    devices that members are leaving.
    """
    seats = [*snapshot.filled_seats(), *(each.seat for each in snapshot.ungranted_pods())]
    held = {place for seat in seats for place in devices_of(seat)}
    wanted = [
        {place for seat in empty_seats for place in devices_of(seat)}
        for holder in snapshot.holders.values()
        if (empty_seats := holder.empty_seats)
    ]
    for devices in (*wanted, *({place} for place in _faulty_devices(snapshot))):
        if len(held) + len(devices - held) <= snapshot.capacity:
            held |= devices
    return held


def _faulty_devices(snapshot: PoolSnapshot) -> list[Place]:
    """Return the held devices that a member avoids while it still lacks a pod.

    If their placeholders were removed, the device plugin could give the same devices to the next ones.
    """
    starting = [*snapshot.waiters, *(each.member for each in snapshot.holders.values() if each.empty_seats)]
    uuids = {uuid for name in starting for uuid in snapshot.members[name].avoided_devices}
    return [place for place, slot in snapshot.places.slots.items() if slot.uuid in uuids]
