"""The interface through which the gateway learns of endpoints and keys: from a routes file or a cluster."""

from collections.abc import Callable
from typing import Protocol

from roundhouse.gateway.auth.keys import Keyring
from roundhouse.gateway.discovery.table import EndpointTable, EndpointView


class DiscoverySource(Protocol):
    """Implemented by `static.StaticSource` and `kubernetes.KubernetesSource`."""

    @property
    def is_synced(self) -> bool:
        """Whether everything has been read once. This never turns false again."""

    @property
    def table(self) -> EndpointTable:
        """The current endpoints, indexed by name. The first read after a change rebuilds the index."""

    @property
    def keys(self) -> Keyring: ...

    @property
    def ops_token(self) -> str:
        """The shared secret with which the operator and other gateways authenticate. May be empty."""

    def get(self, full_name: str) -> EndpointView | None:
        """Return one endpoint. Unlike `table`, this rebuilds nothing."""

    def subscribe(self, listener: Callable[[str], None]) -> None:
        """Call `listener` with the full name of each endpoint that changes or is deleted."""

    def routes_to(self, backend_id: str) -> bool:
        """Return whether this pod is a backend of any endpoint."""

    def mark_ready(self, backend_id: str) -> None:
        """Route to a starting pod that has passed the gateway's probe, before the kubelet reports it."""

    def mark_draining(self, backend_id: str, caller_address: str) -> None:
        """Stop routing to this pod for a while, provided that `caller_address` is the pod's own."""


def latest_view(source: DiscoverySource, endpoint: EndpointView) -> EndpointView:
    """Return the current state of an endpoint that a request named earlier, with the same adapter.

    If the endpoint or the adapter has gone since, the result is an endpoint that says it was deleted.
    """
    current = source.get(endpoint.full_name)
    if current is None:
        return endpoint.as_deleted()
    current = current.with_adapter(endpoint.adapter)
    if endpoint.adapter and endpoint.adapter not in current.adapters:
        return current.as_deleted()
    return current
