"""What the operator keeps about a pool between reconciles. Losing it only restarts waits and reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from roundhouse.kube.informer import Key
from roundhouse.scheduler.inputs import Node


@dataclass
class PoolMemory:
    uid: str | None
    first_seen_at: float
    resource: str | None = None
    """The extended resource that `nodes` count."""
    nodes: list[Node] = field(default_factory=list)
    """The nodes at the last reconcile, which tell how many devices a node had before it stopped offering."""
    notified_grants: dict[Key, tuple[int, str | None]] = field(default_factory=dict)
    """By member, the number of holders and the standby pod's name at the last reconcile."""
    failed_pod_writes: dict[str, str] = field(default_factory=dict)
    """The messages about the last reconcile's failed writes to pods, by what was being written."""
    pod_refusals: dict[str, str] = field(default_factory=dict)
    """Those of them that had also failed in the reconcile before. Only these are reported."""
    status_refusal: str | None = None
    """The message about a status that the API server keeps refusing."""
    status_failures: int = 0
    """How many writes of the status have failed in a row."""

    def update_pod_refusals(self, refusals: Mapping[str, str]) -> bool:
        """Record a reconcile's failed writes, and return whether that changed `pod_refusals`.

        A lasting refusal keeps its first message. If the server's words varied, each retry would otherwise
        change the status, which would bring the next retry at once.
        """
        before, earlier = self.pod_refusals, self.failed_pod_writes
        self.pod_refusals = {subject: earlier[subject] for subject in refusals if subject in earlier}
        self.failed_pod_writes = {**refusals, **self.pod_refusals}
        return self.pod_refusals != before
