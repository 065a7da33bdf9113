"""Checks the gateways' token counts against the engines' own.

The gateways' counts come from their access logs, which outlast a kill. The engines' come from their logs too.
"""

from collections import Counter, defaultdict

from benchmarks.soak.judge.check import Check
from benchmarks.soak.records import Generation, LoggedRequest, Request, Run, Target, Tokens

# A gateway writes its log every 0.2 s, and later on a busy node. A kill loses the lines that are not written.
_UNWRITTEN_SECONDS = 1


def check_tokens(run: Run) -> Check:
    """Check that each whole answer has one line in an access log, with the counts that its engine logged."""
    lines = defaultdict(list)
    for line in run.access_log:
        lines[line.id].append(line)
    unmatched = Counter(run.generations)
    answers: Counter[str] = Counter()
    totals: defaultdict[str, Tokens] = defaultdict(Tokens)
    unwritten, problems = 0, []
    for request in run.requests:
        if request.problem:
            continue
        match lines[request.id]:
            case [] if _ended_just_before_kill(run, request):
                unwritten += 1
            case [line] if not line.is_estimate and _take_generation(unmatched, line):
                answers[request.endpoint] += 1
                totals[request.endpoint] += line.tokens
            case [line]:
                problems.append(_describe_mismatch(run, line))
            case found:
                problems.append(f"{request.id} has {len(found)} lines in the access logs")
    figures = [f"{name}: {answers[name]:,} answers with {totals[name]} match" for name in sorted(answers)]
    figures.append(f"{unwritten} lines were not yet written when their gateway was killed")
    if not answers:
        problems.append("no answer's counts were compared")
    return Check("The gateways count the tokens of each whole answer as its engine does", figures, problems)


def check_token_metrics(run: Run) -> Check:
    """Check `tokens_total` of each gateway that ran at the end against the access log of the same process."""
    figures, problems = [], []
    for container, counted in run.token_metrics.items():
        logged = sum(
            (line.tokens for line in run.access_log if line.gateway_container == container), Tokens()
        )
        figures.append(f"{container}: {counted}")
        if counted != logged:
            problems.append(f"{container} has {counted} in its metrics, and {logged} in its log")
    if not run.token_metrics:
        problems.append("no gateway's metrics were read")
    return Check("The gateways' metrics have the same tokens as their access logs", figures, problems)


def _take_generation(unmatched: Counter[Generation], line: LoggedRequest) -> bool:
    """Remove the engine's record of this answer from `unmatched`, and return whether there was one.

    llama.cpp's records have no id, so any of the same endpoint with the same counts will do, but only once.
    """
    for request_id in (line.id, None):
        generation = Generation(endpoint=line.endpoint, tokens=line.tokens, request_id=request_id)
        if unmatched[generation]:
            unmatched[generation] -= 1
            return True
    return False


def _ended_just_before_kill(run: Run, request: Request) -> bool:
    return any(
        request.sent_at <= fault.hit_at and request.ended_at >= fault.began_at - _UNWRITTEN_SECONDS
        for fault in run.faults
        if fault.is_kill and fault.process.target is Target.GATEWAY
        if fault.process.address == request.gateway
    )


def _describe_mismatch(run: Run, line: LoggedRequest) -> str:
    counted = next((each.tokens for each in run.generations if each.request_id == line.id), "no such answer")
    verb = "estimated" if line.is_estimate else "counted"
    return (
        f"{line.id} for {line.endpoint}: the gateway {verb} {line.tokens}, and the engine counted {counted}"
    )
