"""Finds the ways to put the pods of one replica on nodes. A seat is one pod's devices on one node."""

from collections.abc import Iterator, Sequence

from roundhouse.scheduler.inputs import ANYWHERE, PodRequest
from roundhouse.scheduler.state import Seat

# This is bin packing, so the search must end somewhere. Pods of one size never come near the limit.
_MAX_DEAD_ENDS = 2_000


def arrangements(requests: Sequence[PodRequest], free: dict[str, int]) -> Iterator[tuple[Seat, ...]]:
    """Yield each way to put all the pods on nodes, as one seat for each pod.

    `free` maps each node to its number of free devices. Arrangements on the first nodes of `free` come first.
    A pod that needs no device gets a seat on no particular node, so Kubernetes' scheduler chooses its node.
    """
    with_devices = [request for request in requests if request.devices]
    with_devices.sort(key=lambda request: (-request.devices, request.kind))
    seats_without_devices = tuple(Seat(each.kind, 0, ANYWHERE) for each in requests if not each.devices)
    if not with_devices:
        yield seats_without_devices
        return
    for seats in _search(with_devices, free):
        yield (*seats, *seats_without_devices)


def _search(requests: Sequence[PodRequest], free: dict[str, int]) -> Iterator[tuple[Seat, ...]]:
    """Yield each way to seat all the requests, by a depth-first search that seats one request per level.

    `free` maps each node to its number of free devices. The search gives up after `_MAX_DEAD_ENDS` dead ends.
    """
    remaining = dict(free)
    seats: list[Seat] = []
    untried_by_level = [_fitting_nodes(requests, list(free), remaining)]
    dead_ends = 0
    while untried_by_level and dead_ends < _MAX_DEAD_ENDS:
        if len(seats) == len(untried_by_level):  # undo this level's last choice
            undone = seats.pop()
            remaining[undone.node] += undone.devices
        nodes = untried_by_level.pop()
        if not nodes:
            continue
        untried_by_level.append(nodes[1:])
        request = requests[len(seats)]
        seats.append(Seat(request.kind, request.devices, nodes[0], share=request.share))
        remaining[nodes[0]] -= request.devices

        unseated = requests[len(seats) :]
        if not unseated:
            yield tuple(seats)
            continue
        # Equal pods are seated only in the order of the nodes, which leaves out mere permutations.
        allowed = nodes if unseated[0] == request else list(free)
        fitting = _fitting_nodes(unseated, allowed, remaining)
        untried_by_level.append(fitting)
        if not fitting:
            dead_ends += 1


def _fitting_nodes(unseated: Sequence[PodRequest], nodes: list[str], free: dict[str, int]) -> list[str]:
    """Return those of `nodes` that can take the first unseated pod, given each node's `free` devices.

    The list is empty if those nodes lack room for all the unseated pods that make the same request.
    """
    request = unseated[0]
    fitting = [node for node in nodes if free[node] >= request.devices and request.allows(node)]
    possible_seats = sum(free[node] // request.devices for node in fitting)
    return fitting if possible_seats >= unseated.count(request) else []
