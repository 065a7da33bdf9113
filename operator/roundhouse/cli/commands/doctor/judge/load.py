"""Works out which other requests were at a model beside the test request, and whose they were."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from roundhouse.cli.client.models import ModelState
from roundhouse.cli.commands.doctor.findings import pluralize, short_list


class Moment(Enum):
    """How far the test request had come."""

    NOT_SENT = auto()
    AWAITING_REPLY = auto()
    RECEIVING_REPLY = auto()


@dataclass(frozen=True)
class Sample:
    """One reading of the endpoint's entry in the gateway's listing."""

    moment: Moment
    state: ModelState


@dataclass(frozen=True)
class Load:
    """The requests other than the test request."""

    requests: int = 0
    """The most that were running or queued at once."""
    by_key: Mapping[str, int] = field(default_factory=dict)
    """Those of `requests` whose API key the caller may know, by the key's name, the largest count first."""
    per_replica: float = 0
    """The most that were at the engines before the reply began, divided by the ready replicas."""

    def describe(self) -> str:
        """Return the requests and their keys, as in "3 other requests in flight (key a: 2, key b: 1)"."""
        text = f"{pluralize(self.requests, 'other request')} in flight"
        if not self.by_key:
            return f"{text} (with no key, or with keys that only an admin key sees)"
        keys = short_list(f"key {name}: {count}" for name, count in self.by_key.items())
        unnamed = self.requests - sum(self.by_key.values())
        return f"{text} ({keys}, other callers: {unnamed})" if unnamed > 0 else f"{text} ({keys})"


def load_of(samples: Sequence[Sample], own_key: str | None) -> Load:
    """Return the load that the samples show. `own_key` names the API key of the test request."""
    busiest = max(samples, key=_other_requests, default=None)
    if busiest is None or not _other_requests(busiest):
        return Load()
    by_key = Counter(busiest.state.requests_by_key)
    if own_key and busiest.moment is not Moment.NOT_SENT:
        by_key -= Counter([own_key])
    before_reply = (each for each in samples if each.moment is not Moment.RECEIVING_REPLY)
    per_replica = max(map(_others_per_replica, before_reply), default=0)
    return Load(_other_requests(busiest), dict(by_key.most_common()), per_replica)


def _other_requests(sample: Sample) -> int:
    """Return the sample's running and queued requests, less the test request."""
    own = 0 if sample.moment is Moment.NOT_SENT else 1
    return max(sample.state.in_flight + sample.state.waiting - own, 0)


def _others_per_replica(sample: Sample) -> float:
    """Return how many other requests were at one engine, on average."""
    return min(sample.state.in_flight, _other_requests(sample)) / max(sample.state.ready_replicas, 1)
