"""Writes an endpoint's status with its failed writes in it, and posts the Events that announce a change."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from roundhouse.api.names import FullName, Object
from roundhouse.api.status import Reason
from roundhouse.controller import clock
from roundhouse.controller.apply import Writer
from roundhouse.controller.endpoint.decide.events import endpoint_events, event_about
from roundhouse.controller.endpoint.decide.failures import Failure, Impact, status_after_error, with_failures
from roundhouse.controller.endpoint.execute import explain_write_error
from roundhouse.controller.endpoint.memory import EndpointMemory
from roundhouse.diagnosis.findings import Finding, sanitize_message
from roundhouse.kube.client import ApiError
from roundhouse.kube.informer import Key, key_of

log = logging.getLogger(__name__)


class StatusWriter:
    """Reports on endpoints. `enqueue` asks for another reconcile of an endpoint.

    In each method, `endpoint` is the endpoint as the informer holds it, with its previous status.
    """

    def __init__(self, writer: Writer, enqueue: Callable[[Key], None]) -> None:
        self._writer = writer
        self._enqueue = enqueue

    async def write(
        self, endpoint: Object, status: Object, memory: EndpointMemory, setting_warnings: Sequence[str] = ()
    ) -> None:
        """Add the failures in `memory` to the status, patch it if it has changed, and post the Events.

        `setting_warnings` become Events too, but only if the status names a new current revision.
        """
        now = clock.now()
        failures = memory.failures.to_report(now.timestamp())
        if memory.event_failure:
            failures.append(memory.event_failure)
        status = with_failures(status, endpoint, failures, now)
        events = []
        if status != endpoint.get("status"):
            await self._writer.patch_status(endpoint, status)
            events = endpoint_events(endpoint, status, list(setting_warnings), now)
        await self._post_with_warnings(endpoint, events, memory)

    async def write_error(self, endpoint: Object, error: Exception, memory: EndpointMemory) -> None:
        """Report the error that ended a reconcile. If the status cannot be written, only an Event says it."""
        memory.failures.add(Failure("reconcile", _explain_error(error), Impact.DEGRADING), clock.timestamp())
        if all(each.action != "reconcile" for each in memory.failures.to_report(clock.timestamp())):
            return
        with suppress(ApiError):
            await self.write(endpoint, status_after_error(endpoint), memory)
            return
        await self._post_with_warnings(endpoint, [], memory)

    async def post_events(self, endpoint: Object, events: list[Object], memory: EndpointMemory) -> bool:
        """Post the Events, and return whether all were accepted. The next status tells of a failure."""
        if not events:
            return True
        finding = None
        for event in events:
            try:
                await self._writer.post_event(event)
            except ApiError as error:
                finding = explain_write_error(error, "Event", "an Event")
                log.warning("%s: %s", FullName.of(endpoint), finding.message)
        if (finding is None) != (memory.event_failure is None):
            memory.event_failure = Failure("post", finding, Impact.HARMLESS) if finding else None
            self._enqueue(key_of(endpoint))
        return finding is None

    async def _post_with_warnings(
        self, endpoint: Object, events: list[Object], memory: EndpointMemory
    ) -> None:
        """Post the Events, and a warning for each failure that neither these nor earlier Events announce."""
        now = clock.now()
        failures = memory.failures.without_event(now.timestamp())
        # The warning about refused Events is tried at each reconcile, which shows when they work again.
        findings = [each.finding for each in (*failures, memory.event_failure) if each]
        announced = [event["message"] for event in events if event["type"] == "Warning"]
        warnings = [
            event_about(endpoint, "Warning", finding.reason, finding.message, now)
            for finding in findings
            if not any(finding.message in message for message in announced)
        ]
        if await self.post_events(endpoint, [*events, *warnings], memory):
            for failure in failures:
                memory.failures.mark_announced(failure)


def _explain_error(error: Exception) -> Finding:
    """Explain an error that ended a reconcile. Only the API server's words are known to be fit to quote."""
    if isinstance(error, ApiError):
        message = f"a request to the API server failed, and is tried again: {sanitize_message(str(error))}"
        return Finding(Reason.RECONCILE_FAILED, message, is_transient=True)
    message = f"the operator failed with {type(error).__name__}, and tries again. Its log has the details"
    return Finding(Reason.RECONCILE_FAILED, message)
