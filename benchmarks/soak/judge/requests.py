"""Checks that every request was answered whole, unless a fault hit the very process that had it."""

from collections import Counter

from benchmarks.soak.judge.check import Check
from benchmarks.soak.records import ENGINES, SCRIPTED, Fault, LoggedRequest, Request, Run, Target

# What an engine has sent before it is hit may take this long to be read by a busy gateway.
_READ_SECONDS = 1
MAX_MOVE_SECONDS = 15
"""How long a request may wait for an answer to begin while one of its endpoint's replicas is frozen."""


def check_answers(run: Run, min_requests: int) -> Check:
    lines = {line.id: line for line in run.access_log}
    lost = [request for request in run.requests if request.problem]
    excused: Counter[Fault] = Counter()
    problems = []
    for request in lost:
        line = lines.get(request.id)
        if fault := next((each for each in run.faults if was_hit(request, line, each)), None):
            excused[fault] += 1
        else:
            problems.append(_describe_loss(run, request, line))
    figures = [
        f"{run.sent_count:,} sent, {len(run.requests) - len(lost):,} answered whole, "
        f"{excused.total()} broken off by a fault, {len(problems)} lost otherwise",
        *(f"{excused[fault]} broken off by the {fault}" for fault in run.faults),
    ]

    if len(run.requests) != run.sent_count:
        problems.append(f"{run.sent_count:,} requests were sent, but {len(run.requests):,} have a result")
    if run.sent_count < min_requests:
        problems.append(f"only {run.sent_count:,} of at least {min_requests:,} requests were sent")
    # These processes always have streams, so a kill that broke none has missed.
    problems += [
        f"the {fault} broke no request, so it has tested nothing"
        for fault in run.faults
        if fault.is_kill and fault.process.target in (Target.GATEWAY, Target.SCRIPTED_ENGINE)
        if not excused[fault]
    ]
    return Check(
        "Every request is answered whole, unless it had begun on a process that was hit", figures, problems
    )


def was_hit(request: Request, line: LoggedRequest | None, fault: Fault) -> bool:
    """Return whether the request was on the fault's process when that was hit, and ended with the fault.

    A request is on a gateway from its connection on. It is on an engine only once the engine has begun to
    answer, because until then the gateway can send it elsewhere. The operator and the API server have none.
    """
    was_open = request.sent_at <= fault.hit_at and request.ended_at >= fault.began_at
    has_outlasted_freeze = fault.thawed_at is not None and request.ended_at > fault.thawed_at
    if not was_open or has_outlasted_freeze:
        return False
    if fault.process.target is Target.GATEWAY:
        return request.gateway == fault.process.address
    if fault.process.target not in ENGINES or line is None or line.begun_at is None:
        return False
    return line.engine == fault.process.address and line.begun_at <= fault.hit_at + _READ_SECONDS


def check_moves(run: Run) -> Check:
    """Check that no request waited for a frozen scripted engine, which has a healthy replica beside it.

    Without this check, a gateway that moved nothing would pass, because the engine answers when it thaws.
    """
    figures, problems = [], []
    for fault in run.faults:
        if fault.thawed_at is None or fault.process.target is not Target.SCRIPTED_ENGINE:
            continue
        waits = {
            line.id: line.begun_at - line.arrived_at
            for line in run.access_log
            if line.endpoint == SCRIPTED and line.begun_at is not None
            if line.arrived_at <= fault.thawed_at and line.begun_at >= fault.began_at
        }
        figures.append(f"the longest wait was {max(waits.values(), default=0):.1f} s in the {fault}")
        problems += [
            f"{request_id} waited {seconds:.1f} s in the {fault}"
            for request_id, seconds in waits.items()
            if seconds > MAX_MOVE_SECONDS
        ]
    return Check(f"Requests leave a frozen engine within {MAX_MOVE_SECONDS} s", figures, problems)


def _describe_loss(run: Run, request: Request, line: LoggedRequest | None) -> str:
    """Say where a lost request was, and how long after the latest fault it ended."""
    earlier = [fault for fault in run.faults if fault.began_at <= request.ended_at]
    when = (
        f"{request.ended_at - earlier[-1].began_at:.1f} s after the {earlier[-1]}" if earlier else "at first"
    )
    engine = line.engine if line and line.engine else "unknown"
    return (
        f"{request.id} for {request.endpoint} (gateway {request.gateway}, engine {engine}) took "
        f"{request.ended_at - request.sent_at:.1f} s and was lost {when}: {request.problem}"
    )
