"""The result of one check."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    claim: str
    """What must hold."""
    figures: Sequence[str]
    problems: Sequence[str]
    """Where the claim does not hold. The check has passed if there are none."""
