"""Follow a stream of server-sent events closely enough to know whether it ended well."""

import orjson

from roundhouse.engines.traits import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from roundhouse.gateway.body.buffer import Body
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.errors import GatewayError, engine_error
from roundhouse.gateway.protocols.dialects import DONE, Dialect
from roundhouse.gateway.protocols.usage import COUNT_HINTS, Meter
from roundhouse.gateway.routes import TGI_EITHER, TGI_STREAM, Route

MAX_EVENT_BYTES = 16 * 2**20
_BLANK_LINES = (b"\n\n", b"\n\r\n")
_MAY_STREAM = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, TGI_EITHER.path)


def asks_for_events(route: Route, body: Body) -> bool:
    """Whether any engine that accepts this request answers with a stream."""
    if route.path.endswith(TGI_STREAM.path):  # Triton's too
        return True
    return route.path in _MAY_STREAM and isinstance(body, JsonBody) and body.values("stream") == {b"true"}


class EventStream:
    """Lets through whole events only, so that an error event can follow at any moment."""

    __slots__ = ("_dialect", "_latest", "_meter", "_pending", "complete", "failure", "has_enough")

    def __init__(self, dialect: Dialect, meter: Meter | None = None) -> None:
        self._dialect = dialect
        self._meter = meter or Meter()
        self._pending = bytearray()
        self._latest = b""
        self.complete = False
        # The answer is complete although the engine would go on.
        self.has_enough = False
        self.failure: GatewayError | None = None

    @property
    def may_be_bypassed(self) -> bool:
        """Whether whole events without a hint would come out as they went in, and leave no trace."""
        return type(self) is EventStream and not (
            self._pending or self.complete or self._dialect.numbers_events
        )

    def feed(self, chunk: bytes) -> bytes:
        """What to send on now. Nothing more may be fed once `failure` is set."""
        if self._pending or not chunk.endswith(_BLANK_LINES):
            chunk = self._whole_events(chunk)
        if self.complete:
            return chunk
        self._meter.events += chunk.count(b"data:")
        if max(map(chunk.find, COUNT_HINTS)) >= 0:
            self._meter.read_events(chunk)
        self._meter.events -= chunk.endswith(DONE)
        marker = self._dialect.stream_end
        end = marker.find(chunk) if marker else None
        failed = self._dialect.stream_failure.find(chunk)
        # Some engines report a failure and then end the stream as if all were well.
        if failed and not (end and end.start() < failed.start()):
            self.failure = engine_error(500, failed[1])
            chunk = chunk[: _end_of_events(chunk, 0, failed.start())]
        else:
            self.complete = end is not None
        self._latest = chunk or self._latest
        return chunk

    def finish(self, *, cut: bool) -> bytes:
        """The last bytes to send. `cut` says that the engine's HTTP body broke off."""
        if self.complete:
            return b""
        events = b""
        if self.failure is None and _lacks_only_its_blank_line(self._pending):
            events = self.feed(b"\n" if self._pending.endswith(b"\n") else b"\n\n")
        if self.failure is None and not self.complete:
            ending = None if cut or self._pending.strip() else self._unmarked_ending()
            if ending is not None:
                self.complete = True
                return events + ending
            self.failure = GatewayError(
                502, "stream_broken", "The stream ended before the answer was complete."
            )
        return events + (self._dialect.error_event(self.failure, self._latest) if self.failure else b"")

    def _unmarked_ending(self) -> bytes | None:
        """What to add if the answer is whole although the engine never said so, or else None."""
        return None if self._dialect.stream_end else b""

    def _whole_events(self, chunk: bytes) -> bytes:
        unsearched = max(0, len(self._pending) - 2)  # a blank line may straddle two chunks
        self._pending += chunk
        end = _end_of_events(self._pending, unsearched, len(self._pending))
        events = bytes(self._pending[:end])
        del self._pending[:end]
        if len(self._pending) > MAX_EVENT_BYTES:
            message = f"The engine sent an event of more than {MAX_EVENT_BYTES} bytes."
            self.failure = GatewayError(502, "stream_broken", message)
        return events


def _lacks_only_its_blank_line(event: bytearray) -> bool:
    field, _, data = event.rstrip().rpartition(b"\n")[2].partition(b":")
    try:
        return field == b"data" and (data.strip() == b"[DONE]" or isinstance(orjson.loads(data), dict))
    except orjson.JSONDecodeError:
        return False


def _end_of_events(data: bytes | bytearray, start: int, stop: int) -> int:
    """The position after the last blank line between `start` and `stop`, or 0."""
    found = ((data.rfind(blank, start, stop), len(blank)) for blank in _BLANK_LINES)
    return max((position + length for position, length in found if position >= 0), default=0)
