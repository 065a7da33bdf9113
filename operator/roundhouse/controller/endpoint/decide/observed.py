"""All that one pass knows about an endpoint."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import GROUPS_LABEL, WORKER_SET_LABEL, Object, child_name
from roundhouse.api.pods import group_of, label_of, number_in, revision_of
from roundhouse.api.pool import Pool
from roundhouse.api.routing import Link
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.allocation.messages import Answer
from roundhouse.diagnosis.findings import Logs, News
from roundhouse.settings.environment import ConfigMaps


@dataclass(frozen=True)
class Observed:
    endpoint: Endpoint
    config_maps: ConfigMaps = field(default_factory=dict)
    children: list[Object] = field(default_factory=list)
    """The objects that it owns."""
    pods: list[Object] = field(default_factory=list)
    rejected: Mapping[str, str] = field(default_factory=dict)
    """Revisions whose pod template the API server found invalid, with what it said."""
    news: Mapping[str, News] = field(default_factory=dict)
    """By the name of a starting pod."""
    demand: Demand = field(default_factory=Demand)
    pool: Pool | None = None
    """The one that the spec names."""
    answer: Answer | None = None
    """What that pool last said to this endpoint."""
    fetchers: list[Object] = field(default_factory=list)
    """The pods of its prefetch Jobs. `pods` are those that take requests."""
    logs: Logs = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    """The endpoints of its namespace, if it has a fallback."""
    workers: list[Object] = field(default_factory=list)
    refused_workers: Mapping[str, str] = field(default_factory=dict)
    """By StatefulSet, why it could not make a pod."""

    def news_of(self, pod: Object) -> News:
        return self.news.get(pod["metadata"]["name"], News())

    def of_kind(self, kind: str) -> list[Object]:
        return [child for child in self.children if child["kind"] == kind]

    @property
    def deployment(self) -> Object | None:
        name = child_name(self.endpoint.metadata.name)
        return next((each for each in self.of_kind("Deployment") if each["metadata"]["name"] == name), None)

    @property
    def running(self) -> int:
        """The replicas that were last asked for."""
        if self.deployment and label_of(self.deployment, GROUPS_LABEL):
            return number_in(self.deployment, GROUPS_LABEL)
        return int(self.deployment["spec"]["replicas"]) if self.deployment else 0

    @property
    def engine_pods(self) -> list[Object]:
        return [*self.pods, *self.workers]

    @property
    def short_sets(self) -> list[Object]:
        """The StatefulSets that lack pods although their controller has tried."""
        made = Counter((group_of(pod), label_of(pod, WORKER_SET_LABEL)) for pod in self.workers)
        return [
            each
            for each in self.of_kind("StatefulSet")
            if is_observed(each)
            and made[group_of(each), label_of(each, WORKER_SET_LABEL)] < each["spec"]["replicas"]
        ]

    @property
    def current_revision(self) -> str | None:
        """What pods were last made from. The status remembers it for a Deployment that was deleted."""
        return (self.deployment and revision_of(self.deployment)) or self.endpoint.status.get(
            "currentRevision"
        )


def is_owned_by(item: Object, uid: str | None) -> bool:
    return any(owner["uid"] == uid for owner in item["metadata"].get("ownerReferences", ()))


def is_observed(workload: Object) -> bool:
    """Whether its controller has seen its latest spec."""
    return bool(workload.get("status", {}).get("observedGeneration", 0) >= workload["metadata"]["generation"])
