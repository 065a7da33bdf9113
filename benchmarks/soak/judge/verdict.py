"""Runs all checks, and words their results."""

from collections.abc import Sequence

from benchmarks.soak.judge.check import Check
from benchmarks.soak.judge.processes import check_exits, check_memory
from benchmarks.soak.judge.requests import check_answers, check_moves
from benchmarks.soak.judge.swaps import check_swaps
from benchmarks.soak.judge.tokens import check_token_metrics, check_tokens
from benchmarks.soak.records import Run
from benchmarks.soak.sizes import Size

_MAX_PROBLEMS_SHOWN = 15


def judge(run: Run, size: Size) -> list[Check]:
    """Return the results of the checks. Memory is left out for a size that is too short to show a trend."""
    return [
        check_answers(run, size.min_requests),
        check_moves(run),
        check_tokens(run),
        check_token_metrics(run),
        check_swaps(run, size.min_resumes),
        check_exits(run),
        *([check_memory(run, size.memory_of)] if size.memory_of else []),
    ]


def report(checks: Sequence[Check]) -> str:
    """Return each check's result, with its figures and its first problems."""
    lines = []
    for check in checks:
        lines.append(f"{'FAILED' if check.problems else 'passed'}: {check.claim}")
        lines += [f"    {figure}" for figure in check.figures]
        lines += [f"  ! {problem}" for problem in check.problems[:_MAX_PROBLEMS_SHOWN]]
        if (hidden := len(check.problems) - _MAX_PROBLEMS_SHOWN) > 0:
            lines.append(f"  ! and {hidden:,} more")
    return "\n".join(lines)
