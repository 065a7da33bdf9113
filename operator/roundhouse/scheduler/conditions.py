"""A pool's capacity and conditions."""

from math import ceil

from roundhouse.api.durations import worded
from roundhouse.api.status import Reason
from roundhouse.scheduler.snapshot import Books, listed, load_of
from roundhouse.scheduler.state import Decision

Verdict = tuple[bool, Reason, str]


def capacity_of(books: Books) -> int:
    """Where no new pod can go, only what members already hold counts."""
    stranded = load_of(seat for seat in books.seats() if seat.pod and not books.is_open(seat.node))
    offered = sum(max(0, free) for free in books.room_beside([]).nodes.values())
    return int(min(offered + stranded.total(), books.cap))


def verdicts(books: Books, decision: Decision, problem: str | None) -> dict[str, Verdict]:
    if problem:
        return _unusable(Reason.INVALID_SPEC, problem)
    if not capacity_of(books):
        return _unusable(Reason.NO_DEVICES, _why_no_devices(books))
    ready = True, Reason.SERVING, ""
    if late := _late(books, decision):
        names = listed(f"{name} ({worded(books.members[name].wake_timeout)})" for name in late)
        message = (
            f"the queue is not served within the wakeTimeout of {names};"
            " add devices, lower minResidency or raise scaling.wakeTimeout"
        )
        return {"Ready": ready, "Degraded": (True, Reason.SLOW_CYCLE, message)}
    return {"Ready": ready, "Degraded": (False, Reason.HEALTHY, "")}


def _unusable(reason: Reason, message: str) -> dict[str, Verdict]:
    return {"Ready": (False, reason, message), "Degraded": (True, reason, message)}


def _why_no_devices(books: Books) -> str:
    offering = [node for node in books.nodes.values() if node.devices]
    if not offering:
        return "no node of the pool offers its devices; check nodeSelector, and that the device plugin runs"
    if not any(node.is_open for node in offering):
        names = listed(node.name for node in offering)
        return f"its nodes are cordoned, not ready or have no healthy device: {names}"
    return "pods outside the pool hold all of its devices"


def _late(books: Books, decision: Decision) -> list[str]:
    """Those who have outwaited their timeout, and those who would even if loading took no time."""
    pinned = sum(grant.devices for grant in books.grants.values() if books.members[grant.member].pinned)
    shared = max(1, capacity_of(books) - pinned)
    late = []
    for name in books.replicas():
        member = books.members[name]
        since = member.waiting_since
        if name in decision.waits and since is not None and books.now >= since + member.wake_timeout:
            late.append(name)
    ahead = 0
    for place in books.line():
        member, wait = books.members[place.member], decision.waits.get(place.member)
        if wait is None or wait.never_fits:
            continue
        earliest = max(place.since, wait.not_before or 0)
        if place.reserved:
            ahead += sum(part.devices for part in member.parts)
            earliest += (ceil(ahead / shared) - 1) * books.rules.min_residency
        if max(books.now, earliest) >= place.since + member.wake_timeout:
            late.append(member.name)
    return late
