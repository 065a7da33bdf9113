"""`make soak`: steady load while processes are killed and frozen. docs/performance.md describes it.

`run.py` deploys the `workload`, injects the `faults` of one of the `sizes`, and gathers the `records`.
The pure functions in `judge` then decide whether the run has passed.
"""
