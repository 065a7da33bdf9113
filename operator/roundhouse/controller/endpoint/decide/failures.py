"""Keeps track of an endpoint's failed writes and reconciles, and puts them into its status."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from roundhouse.api.conditions import ConditionBuilder
from roundhouse.api.names import Object
from roundhouse.api.objects import parse_conditions
from roundhouse.api.redaction import shorten
from roundhouse.api.status import Reason
from roundhouse.diagnosis.findings import Finding

# A transient failure, such as a conflict, is reported only if the first retries do not end it.
_TRANSIENT_SECONDS = 1
# A message may differ at each attempt, and each change of the status brings the next attempt at once. So a
# failure keeps its words for this long.
_REWORD_SECONDS = 5
_MAX_LISTED_FAILURES = 3
_MAX_MESSAGE_LENGTH = 4000


class Impact(Enum):
    """What a failure means for the endpoint."""

    BLOCKING = auto()
    """A child that the spec needs is missing or outdated, so the endpoint counts as misconfigured."""
    DEGRADING = auto()
    """A person should act, but the failure decides nothing: it fails no start and causes no rollback."""
    HARMLESS = auto()
    """The endpoint can do without the write. The status mentions the failure and stays healthy."""


@dataclass(frozen=True)
class Failure:
    """A write that was refused or did not succeed, or an error that ended a reconcile."""

    action: str
    """What was tried, such as "delete". With `kind` and `name`, it identifies the failure across retries."""
    finding: Finding
    impact: Impact
    kind: str = ""
    name: str = ""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.action, self.kind, self.name, self.finding.reason


@dataclass(slots=True)
class _Entry:
    failure: Failure
    since: float
    worded_at: float
    has_event: bool = False


class FailureTracker:
    """The failures of an endpoint's present reconcile, each with what earlier reconciles knew of it.

    Times are seconds since the epoch.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[str, ...], _Entry] = {}
        self._earlier: dict[tuple[str, ...], _Entry] = {}

    def start_reconcile(self) -> None:
        """Begin with no failures. A failure that is not added again has ended."""
        self._earlier = self._entries
        self._entries = {}

    def add(self, failure: Failure, now: float) -> None:
        entry = self._earlier.get(failure.key) or _Entry(failure, since=now, worded_at=now)
        if now - entry.worded_at >= _REWORD_SECONDS:
            entry.failure = failure
            entry.worded_at = now
        self._entries[failure.key] = entry

    @property
    def current(self) -> list[Failure]:
        return [entry.failure for entry in self._entries.values()]

    def to_report(self, now: float) -> list[Failure]:
        """Return the failures that the status is to show, which leaves out transient ones that are new."""
        return [
            entry.failure
            for entry in self._entries.values()
            if not entry.failure.finding.is_transient or now - entry.since >= _TRANSIENT_SECONDS
        ]

    def next_report_at(self, now: float) -> float | None:
        """Return when the first of the new transient failures is to be reported, or None if there is none."""
        transient = (entry for entry in self._entries.values() if entry.failure.finding.is_transient)
        due_times = (entry.since + _TRANSIENT_SECONDS for entry in transient)
        return min((due_at for due_at in due_times if due_at > now), default=None)

    def without_event(self, now: float) -> list[Failure]:
        """Return the failures to report that no warning Event has announced yet."""
        return [failure for failure in self.to_report(now) if not self._entries[failure.key].has_event]

    def mark_announced(self, failure: Failure) -> None:
        self._entries[failure.key].has_event = True


def blocking_problem(failures: Sequence[Failure]) -> Finding | None:
    """Return why a child that the spec needs was not written, if any was not. A refusal comes first."""
    findings = [failure.finding for failure in failures if failure.impact is Impact.BLOCKING]
    return min(findings, key=lambda finding: finding.is_transient, default=None)


def with_failures(status: Object, endpoint: Object, failures: Sequence[Failure], now: datetime) -> Object:
    """Return the status with the failures added to its condition Degraded, and nothing else changed.

    A problem that the condition already reports keeps its reason and comes first. `endpoint` still has its
    previous status.
    """
    degraded = parse_conditions(status).get("Degraded")
    message = degraded.message if degraded else ""
    unmentioned = [failure for failure in failures if failure.finding.message not in message]
    if not unmentioned:
        return status
    unmentioned.sort(key=lambda failure: failure.impact.value)
    sentences = [failure.finding.message for failure in unmentioned[:_MAX_LISTED_FAILURES]]

    if degraded and degraded.is_true:
        is_true, reason, sentences = True, degraded.reason, [message, *sentences]
    elif unmentioned[0].impact is Impact.HARMLESS:
        is_true, reason, sentences = False, Reason.HEALTHY, [message, *sentences]
    else:
        is_true, reason = True, unmentioned[0].finding.reason
    message = shorten(". Also, ".join(filter(None, sentences)), _MAX_MESSAGE_LENGTH)
    builder = ConditionBuilder(endpoint.get("status", {}), endpoint["metadata"]["generation"], now)
    condition = builder.build("Degraded", is_true, reason, message).dump()

    conditions = [condition if each["type"] == "Degraded" else each for each in status.get("conditions", ())]
    return status | {"conditions": conditions if degraded else [*conditions, condition]}


def status_after_error(endpoint: Object) -> Object:
    """Return the endpoint's status without Degraded, for `with_failures` to say why a reconcile ended early.

    All else stays, `observedGeneration` too, since nothing newer is known.
    """
    status: Object = endpoint.get("status", {})
    conditions = [each for each in status.get("conditions", ()) if each["type"] != "Degraded"]
    return {"phase": "Pending"} | status | {"conditions": conditions}
