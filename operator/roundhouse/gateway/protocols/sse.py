"""Follows a stream of server-sent events closely enough to know whether it succeeded or failed."""

from roundhouse.engines.traits import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from roundhouse.gateway.body.json_body import JsonBody
from roundhouse.gateway.body.types import Body
from roundhouse.gateway.errors import GatewayError, parse_engine_error
from roundhouse.gateway.protocols.dialects import DONE, Dialect
from roundhouse.gateway.protocols.lenient_json import decode_object
from roundhouse.gateway.protocols.usage import TokenMeter
from roundhouse.gateway.routes import TGI_ROOT, TGI_STREAM, Route

MAX_EVENT_BYTES = 16 * 2**20
# A blank line ends an event.
_BLANK_LINES = (b"\n\n", b"\n\r\n")
_DONE_EVENTS = (DONE, DONE.replace(b"\n", b"\r\n"))
_PATHS_WITH_STREAM_FIELD = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, TGI_ROOT.path)


def expects_event_stream(route: Route, body: Body) -> bool:
    """Return whether every engine that accepts this request responds with server-sent events."""
    if route.path.endswith(TGI_STREAM.path):  # Triton's streaming route ends the same way as TGI's
        return True
    if route.path not in _PATHS_WITH_STREAM_FIELD or not isinstance(body, JsonBody):
        return False
    return body.values("stream") == {b"true"}


class EventStream:
    """Filters an engine's stream on its way to the client, counts its tokens, and notes how it ends.

    Only whole events are let through, so that an error event can follow at any time.
    """

    __slots__ = ("_dialect", "_latest_events", "_meter", "_pending", "complete", "failure", "stopped_early")

    def __init__(self, dialect: Dialect, meter: TokenMeter | None = None) -> None:
        # The client's API, which says how a stream ends and how an error is written in it.
        self._dialect = dialect
        self._meter = meter or TokenMeter()
        # The start of an event whose end has not arrived yet.
        self._pending = bytearray()
        # The events last let through. Where events are numbered, an error event continues from their number.
        self._latest_events = b""
        # Whether the response has ended successfully.
        self.complete = False
        # Whether the response is complete although the engine would go on, so the relay should disconnect.
        self.stopped_early = False
        self.failure: GatewayError | None = None

    @property
    def may_be_bypassed(self) -> bool:
        """Whether the relay may copy events that only carry text to the client without calling `feed`.

        That is so while `feed` would return such events unchanged and would remember nothing about them.
        Subclasses rewrite events, so they are never bypassed.
        """
        return type(self) is EventStream and not (
            self._pending or self.complete or self._dialect.numbers_events
        )

    def feed(self, chunk: bytes) -> bytes:
        """Take the engine's next bytes, and return the whole events that can be sent on.

        An event that reports a failure sets `failure` and is withheld. Nothing may be fed after that.
        """
        if self._pending or not chunk.endswith(_BLANK_LINES):
            chunk = self._take_whole_events(chunk)
        if self.complete:
            return chunk
        self._meter.read_events(chunk)
        if chunk.endswith(_DONE_EVENTS):  # this event stands for no token
            self._meter.events -= 1
        end_marker = self._dialect.stream_end
        end = end_marker.find(chunk) if end_marker else None
        error = self._dialect.stream_failure.find(chunk)
        # Some engines report a failure and then end the stream as usual, so the earlier of the two counts.
        if error and not (end and end.start() < error.start()):
            self.failure = parse_engine_error(500, error[1])
            chunk = chunk[: _end_of_last_event(chunk, 0, error.start())]
        else:
            self.complete = self._meter.is_stream_complete = end is not None
        self._latest_events = chunk or self._latest_events
        return chunk

    def finish(self, *, cut: bool) -> bytes:
        """Return the last bytes to send: the rest of a complete stream, or else an error event.

        `cut` says that the engine's HTTP body broke off. Afterwards `complete` or `failure` is set.
        """
        if self.complete:
            return b""
        events = b""
        if self.failure is None and _lacks_only_its_blank_line(self._pending):
            events = self.feed(b"\n" if self._pending.endswith(b"\n") else b"\n\n")
        if self.failure is None and not self.complete:
            ending = None if cut or self._pending.strip() else self._implicit_ending()
            if ending is not None:
                self.complete = self._meter.is_stream_complete = True
                return events + ending
            self.failure = GatewayError(
                502, "stream_broken", "The stream ended before the answer was complete."
            )
        if self.failure:
            events += self._dialect.error_event(self.failure, self._latest_events)
        return events

    def _implicit_ending(self) -> bytes | None:
        """Return the bytes to add to a stream that has ended without an end event, or None if it broke off.

        Such a stream is complete only in an API that has no end event, and then nothing needs to be added.
        """
        return None if self._dialect.stream_end else b""

    def _take_whole_events(self, chunk: bytes) -> bytes:
        """Append `chunk` to the pending bytes, and remove and return the events that are whole."""
        search_from = max(0, len(self._pending) - 2)  # a blank line may straddle two chunks
        self._pending += chunk
        end = _end_of_last_event(self._pending, search_from, len(self._pending))
        events = bytes(self._pending[:end])
        del self._pending[:end]
        if len(self._pending) > MAX_EVENT_BYTES:
            message = f"The engine sent an event of more than {MAX_EVENT_BYTES} bytes."
            self.failure = GatewayError(502, "stream_broken", message)
        return events


def _lacks_only_its_blank_line(event: bytearray) -> bool:
    """Return whether an event is complete except for the blank line that should end it.

    That is so if its last line is `data:` followed by `[DONE]` or by a valid JSON object.
    """
    last_line = event.rstrip().rpartition(b"\n")[2]
    field, _, data = last_line.partition(b":")
    return field == b"data" and (data.strip() == b"[DONE]" or decode_object(data) is not None)


def _end_of_last_event(data: bytes | bytearray, start: int, stop: int) -> int:
    """Return the offset after the last blank line between `start` and `stop`, or 0 if there is none."""
    end = 0
    for blank_line in _BLANK_LINES:
        position = data.rfind(blank_line, start, stop)
        if position >= 0:
            end = max(end, position + len(blank_line))
    return end
