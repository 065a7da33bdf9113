"""Decides which members of an AcceleratorPool get its devices. Nothing here does I/O.

Start at `schedule.py`. To add an eviction policy, see `eviction_policies.py`.
"""
