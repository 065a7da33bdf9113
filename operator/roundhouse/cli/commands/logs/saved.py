"""Chooses among the logs that an endpoint's status has saved from pods that failed and were deleted."""

from collections.abc import Sequence
from dataclasses import dataclass

from roundhouse.cli.client.endpoint import StoredEndpoint
from roundhouse.cli.commands.logs.selection import ContainerRun, LogFlags

# The status fields that may hold a run, the later failure first, and what became of that run's pod.
_FATES_BY_FIELD = {"failedStart": "its start was given up", "rollback": "its revision was rolled back"}


@dataclass(frozen=True, kw_only=True)
class SavedLog:
    """The end of a failed run's log."""

    pod: str
    container: str
    heading: str
    lines: list[str]
    is_rollback: bool


def saved_logs(endpoint: StoredEndpoint) -> list[SavedLog]:
    """Return the logs in the endpoint's status, the newest first."""
    logs = []
    for field, fate in _FATES_BY_FIELD.items():
        if run := endpoint.status.get(field, {}).get("run"):
            pod, container = run["pod"], run["container"]
            ending = f"the saved end of the run that exited with code {run['exitCode']}; {fate}"
            log = SavedLog(
                pod=pod,
                container=container,
                heading=f"pod {pod}, container {container}: {ending}",
                lines=run["log"].splitlines(),
                is_rollback=field == "rollback",
            )
            logs.append(log)
    return logs


def select_saved_log(
    logs: Sequence[SavedLog], runs: Sequence[ContainerRun], flags: LogFlags
) -> SavedLog | None:
    """Return the saved log to show in place of the existing pods' `runs`, or None to show those.

    A saved log is shown if there is no run. After a rollback it also wins over a run that has not crashed,
    because that run belongs to the revision that works.
    """
    if flags.workers or flags.previous is False:
        return None
    matching = [
        log for log in logs if flags.pod in (None, log.pod) and flags.container in (None, log.container)
    ]
    if not runs:
        return next(iter(matching), None)
    has_crashed = any(run.termination and run.termination.exit_code for run in runs)
    if has_crashed or flags.pod or flags.previous:
        return None
    return next((log for log in matching if log.is_rollback), None)
