"""The replicas that have failed one request, and what follows from that."""

from dataclasses import dataclass, field

from roundhouse.gateway.balancing.capabilities import able_backends
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import DO_NOT_RETRY, GatewayError, try_later
from roundhouse.gateway.proxy.upstream import Failure
from roundhouse.gateway.routes import Route

# Two, so that a request that crashes engines cannot crash them all.
MAX_DELIVERIES = 2
RETRY_AFTER_SECONDS = 5


@dataclass(slots=True)
class Attempts:
    conversation: int | None = None
    # How and when each replica last failed. It is passed over until a later check finds it well.
    doubted: dict[str, tuple[Failure, float]] = field(default_factory=dict)
    unanswered: tuple[str, ...] = ()
    # When the request was first held. Its place in line and its timeout count from then.
    held_since: float | None = None

    def record(self, backend: Backend, failure: Failure, now: float) -> None:
        self.doubted[backend.id] = failure, now
        if failure is Failure.NO_ANSWER:
            self.unanswered += (backend.id,)

    def forgive(self, backend_id: str, checked_at: float) -> None:
        if backend_id in self.doubted and self.doubted[backend_id][1] < checked_at:
            del self.doubted[backend_id]

    def candidates(self, model: Model, route: Route) -> list[Backend]:
        """The replicas to choose from next; none if the request is to wait. Raises if it is to fail."""
        able = able_backends(model, route)
        if able and not (self.doubted or self.unanswered):
            return able
        if len(self.unanswered) < MAX_DELIVERIES:
            trusted = [backend for backend in able if backend.id not in self.doubted]
            if trusted or (model.wake_seconds and route.makes_work and not model.stuck):
                return [backend for backend in trusted if backend.id not in self.unanswered] or trusted
            # With nothing to wait for, the same replica will do: the connection may merely have been stale.
            if again := [each for each in able if self.doubted[each.id][0] is Failure.NO_ANSWER]:
                return again

        if self.unanswered:
            message = f"The engine of {model.shown_name} closed the connection without answering."
            raise GatewayError(
                502, "engine_disconnected", f"{message} {model.diagnosis}".rstrip(), headers=DO_NOT_RETRY
            )
        raise unavailable(
            model, "has no replica that accepts connections" if able else "has no ready replica"
        )


def unavailable(model: Model, problem: str) -> GatewayError:
    message = f"The model {model.shown_name} {problem}. {model.diagnosis}".rstrip()
    if model.stuck:
        return GatewayError(503, "model_unavailable", message, headers=DO_NOT_RETRY)
    return try_later(503, "model_unavailable", message, seconds=RETRY_AFTER_SECONDS)
