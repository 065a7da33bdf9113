"""What a check found, and how it is shown."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum

from roundhouse.api.names import Object
from roundhouse.cli.output import printable

_MOST_LISTED = 5


class State(StrEnum):
    OK = "ok"
    WARNING = "warning"
    BROKEN = "broken"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    message: str
    advice: Sequence[str] = ()
    data: Object = field(default_factory=dict)
    """The figures in the message, for programs."""


def ok(check: str, message: str) -> Finding:
    return Finding(check, State.OK, message)


def warning(check: str, message: str, *advice: str) -> Finding:
    return Finding(check, State.WARNING, message, advice)


def broken(check: str, message: str, *advice: str) -> Finding:
    return Finding(check, State.BROKEN, message, advice)


def unknown(check: str, why: object, *advice: str) -> Finding:
    return Finding(check, State.UNKNOWN, f"could not check: {why}", advice)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def text_of(finding: Finding) -> str:
    head = f"{finding.state:<8} {finding.check:<15} "
    advice = [f"{' ' * len(head)}try: {each}" for each in finding.advice]
    return "\n".join(map(printable, [head + finding.message, *advice]))


def summary_of(findings: Sequence[Finding]) -> str:
    counts = Counter(each.state for each in findings)
    warnings = counted(counts[State.WARNING], "warning")
    return f"\n{counts[State.BROKEN]} broken, {warnings}, {counts[State.UNKNOWN]} not checked"


def document_of(findings: Sequence[Finding]) -> Object:
    return {
        "broken": any(each.state is State.BROKEN for each in findings),
        "findings": [asdict(each) for each in findings],
    }
