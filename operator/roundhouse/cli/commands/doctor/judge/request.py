"""Judges how the test request went: where its time was spent, or why it did not finish."""

from collections.abc import Sequence
from http import HTTPStatus

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.client.models import ModelState
from roundhouse.cli.commands.doctor.findings import Check, Finding, FindingState, broken, unknown, warning
from roundhouse.cli.commands.doctor.judge.advice import EndpointSetup, advise
from roundhouse.cli.commands.doctor.judge.breakdown import RequestTrace, Stage, break_down
from roundhouse.cli.commands.doctor.judge.hardware import is_slowdown
from roundhouse.cli.commands.doctor.judge.load import Load

_WAKE_NOTES = {"cold": "it started cold", "standby": "it was resumed from standby"}


def judge_trace(trace: RequestTrace, setup: EndpointSetup, hardware: Sequence[Finding]) -> Finding:
    """Return a finding that names the request's longest stage, with advice on shortening that stage.

    `hardware` holds the findings about the hardware during the request. The result is a warning if the
    longest stage was queueing or the network, or if a hardware fault slowed that stage.
    """
    breakdown = break_down(trace)
    longest = breakdown.longest_stage
    advice = list(advise(breakdown, setup, trace.load))
    is_slowed_by_hardware = longest in (Stage.PREFILL, Stage.DECODE) and any(map(is_slowdown, hardware))
    if is_slowed_by_hardware:
        cause = f"{longest}, which the hardware slows"
        advice.insert(0, "first see to the hardware's findings")
    else:
        cause = longest
    stages = ", ".join(_format_stage(stage, seconds, trace) for stage, seconds in breakdown.seconds.items())
    wake = ("standby" if setup.is_on_standby else "cold") if trace.was_asleep else None
    notes = [_WAKE_NOTES[wake]] if wake else []
    if trace.load.requests:
        notes.append(trace.load.describe())
    notes += breakdown.notes
    message = f"most of {trace.total:.2f} s went to {cause}: {'; '.join([stages, *notes])}"
    data = {
        "cause": "hardware" if is_slowed_by_hardware else longest,
        "seconds": {stage: round(seconds, 4) for stage, seconds in breakdown.seconds.items()},
        "wake": wake,
        "promptTokens": trace.prompt_tokens,
        "completionTokens": trace.completion_tokens,
        **_load_data(trace.load),
    }
    is_avoidable = is_slowed_by_hardware or longest in (Stage.QUEUEING, Stage.NETWORK)
    state = FindingState.WARNING if is_avoidable else FindingState.OK
    return Finding(Check.REQUEST, state, message, advice, data)


def _load_data(load: Load) -> Object:
    return {"otherRequests": load.requests, "otherRequestsByKey": dict(load.by_key)}


def _format_stage(stage: Stage, seconds: float, trace: RequestTrace) -> str:
    """Format a stage's name and time. Prefill and decode also get their rate in tokens a second."""
    decoded_tokens = (trace.completion_tokens or 1) - 1  # the first token comes from prefill
    tokens = {Stage.PREFILL: trace.prompt_tokens, Stage.DECODE: decoded_tokens}.get(stage)
    rate = f" ({tokens / seconds:.1f} tokens/s)" if tokens and seconds else ""
    return f"{stage} {seconds:.2f} s{rate}"


def judge_rerouted(served_by: str, seconds: float) -> Finding:
    """Warn that another endpoint, `served_by`, answered the test request in place of the one under test."""
    message = f"{served_by} answered in its place, by routing.weight or routing.fallback, in {seconds:.2f} s"
    return warning(Check.REQUEST, message, f"roundhouse doctor {served_by}")


def judge_timeout(
    endpoint: str, timeout: float, *, has_begun: bool, model: ModelState | None, load: Load
) -> Finding:
    """Judge a test request to `endpoint` that did not finish within `timeout` seconds.

    The finding is a warning if the reply had begun (`has_begun`), the endpoint was still waking, or it was
    busy with other requests. Otherwise the finding is broken. `model` is the endpoint's latest state as the
    gateway reported it, if known.
    """
    limit = f"within {timeout:g} s"

    def timed_out(message: str, advice: str) -> Finding:
        if load.requests:
            message = f"{message}; {load.describe()}"
        return Finding(Check.REQUEST, FindingState.WARNING, message, [advice], _load_data(load))

    if has_begun:
        return timed_out(f"the answer did not end {limit}", "raise --timeout, or lower --max-tokens")
    if model and not model.ready_replicas:
        return timed_out(f"it did not wake {limit}: {model.step}", "raise --timeout")
    if model and (model.waiting or load.requests):
        where = f"{model.in_flight} requests are at its engines, and {model.waiting} in the gateway's queue"
        return timed_out(f"no answer began {limit}: {where}", "raise replicas or scaling.maxReplicas")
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
