"""Benchmarks of speed and memory. docs/performance.md has the results.

Each benchmark measures Roundhouse and its peers, the programs that it is compared with, in the same run.
"""
