"""Decides which endpoints and pools to reconcile after a change in the cluster or in demand."""

from collections.abc import Callable

from roundhouse.api.names import ENDPOINT_LABEL, Object
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.observe.endpoint_index import EndpointIndex
from roundhouse.kube.informer import Key, key_of


class Triggers:
    """Turns each change into keys on the work queues, and keeps the index that this needs up to date."""

    def __init__(
        self, index: EndpointIndex, enqueue: Callable[[Key], None], enqueue_pool: Callable[[str], None]
    ) -> None:
        self._index = index
        self._enqueue = enqueue
        self._enqueue_pool = enqueue_pool
        self._demand_thresholds: dict[Key, int] = {}

    def set_demand_threshold(self, key: Key, requests: int | None) -> None:
        """Have the endpoint reconciled as soon as it has more than this many requests. None means never."""
        if requests is None:
            self._demand_thresholds.pop(key, None)
        else:
            self._demand_thresholds[key] = requests

    def endpoint_changed(self, key: Key, endpoint: Object | None) -> None:
        """Handle a new version of an endpoint. None means that the endpoint was deleted."""
        previous_link = self._index.link_of(key)
        if endpoint:
            self._index.add(key, endpoint["spec"])
        else:
            self._index.remove(key)
            self._demand_thresholds.pop(key, None)
        self._enqueue(key)

        # Any new or lost name, alias or fallback may open or close a cycle of fallbacks.
        if self._index.link_of(key) != previous_link:
            namespace, _ = key
            for link in self._index.links_in(namespace):
                if link.fallback:
                    self._enqueue((namespace, link.name))

    def child_changed(self, before: Object | None, after: Object | None) -> None:
        """Handle a change of an object with the endpoint label. A pod also concerns the endpoint's pool."""
        for child in filter(None, (before, after)):
            metadata = child["metadata"]
            key = self._index.key_for_label(metadata["namespace"], metadata["labels"][ENDPOINT_LABEL])
            if key is None:
                continue
            self._enqueue(key)
            if child["kind"] == "Pod":
                self._enqueue_pool_of(key)

    def pool_changed(self, before: Object | None, after: Object | None) -> None:
        """Handle a change of a pool. Its members are reconciled too, unless only its status has changed."""
        _, pool_name = key_of(after or before or {})
        self._enqueue_pool(pool_name)
        if _uid_and_spec(before) != _uid_and_spec(after):
            for key in self._index.members_of(pool_name):
                self._enqueue(key)

    def demand_changed(self, key: Key, before: Demand, after: Demand) -> None:
        """Reconcile at once for a wake, a load, an unload or a scale-up. Other changes wait for a requeue."""
        threshold = self._demand_thresholds.get(key)
        if after.urgent_signals != before.urgent_signals:
            self._enqueue(key)
            self._enqueue_pool_of(key)
        elif threshold is not None and after.total > threshold:
            self._enqueue(key)

    def _enqueue_pool_of(self, key: Key) -> None:
        if pool_name := self._index.pool_of(key):
            self._enqueue_pool(pool_name)


def _uid_and_spec(pool: Object | None) -> tuple[str, Object] | None:
    return (pool["metadata"]["uid"], pool["spec"]) if pool else None
