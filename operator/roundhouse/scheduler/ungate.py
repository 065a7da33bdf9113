"""Lets gated pods go as soon as their devices are truly free."""

from dataclasses import replace

from roundhouse.scheduler.snapshot import Books, instant, load_of
from roundhouse.scheduler.state import Grant, Release, Seat


def stalled_grants(books: Books) -> list[int]:
    """Those whose devices a leaver still holds. Free ones go to the oldest grant that they complete."""
    held = [*(seat for seat in books.seats() if seat.pod), *(each.seat for each in books.leavers)]
    room = books.room_beside(held)
    free, total = room.nodes, room.total
    stalled = []
    for number, grant in books.grants.items():
        load = load_of(seat for seat in grant.seats if not seat.pod)
        if load and (load.total() > total or any(free.get(node, 0) < need for node, need in load.items())):
            stalled.append(number)
            continue
        total -= load.total()
        for node, need in load.items():
            free[node] -= need
    return stalled


def start(books: Books, stalled: list[int]) -> list[Release]:
    taken = {(grant.member, seat.pod) for grant in books.grants.values() for seat in grant.seats}
    taken |= {(each.member, each.seat.pod) for each in books.leavers}
    releases = []
    for number, grant in books.grants.items():
        seats = grant.seats
        if number not in stalled:
            seats = _filled(books, number, taken)
        books.grants[number] = _clocked(books, replace(grant, seats=seats), number in stalled)
        for seat in seats:
            if (pod := books.pod_in(grant.member, seat)) and pod.node is None:
                releases.append(Release(grant.member, pod.name, seat.node))
    return releases


def _filled(books: Books, number: int, taken: set[tuple[str, str | None]]) -> tuple[Seat, ...]:
    member, seats = books.grants[number].member, list(books.grants[number].seats)
    for index, seat in enumerate(seats):
        gated = [
            pod.name
            for pod in (() if seat.pod else books.members[member].pods)
            if (pod.kind, pod.devices) == (seat.kind, seat.devices)
            and not pod.is_stopping
            and (member, pod.name) not in taken
            and books.may_seat(number, seats, pod)
        ]
        if gated:
            taken.add((member, min(gated)))
            seats[index] = replace(seat, pod=min(gated))
    return tuple(seats)


def _clocked(books: Books, grant: Grant, is_stalled: bool) -> Grant:
    ready_since = books.ready_since(grant)
    if ready_since is not None and grant.ready_at is None:
        grant = replace(grant, ready_at=instant(min(ready_since, books.now)))
    if ready_since is not None and books.members[grant.member].waiting_since is None:
        return replace(grant, loading_since=None)
    if ready_since is None and grant.loading_since is None and not is_stalled:
        return replace(grant, loading_since=instant(books.now))
    return grant
