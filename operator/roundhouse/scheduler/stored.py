"""Finds what a pool may still do while its status cannot be written."""

from dataclasses import replace

from roundhouse.api.status import Reason
from roundhouse.scheduler.state import Decision, EngineAction, PoolState

_TOWARDS_STANDBY = (EngineAction.DRAIN, EngineAction.SUSPEND)
# Any operator would delete such a pod, whatever the status says.
_UNAVOIDABLE_STOPS = (Reason.PLACEHOLDER_LOST, Reason.STANDBY_FAILED)


def within_stored_state(decision: Decision, stored: PoolState) -> Decision:
    """Return the decision with the state `stored`, and with only the actions that follow from that state too.

    So nothing is granted or evicted, but a swap that was stored earlier goes on.
    """
    seats = {(holder.member, seat.pod): seat for holder in stored.holders for seat in holder.seats}
    on_standby = {(each.member, each.seat.pod) for each in stored.standby}
    leaving = {(each.member, each.seat.pod) for each in stored.leavers}
    releases = [
        each
        for each in decision.releases
        if (seat := seats.get((each.member, each.pod))) and (seat.node, seat.slots) == (each.node, each.slots)
    ]
    pods_to_stop = [
        each
        for each in decision.pods_to_stop
        if (each.member, each.pod) in leaving or (each.cause and each.cause.reason in _UNAVOIDABLE_STOPS)
    ]
    engine_orders = [
        each
        for each in decision.engine_orders
        if (each.member, each.pod) in (on_standby if each.action in _TOWARDS_STANDBY else seats)
    ]
    return replace(
        decision,
        state=stored,
        preemptions=(),
        releases=tuple(releases),
        pods_to_stop=tuple(pods_to_stop),
        engine_orders=tuple(engine_orders),
    )
