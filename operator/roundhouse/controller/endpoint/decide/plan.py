"""What should exist for an endpoint. Pure."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import SpecError
from roundhouse.api.names import ROLLED_BACK_LABEL, Object
from roundhouse.api.pods import created, has_ended, is_stopping, revision_of
from roundhouse.api.pool import Pool
from roundhouse.api.routing import Link, fallback_cycle
from roundhouse.api.status import Reason, Setting
from roundhouse.controller.endpoint.decide.groups import Steps, group_steps, still_needed
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.rollback import Trial, recorded, trial_of
from roundhouse.controller.endpoint.decide.scale import Scale, scale_of
from roundhouse.diagnosis.findings import Finding
from roundhouse.diagnosis.problems import is_still_failing
from roundhouse.settings.environment import resolve
from roundhouse.workloads.children import deployment, stored_revision, surroundings
from roundhouse.workloads.host_access import check_revision
from roundhouse.workloads.launch.report import SettingsError
from roundhouse.workloads.multinode.objects import Group, worker_sets
from roundhouse.workloads.pod.storage import cache_claim_name, claim_names
from roundhouse.workloads.pool_membership import as_member
from roundhouse.workloads.revisions import Revision, build_revision, revision_id


@dataclass(frozen=True)
class Plan:
    revision: Revision | None = None
    """What pods are made from: the spec's revision, or with a `problem` the one before it."""
    problem: Finding | None = None
    """Why the spec cannot be turned into pods."""
    settings: list[Setting] = field(default_factory=list)
    apply: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)
    disown: list[Object] = field(default_factory=list)
    """Claims that we made and that the user now names as their own."""
    scale: Scale = field(default_factory=Scale)
    cut_short: list[Object] = field(default_factory=list)
    """Pods to stop without draining."""
    losses: list[str] = field(default_factory=list)
    """Why groups are replaced."""
    trial: Trial = field(default_factory=Trial)
    rehearse: list[Object] = field(default_factory=list)
    """To show to the API server first: they are written only once the old group has gone."""


def plan(seen: Observed, config: ClusterConfig, home: str, now: datetime) -> Plan:
    stored = _stored_revisions(seen)
    problem, pool, trial = None, None, Trial()
    revision: Revision | None
    try:
        endpoint, pool = as_member(seen.endpoint, seen.pool, config), seen.pool
        _check_fallback(seen)
        revision = _wanted_revision(endpoint, seen, stored, config, home)
        settings = revision.settings
        proven = stored.get(seen.endpoint.status.get("lastServedRevision", ""))
        if proven and proven.id != revision.id and _may_return(proven, pool, seen, config):
            trial = trial_of(seen, revision.id, now)
            revision = proven if trial.rollback else revision
    except SpecError as error:
        problem = Finding(error.reason, str(error))
        settings = error.report if isinstance(error, SettingsError) else []
        revision = stored.get(seen.current_revision or "")
        trial = Trial(recorded(seen, now))  # or the end of this error would bring the bad revision back

    objects, rehearse, steps, scale = [], [], Steps(), Scale(can_start=False)
    if revision:
        may_grow = not problem or _may_run(revision, seen, config)
        if pool and revision.device_types != {pool.spec.accelerator.type}:
            pool = None  # an earlier revision, from before it joined
        scale = scale_of(seen, revision, pool, may_grow, trial.has_way_back, now)
        if trial.rollback:
            labels = scale.size.labels | {ROLLED_BACK_LABEL: trial.rollback.revision}
            scale = replace(scale, size=replace(scale.size, labels=labels))
        if scale.can_start or seen.deployment:
            objects = surroundings(seen.endpoint, revision, config, home, scale.size.replicas)
            if revision.workers:
                steps = group_steps(seen, revision, stored, scale.size, config)
            else:
                steps = Steps([deployment(seen.endpoint, revision, scale.size)])
        if revision.id not in stored:
            objects.append(stored_revision(seen.endpoint, revision))
            rehearse = worker_sets(seen.endpoint, Group(0, revision), False, {})
        objects += steps.apply
    wanted = [*objects, *filter(None, [scale.job])]
    if scale.job and scale.job not in seen.children:  # a Job cannot be edited
        objects = wanted
    theirs = _users_claims(seen, revision)
    surplus = [item for item in _surplus(seen, wanted, revision, stored) if item not in theirs]
    surplus += [*_ended_pods(seen, scale), *steps.delete]
    return Plan(
        revision,
        problem,
        settings,
        objects,
        surplus,
        theirs,
        scale,
        steps.cut_short,
        steps.losses,
        trial,
        rehearse,
    )


