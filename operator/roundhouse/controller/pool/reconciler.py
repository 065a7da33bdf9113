"""One pass over one pool: observe, decide, write the decision down, and only then act on it."""

import logging
from collections import Counter
from dataclasses import replace

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe
from roundhouse.api.durations import seconds_of
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.pool import Pool
from roundhouse.api.status import Reason
from roundhouse.controller import clock
from roundhouse.controller.allocation.board import Board
from roundhouse.controller.allocation.messages import Answer
from roundhouse.controller.apply import Writer
from roundhouse.controller.endpoint.decide.events import condition_events, event_about
from roundhouse.controller.metrics import Metrics
from roundhouse.controller.observe.informers import Observer
from roundhouse.controller.pool.scheduler_input import Applicant, Premises, member_of, pool_nodes, seat_name
from roundhouse.controller.workqueue import WorkQueue
from roundhouse.diagnosis.findings import quoted
from roundhouse.kube.client import ApiError
from roundhouse.scheduler.inputs import ANYWHERE, Rules
from roundhouse.scheduler.messages import impossible
from roundhouse.scheduler.schedule import decide
from roundhouse.scheduler.snapshot import Books
from roundhouse.scheduler.state import Decision, Wait
from roundhouse.scheduler.status import ledger_of, status_of
from roundhouse.workloads.pod.accelerators import hardware_named
from roundhouse.workloads.scheduling_gate import is_gated, release

log = logging.getLogger(__name__)

_GOES_FIRST = {"controller.kubernetes.io/pod-deletion-cost": "-1000"}


class PoolReconciler:
    def __init__(
        self,
        observer: Observer,
        writer: Writer,
        board: Board,
        queue: WorkQueue[str],
        config: ClusterConfig,
        metrics: Metrics,
    ) -> None:
        self._observer = observer
        self._writer = writer
        self._board = board
        self._queue = queue
        self._config = config
        self._metrics = metrics

    async def reconcile(self, name: str) -> bool:
        raw = self._observer.pools.get("", name)
        if raw is None or not self._observer.hardware.is_synced:
            return True
        try:
            pool = Pool.model_validate(raw)
        except ValidationError as error:
            log.warning("pool %s: %s", name, describe(error))
            return True
        applicants = self._observer.applicants(pool, self._board)
        now = clock.timestamp()
        if self._board.is_filling(now) and any(each.claim is None for each in applicants):
            self._queue.add_at(name, now + 1)
            return True

        premises, problem = self._premises(pool)
        nodes = pool_nodes(pool, applicants, premises)
        members = [member_of(each, pool, premises) for each in applicants]
        decision = decide(_rules(pool), nodes, members, ledger_of(pool.status), now)
        status = status_of(pool, nodes, members, decision, problem, now)
        if status != pool.status:
            await self._writer.patch_pool_status(raw, status)
        self._queue.add_at(name, decision.recheck_at)
        refusals = await self._mark_pods(decision, applicants)
        books = Books(_rules(pool), nodes, members, decision.ledger, now)
        self._answer(books, decision.waits | refusals, applicants)
        await self._announce(raw, status, decision)
        return not refusals

    def _premises(self, pool: Pool) -> tuple[Premises, str | None]:
        watch = self._observer.hardware
        unlocated = Premises(None, list(watch.nodes), list(watch.volumes), list(watch.holders.values()))
        try:
            hardware = hardware_named(pool.spec.accelerator.type, self._config)
        except SpecError as error:
            return unlocated, str(error)
        if hardware.device_class_name or not hardware.resource:
            problem = f"nodes do not count {hardware.name} devices, so the pool needs capacity"
            return unlocated, None if pool.spec.capacity else problem
        return unlocated if pool.spec.elastic else replace(unlocated, resource=hardware.resource), None

    def _answer(self, books: Books, waits: dict[str, Wait], applicants: list[Applicant]) -> None:
        grants = Counter(grant.member for grant in books.grants.values())
        for applicant in applicants:
            if claim := applicant.claim:
                member = books.members[applicant.full_name]
                roomy = {name for name, node in books.nodes.items() if node.devices >= claim.devices}
                # Also for one that asks for nothing yet, which would otherwise download in vain.
                wait = waits.get(member.name) if claim.wanted else impossible(books, member)
                answer = Answer(
                    claim,
                    grants[member.name],
                    member.parts[0].nodes & (roomy - {ANYWHERE}),
                    wait.message if wait else None,
                    bool(wait and wait.never_fits),
                )
                self._board.answer((applicant.namespace, applicant.name), answer)

    async def _mark_pods(self, decision: Decision, applicants: list[Applicant]) -> dict[str, Wait]:
        """Returns the refusals by member: a policy in one namespace must not stall the others."""
        doomed = {(each.member, each.pod) for each in decision.doomed}
        places = {(each.member, each.pod): each.node for each in decision.releases}
        refusals = {}
        for applicant in applicants:
            for pod in applicant.pods:
                key = (applicant.full_name, seat_name(pod))
                try:
                    if key in doomed:
                        await self._hint(pod, is_alone=len(applicant.pods) == 1)
                    elif key in places and is_gated(pod):
                        await self._writer.patch_pod(pod, release(pod, places[key]))
                except ApiError as error:
                    message = f"the operator may not change pod {key[1]}, and retries: {quoted(str(error))}"
                    refusals[applicant.full_name] = Wait(message)
        return refusals

    async def _hint(self, pod: Object, is_alone: bool) -> None:
        """Before a scale-down, since Kubernetes chooses the pod that goes."""
        if not pod["spec"].get("nodeName") and not is_gated(pod):
            await self._writer.delete(pod)  # it is pinned to a place that it has lost
        elif not is_alone and not _has(pod, _GOES_FIRST):
            await self._writer.patch_pod(pod, {"metadata": {"annotations": _GOES_FIRST}})

    async def _announce(self, pool: Object, status: Object, decision: Decision) -> None:
        now = clock.now()
        events = condition_events(pool, status, now)
        for eviction in decision.evictions:
            name, _, namespace = eviction.victim.partition("@")
            self._metrics.evictions.labels(pool["metadata"]["name"]).inc()
            for about in filter(None, (pool, self._observer.endpoints.get(namespace, name))):
                events.append(event_about(about, "Normal", Reason.EVICTED, eviction.message, now))
        await self._writer.post_events(events)


def _rules(pool: Pool) -> Rules:
    spec = pool.spec
    return Rules(spec.eviction, seconds_of(spec.min_residency), spec.capacity, spec.elastic)


def _has(pod: Object, annotations: dict[str, str]) -> bool:
    return bool(annotations.items() <= pod["metadata"].get("annotations", {}).items())
