"""Judges how the test request went: where its time was spent, or why it did not finish."""

from collections.abc import Sequence
from http import HTTPStatus

from roundhouse.api.errors import RoundhouseError
from roundhouse.cli.client.models import ModelState
from roundhouse.cli.commands.doctor.findings import Check, Finding, FindingState, broken, unknown, warning
from roundhouse.cli.commands.doctor.judge.advice import EndpointSetup, advise
from roundhouse.cli.commands.doctor.judge.breakdown import RequestTrace, Stage, break_down
from roundhouse.cli.commands.doctor.judge.hardware import is_slowdown


def judge_trace(trace: RequestTrace, setup: EndpointSetup, hardware: Sequence[Finding]) -> Finding:
    """Name the request's longest stage, with advice. `hardware` are the findings made during the request.

    It is a warning if most of the time went to queueing or the network, or if the hardware was at fault.
    """
    breakdown = break_down(trace)
    longest = breakdown.longest_stage
    advice = list(advise(breakdown, setup))
    is_slowed_by_hardware = longest in (Stage.PREFILL, Stage.DECODE) and any(map(is_slowdown, hardware))
    if is_slowed_by_hardware:
        cause = f"{longest}, which the hardware slows"
        advice.insert(0, "first see to the hardware's findings")
    elif longest is Stage.PREFILL and breakdown.prefill_may_hide_queue:
        cause = "prefill or the engine's queue"
    else:
        cause = longest
    stages = ", ".join(_format_stage(stage, seconds, trace) for stage, seconds in breakdown.seconds.items())
    message = f"most of {trace.total:.2f} s went to {cause}: {'; '.join([stages, *breakdown.notes])}"
    data = {
        "cause": "hardware" if is_slowed_by_hardware else longest,
        "seconds": {stage: round(seconds, 4) for stage, seconds in breakdown.seconds.items()},
        "promptTokens": trace.prompt_tokens,
        "completionTokens": trace.completion_tokens,
    }
    is_avoidable = is_slowed_by_hardware or longest in (Stage.QUEUEING, Stage.NETWORK)
    state = FindingState.WARNING if is_avoidable else FindingState.OK
    return Finding(Check.REQUEST, state, message, advice, data)


def _format_stage(stage: Stage, seconds: float, trace: RequestTrace) -> str:
    """Write a stage's time, and for prefill and decode its tokens a second."""
    decoded_tokens = (trace.completion_tokens or 1) - 1  # the first token comes from prefill
    tokens = {Stage.PREFILL: trace.prompt_tokens, Stage.DECODE: decoded_tokens}.get(stage)
    rate = f" ({tokens / seconds:.1f} tokens/s)" if tokens and seconds else ""
    return f"{stage} {seconds:.2f} s{rate}"


def judge_rerouted(served_by: str, seconds: float) -> Finding:
    """Report that another endpoint served the request, so that its timings say nothing about this one."""
    message = f"{served_by} answered in its place, by routing.weight or routing.fallback, in {seconds:.2f} s"
    return warning(Check.REQUEST, message, f"roundhouse doctor {served_by}")


def judge_timeout(
    endpoint: str, timeout: float, *, has_begun: bool, model: ModelState | None, other_requests: int
) -> Finding:
    """Judge a request that ran out of time. It is broken only if neither a wake nor a load explains that.

    `has_begun` says whether any of the reply arrived. `model` is the endpoint's latest entry in the listing.
    """
    limit = f"within {timeout:g} s"
    if has_begun:
        advice = "raise --timeout, or lower --max-tokens"
        return warning(Check.REQUEST, f"the answer did not end {limit}", advice)
    if model and not model.ready_replicas:
        return warning(Check.REQUEST, f"it did not wake {limit}: {model.step}", "raise --timeout")
    if model and (model.waiting or other_requests):
        load = f"{model.in_flight} requests are at its engines, and {model.waiting} in the gateway's queue"
        advice = "raise replicas or scaling.maxReplicas"
        return warning(Check.REQUEST, f"no answer began {limit}: {load}", advice)
    return broken(Check.REQUEST, f"no answer began {limit}", f"roundhouse logs {endpoint}")


def judge_error(error: RoundhouseError, status: int) -> Finding:
    """Judge a failed request by its HTTP status, which is 0 if no response began."""
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return warning(Check.REQUEST, f"it was turned away: {error}")
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return unknown(Check.REQUEST, error)
    if 400 <= status < 500:  # the request is at fault, and not the model
        advice = "if it is too long, give a short --prompt and fewer --max-tokens"
        return unknown(Check.REQUEST, error, advice)
    return broken(Check.REQUEST, str(error))
