"""One thing that a user wrote, how it ranks against the others, and what became of it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from roundhouse.api.status import Outcome
from roundhouse.settings.values import LAST_RESORT


class Level(IntEnum):
    """Where in the spec a setting was written. A higher level wins."""

    ENV_FROM = 0
    ENV = 1
    OPTIONS = 2
    ARGS = 3


@dataclass(frozen=True)
class SettingOutcome:
    """What became of a setting. `status.settings` shows the first three fields."""

    kind: Outcome
    result: str = ""
    """What the engine was given for the setting."""
    note: str = ""
    """Why, or what to do instead."""
    blocks: bool = False
    """No pods are made from a spec that has this setting."""
    warns: bool = False
    """Whether the note is also shown as a warning. An unsupported setting's note is shown as one anyway."""
    by_reference: bool = False
    """The pod gets the variable although it was not read, because its value may be a secret."""
    name_in_pod: str | None = None
    """Set if the pod gets the variable under another name."""
    value_in_pod: str | None = None
    """Set if the pod gets the variable's value in another spelling."""


def passed(note: str = "") -> SettingOutcome:
    """Return the outcome of a setting that reaches the engine as the user wrote it."""
    return SettingOutcome("passed", note=note)


def translated(result: str = "", note: str = "") -> SettingOutcome:
    """Return the outcome of a setting that reaches the engine in the engine's own form, `result`."""
    return SettingOutcome("translated", result, note)


def overridden(note: str) -> SettingOutcome:
    """Return the outcome of a setting that lost to another setting."""
    return SettingOutcome("overridden", note=note)


def unsupported(note: str, *, blocks: bool = False) -> SettingOutcome:
    """Return the outcome of a setting that the engine cannot carry out. With `blocks`, no pods are made."""
    return SettingOutcome("unsupported", note=note, blocks=blocks)


def invalid(note: str) -> SettingOutcome:
    """Return the outcome of a setting whose value is wrong. No pods are made."""
    return SettingOutcome("invalid", note=note, blocks=True)


@dataclass(frozen=True)
class SettingInput:
    """One option, variable or flag as the user wrote it. Each becomes one entry of `status.settings`."""

    name: str
    display_value: str
    """The value as the status may show it, without secrets."""
    level: Level
    key: str | None = None
    """The field of `Settings` that the input sets, if any."""
    value: Any = None
    """The parsed value for that field."""
    precedence: int = 0
    """Decides between two inputs for one key at the same level. The higher wins."""
    outcome: SettingOutcome | None = None
    """Set if the outcome does not depend on what the engine does with the key."""

    def rank(self) -> tuple[bool, Level, int]:
        """Return a sort key under which the winner among the inputs for one setting comes last.

        An input whose precedence is LAST_RESORT loses to all others. Otherwise the level decides, and then
        the precedence.
        """
        return self.precedence > LAST_RESORT, self.level, self.precedence

    @property
    def reaches_pod(self) -> bool:
        """Whether the pod gets this variable itself, rather than a translation of it or nothing."""
        return self.outcome is not None and (self.outcome.kind == "passed" or self.outcome.by_reference)


def winning_inputs(inputs: list[SettingInput]) -> dict[str, SettingInput]:
    """Return, for each field of `Settings` that is set, the input with the highest rank.

    If two inputs have the same rank, the later input wins.
    """
    return {each.key: each for each in sorted(inputs, key=SettingInput.rank) if each.key}
