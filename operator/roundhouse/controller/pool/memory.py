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
    pod_refusals: dict[str, str] = field(default_factory=dict)
    """The messages about the last reconcile's refused writes to pods, by what was being written."""
    status_refusal: str | None = None
    """The message about a status that the API server keeps refusing."""

    def update_pod_refusals(self, refusals: Mapping[str, str]) -> bool:
        """Replace `pod_refusals`, and return whether that changed them.

        A lasting refusal keeps its first message. If the server's words varied, each retry would otherwise
        change the status, which would bring the next retry at once.
        """
        before = self.pod_refusals
        self.pod_refusals = {subject: before.get(subject, message) for subject, message in refusals.items()}
        return self.pod_refusals != before
