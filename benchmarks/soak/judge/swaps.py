"""Checks the swaps by the shared device's own record."""

import itertools

from benchmarks.soak.judge.check import Check
from benchmarks.soak.records import Run


def check_swaps(run: Run, min_resumes: int) -> Check:
    """Check that members came back from standby often enough, and that the device was never overbooked.

    A pod that gets the device again after another pod had it has resumed. A cold start has a new pod.
    """
    turns = [pod for pod, _ in itertools.groupby(run.device_holders)]
    cold_starts = len(set(turns))
    resumes = len(turns) - cold_starts
    problems = [f"{pod} asked for more memory than the device had free" for pod in run.overbookings]
    if resumes < min_resumes:
        problems.append(f"members resumed only {resumes} of at least {min_resumes} times")
    figures = [f"{resumes} resumes, {cold_starts} cold starts"]
    return Check("Members swap through standby, and never overbook their device", figures, problems)
