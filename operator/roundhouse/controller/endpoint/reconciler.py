"""One pass over one endpoint: observe, plan, apply, one status patch."""

import re
from dataclasses import replace

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import GROUP_LABEL, Object
from roundhouse.api.pods import is_ready, label_of, revision_of
from roundhouse.api.status import Reason
from roundhouse.autoscaling.replicas import target_concurrency
from roundhouse.controller import clock
from roundhouse.controller.allocation.board import Board
from roundhouse.controller.apply import Memory, NameClashError, Writer
from roundhouse.controller.endpoint.decide.events import events_of, restart_events
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.plan import Plan, plan
from roundhouse.controller.endpoint.decide.status import status_of, status_of_unreadable
from roundhouse.controller.metrics import Metrics
from roundhouse.controller.observe.informers import Observer
from roundhouse.controller.workqueue import WorkQueue
from roundhouse.diagnosis.findings import Finding, quoted
from roundhouse.diagnosis.problems import refusal
from roundhouse.kube.client import ApiError
from roundhouse.kube.informer import Key

_ANSWER_SECONDS = 1
_SHORT_GRACE_SECONDS = 3
_WRONG_SHAPE = "failed to create typed patch object"  # apply's words for an unknown field or a wrong type
_IN_TEMPLATE = re.compile(r"(?:is invalid: \[?|: (?:errors:\s+)?\.)spec\.template\.")


class Reconciler:
    def __init__(
        self,
        observer: Observer,
        writer: Writer,
        board: Board,
        queue: WorkQueue[Key],
        config: ClusterConfig,
        home: str,
        metrics: Metrics,
    ) -> None:
        self._board = board
        self._queue = queue
        self._metrics = metrics
        self._observer = observer
        self._writer = writer
        self._config = config
        self._home = home
        self._memories: dict[Key, Memory] = {}

    async def reconcile(self, key: Key) -> bool:
        """False if something is left to try again later."""
        raw = self._observer.endpoints.get(*key)
        if raw is None or "deletionTimestamp" in raw["metadata"]:
            self._memories.pop(key, None)
            self._board.post(key, None, None)
            self._queue.add_at(key, None)
            self._metrics.forget(key)
            return True
        try:
            endpoint = Endpoint.model_validate(raw)
        except ValidationError as error:
            await self._report(raw, status_of_unreadable(raw, describe(error), clock.now()), [])
            return True
        memory = self._memories.get(key)
        if memory is None or memory.uid != raw["metadata"]["uid"]:
            memory = self._memories[key] = Memory(raw["metadata"]["uid"])

        config_maps = await self._observer.read_config_maps(endpoint)
        await self._observer.read_logs(key)
        seen = self._observer.observe(endpoint, config_maps, memory.rejected)
        seen = replace(seen, answer=self._board.answer_to(key))
        planned = plan(seen, self._config, self._home, clock.now())
        is_asking = self._follow_up(key, endpoint, planned)
        refused = await self._carry_out(planned, seen, memory)
        self._time_wake(key, seen, planned, memory)
        if not refused:
            await self._writer.post_events(restart_events(raw, planned.losses, clock.now()))
        if is_asking and not refused:
            # The pool's answer brings the next pass, which a status would only delay.
            self._queue.add_at(key, clock.timestamp() + _ANSWER_SECONDS)
            return True

        await self._observer.read_logs(key)
        seen = self._observer.observe(endpoint, config_maps, memory.rejected)  # with what was just written
        seen = await self._observer.with_news(seen, clock.now())
        status = status_of(seen, planned, refused, self._config, self._home, clock.now())
        await self._report(raw, status, planned.revision.warnings if planned.revision else [])
        return refused is None

    def _follow_up(self, key: Key, endpoint: Endpoint, planned: Plan) -> bool:
        """Arranges the next pass. True if it has just asked its pool for a first replica."""
        spec, scale = endpoint.spec, planned.scale
        self._queue.add_at(key, min(filter(None, (scale.recheck_at, planned.trial.recheck_at)), default=None))
        can_grow = 0 < scale.wanted < spec.most_replicas
        self._observer.expect_demand(key, scale.wanted * target_concurrency(spec) if can_grow else None)
        is_news = self._board.post(key, spec.pool.name if spec.pool else None, scale.claim)
        return is_news and scale.wait is not None

    def _time_wake(self, key: Key, seen: Observed, planned: Plan, memory: Memory) -> None:
        since = seen.demand.waiting_since
        if planned.scale.size.replicas and not seen.running and since:
            self._metrics.wakes.labels(*key).inc()
            memory.wake_began = since
        elif not planned.scale.size.replicas:
            memory.wake_began = None
        elif memory.wake_began and any(map(is_ready, seen.pods)):
            self._metrics.wake_seconds.labels(*key).observe(clock.timestamp() - memory.wake_began)
            memory.wake_began = None

    async def _carry_out(self, planned: Plan, seen: Observed, memory: Memory) -> Finding | None:
        """Returns the first lasting refusal. A passing failure raises, and the pass is tried again."""
        for item in planned.rehearse:
            try:
                await self._writer.rehearse(item)
            except ApiError as error:
                if rejection := _rejection(item, error, memory):
                    return rejection
        for item in planned.disown:
            await self._writer.disown(item)
        for item in planned.cut_short:  # first, as a kubelet keeps to the grace period that it began with
            await self._writer.delete(item, _SHORT_GRACE_SECONDS)
        for item in planned.delete:
            await self._writer.delete(item)
        refused, unguarded = None, set()
        for item in planned.apply:
            # Nothing starts half equipped, but what runs can still be edited and scaled.
            if refused and not seen.deployment:
                break
            group = label_of(item, GROUP_LABEL)
            if item["kind"] == "StatefulSet" and item["spec"]["replicas"] and group in unguarded:
                continue
            if problem := await self._apply(item, memory):
                refused = problem
                unguarded |= {group} if item["kind"] == "NetworkPolicy" else set()
        return refused

    async def _apply(self, item: Object, memory: Memory) -> Finding | None:
        try:
            await self._writer.apply(item, memory)
        except NameClashError as error:
            return Finding(Reason.NAME_CLASH, str(error))
        except ApiError as error:
            if rejection := _rejection(item, error, memory):
                return rejection
            if (
                (_is_invalid(error) and item["kind"] != "ControllerRevision")
                or error.status in (400, 403, 404)
                or "webhook" in str(error)
            ):
                return refusal(str(error), f"the {item['kind']}")
            raise
        return None

    async def _report(self, endpoint: Object, status: Object, warnings: list[str]) -> None:
        if status == endpoint.get("status"):
            return
        await self._writer.patch_status(endpoint, status)
        await self._writer.post_events(events_of(endpoint, status, warnings, clock.now()))


def _is_invalid(error: ApiError) -> bool:
    return error.status == 422 or _WRONG_SHAPE in str(error)


def _rejection(item: Object, error: ApiError, memory: Memory) -> Finding | None:
    """A policy may deny with 422 too, but only a fault in the template lasts as long as the revision."""
    if (
        _is_invalid(error)
        and item["kind"] in ("Deployment", "StatefulSet")
        and _IN_TEMPLATE.search(str(error))
    ):
        what = "the pod" if item["kind"] == "Deployment" else "a worker's pod"
        message = f"Kubernetes found {what} invalid: {quoted(str(error))}"
        memory.rejected = {revision_of(item): message}
        return Finding(Reason.REJECTED, message)
    return None