def _check_fallback(seen: Observed) -> None:
    spec = seen.endpoint.spec
    own = Link(seen.endpoint.metadata.name, spec.aliases, spec.routing.fallback)
    if cycle := fallback_cycle(own, seen.links, seen.endpoint.metadata.namespace):
        raise SpecError(Reason.FALLBACK_CYCLE, cycle)


def _users_claims(seen: Observed, revision: Revision | None) -> list[Object]:
    cache = seen.endpoint.spec.cache
    named = {cache.claim_name} if cache else set()
    if revision:
        mounted = {name for pod in revision.pods for name in claim_names(pod)}
        named |= mounted - {part["metadata"]["name"] for part in revision.parts}
    return [claim for claim in seen.of_kind("PersistentVolumeClaim") if claim["metadata"]["name"] in named]


def _wanted_revision(
    endpoint: Endpoint, seen: Observed, stored: dict[str, Revision], config: ClusterConfig, home: str
) -> Revision:
    variables = resolve(endpoint.spec, seen.config_maps)
    identity = revision_id(endpoint, variables)
    if identity in seen.rejected:
        raise SpecError(Reason.REJECTED, seen.rejected[identity])
    revision = stored.get(identity) or build_revision(endpoint, variables, config, home)
    check_revision(revision, seen.endpoint.metadata.namespace, config)
    return revision


def _may_run(revision: Revision, seen: Observed, config: ClusterConfig) -> bool:
    try:
        check_revision(revision, seen.endpoint.metadata.namespace, config)
    except SpecError:
        return False
    return True


def _may_return(proven: Revision, pool: Pool | None, seen: Observed, config: ClusterConfig) -> bool:
    fits_pool = not pool or proven.device_types == {pool.spec.accelerator.type}
    return fits_pool and _may_run(proven, seen, config)


def _stored_revisions(seen: Observed) -> dict[str, Revision]:
    revisions = {}
    for item in seen.of_kind("ControllerRevision"):
        with suppress(ValidationError):  # an unreadable one is deleted, and made again if it is needed
            revision = Revision.model_validate(item.get("data"))
            revisions[revision.id] = revision
    return revisions


def _surplus(
    seen: Observed, wanted: list[Object], revision: Revision | None, stored: dict[str, Revision]
) -> list[Object]:
    in_use = {seen.current_revision, seen.endpoint.status.get("lastServedRevision"), revision and revision.id}
    in_use |= {revision_of(each) for each in (*seen.engine_pods, *seen.of_kind("StatefulSet"))}
    surplus = [
        item for item in seen.of_kind("ControllerRevision") if revision_of(item) not in in_use & stored.keys()
    ]
    if wanted:
        surplus += _unwanted_children(seen, wanted, [stored[each] for each in stored if each in in_use])
    return surplus


def _ended_pods(seen: Observed, scale: Scale) -> list[Object]:
    """A broken device fails each new pod, and nothing else clears them.

    The newest stays as evidence, but not through a sleep: it would fail the next start before that began.
    """
    ended = sorted((pod for pod in seen.pods if has_ended(pod) and not is_stopping(pod)), key=created)
    is_evidence = ended and not scale.asleep and is_still_failing(ended[-1], seen.pods)
    return ended[:-1] if is_evidence else ended


def _unwanted_children(seen: Observed, wanted: list[Object], in_use: list[Revision]) -> list[Object]:
    parts = [part for revision in in_use for part in revision.parts]
    kept = {(item["kind"], item["metadata"]["name"]) for item in (*wanted, *parts, *still_needed(seen))}
    if (cache := seen.endpoint.spec.cache) and cache.size is not None:  # even while no model needs it
        kept.add(("PersistentVolumeClaim", cache_claim_name(seen.endpoint.metadata.name)))
    return [
        child
        for child in seen.children
        if child["kind"] != "ControllerRevision"
        and (child["kind"], child["metadata"]["name"]) not in kept
        and not is_stopping(child)
    ]
