"""Turns a pool's decision into the result for each member. Nothing here does I/O."""

from dataclasses import replace

from roundhouse.controller.allocation.messages import AllocationRequest, AllocationResult
from roundhouse.scheduler.inputs import ANYWHERE, Member
from roundhouse.scheduler.reporting import messages
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Decision, PoolState, WaitReason

_OUTDATED_REVISION = "its pods were made before the pool's `sharing` was turned on or off"


def allocation_result(
    snapshot: PoolSnapshot,
    decision: Decision,
    member: Member,
    request: AllocationRequest,
    refusal: str | None,
) -> AllocationResult:
    """Return the result of the member's request. `refusal` is why one of its pods could not be changed."""
    if not member.pod_requests:
        return AllocationResult(request, wait_message=_OUTDATED_REVISION, refusal=refusal)
    if request.wanted:
        reason = WaitReason(refusal) if refusal else decision.wait_reasons.get(member.name)
    else:
        # A member that asks for no replica yet is told if it can never fit, so that it downloads nothing.
        reason = messages.cannot_fit(snapshot, member)
    large_enough = {name for name, node in snapshot.nodes.items() if node.devices >= request.devices}
    return AllocationResult(
        request,
        nodes=member.pod_requests[0].nodes & (large_enough - {ANYWHERE}),
        wait_message=reason.message if reason else None,
        never_fits=reason is not None and reason.never_fits,
        awaits_node_check=reason is not None and reason.awaits_node_check,
        refusal=refusal,
    )


def as_unstored(result: AllocationResult, member: str, stored: PoolState, refusal: str) -> AllocationResult:
    """Return the result as it stands if the pool's status still has the state `stored`, because of `refusal`.

    The refusal becomes the wait message of a member that cannot start before the status is written.
    """
    may_start = any(holder.member == member and not holder.empty_seats for holder in stored.holders)
    if may_start or result.never_fits or not result.request.wanted:
        return replace(result, is_stored=False)
    return replace(result, is_stored=False, wait_message=refusal)
