"""Pure decisions about one endpoint. Nothing here does I/O or reads a clock.

Both entry points take an `Observed` (observed.py):

- `plan.plan_endpoint` decides what to write. It picks a revision (revision_choice.py, rollback.py) and a
  number of replicas (scale.py, sleep.py, pool_member.py), and then lists the children to apply (groups.py,
  guard.py, prefetch.py, device_faults.py) and to delete (cleanup.py).
- `health.assess_health` decides how the endpoint is doing (progress.py, start_problems.py,
  unresponsive.py). status.py, conditions.py, worker_status.py and events.py put that into words for users.
  failures.py adds the writes that failed.

Each hard decision has two steps: one function names the state, and another maps each state to its action.
"""
