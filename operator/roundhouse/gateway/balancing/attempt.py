"""One request's stay at one backend."""

from collections.abc import Sequence

from msgspec import Struct

from roundhouse.gateway.balancing.fallback import Step
from roundhouse.gateway.balancing.retry import RetryState
from roundhouse.gateway.discovery.table import Backend, EndpointView
from roundhouse.gateway.proxy.http_client import CloseCause, Connection
from roundhouse.gateway.routes import Route


class Attempt(Struct, eq=False):
    """A request at a backend, from the choice of that backend to the end of the response."""

    endpoint: EndpointView
    backend: Backend
    route: Route
    retry: RetryState
    # The fallbacks that the request has not tried yet.
    later_steps: Sequence[Step]
    # None until a connection is open.
    connection: Connection | None = None
    # Whether the response is being relayed to the client. The request can then no longer be sent elsewhere.
    has_begun: bool = False
    # How long the backend has sent nothing for this request, as `SilenceDetector` last found.
    quiet_seconds: float = 0

    def cut(self) -> None:
        """Close the connection, if there is one, because the backend has stopped answering."""
        if self.connection:
            self.connection.close(CloseCause.SILENCE)
