"""Builds the conditions of a status, for endpoints and pools alike."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from roundhouse.api.names import Object
from roundhouse.api.status import Condition
from roundhouse.api.timestamps import format_timestamp


@dataclass(frozen=True)
class ConditionBuilder:
    """Builds the conditions of one status update."""

    previous_status: Object
    """The status that is being replaced, as the API server has it."""
    generation: int
    """The generation of the spec that the conditions speak of."""
    now: datetime | float

    def build(self, condition_type: str, holds: bool, reason: str, message: str) -> Condition:
        """Return a condition whose status is "True" if `holds`, and otherwise "False".

        The condition keeps its previous transition time unless its status has changed.
        """
        status: Literal["True", "False"] = "True" if holds else "False"
        since = self._previous_transition_time(condition_type, status)
        return Condition(
            type=condition_type,
            status=status,
            reason=str(reason),
            message=message,
            observed_generation=self.generation,
            last_transition_time=since or format_timestamp(self.now),
        )

    def _previous_transition_time(self, condition_type: str, status: str) -> str | None:
        """Return when the condition took on `status`, or None if it did not have that status before."""
        # A status that someone edited by hand may have any shape.
        previous = self.previous_status.get("conditions")
        for each in previous if isinstance(previous, list) else ():
            if isinstance(each, dict) and each.get("type") == condition_type and each.get("status") == status:
                return each.get("lastTransitionTime")
        return None
