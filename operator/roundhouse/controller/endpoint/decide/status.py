"""An endpoint's status, from what was observed and planned. Pure."""

from datetime import datetime

from roundhouse.api.config import ClusterConfig
from roundhouse.api.names import GATEWAY_SERVICE, Object
from roundhouse.api.redaction import shortened
from roundhouse.api.status import Condition, Reason, Status
from roundhouse.controller.endpoint.decide.conditions import (
    Verdicts,
    awake_verdicts,
    phase_of,
    standing_of,
    trial_verdicts,
    verdicts_of,
)
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.controller.endpoint.decide.plan import Plan
from roundhouse.controller.endpoint.decide.progress import Progress
from roundhouse.controller.endpoint.decide.worker_status import hardware_of, layers_of, workers_of
from roundhouse.diagnosis.findings import Finding
from roundhouse.workloads.labels import head_selector

_LONGEST_MESSAGE = 2000


def status_of(
    seen: Observed, planned: Plan, refused: Finding | None, config: ClusterConfig, home: str, now: datetime
) -> Object:
    """`refused` is why a child could not be written."""
    metadata, before = seen.endpoint.metadata, seen.endpoint.status
    revision = planned.revision
    misconfigured = planned.problem or refused
    current = seen.current_revision
    pods = standing_of(seen, planned.scale, now)
    verdicts = verdicts_of(seen, planned.scale, pods, misconfigured, now)
    if not misconfigured:
        verdicts |= trial_verdicts(seen, planned.trial, pods, verdicts)
    gateway = config.gateway.url.rstrip("/") or f"http://{GATEWAY_SERVICE}.{home}.svc"
    return Status(
        observed_generation=metadata.generation,
        phase=phase_of(verdicts),
        conditions=_conditions(verdicts, before, metadata.generation, now),
        replicas=pods.live,
        ready_replicas=pods.ready,
        selector=",".join(f"{key}={value}" for key, value in head_selector(metadata.name).items()),
        url=f"{gateway}/models/{metadata.name}@{metadata.namespace}/v1",
        model=revision.model if revision else None,
        accelerator=hardware_of(revision) if revision else None,
        adapters=revision.adapters if revision else [],
        settings=planned.settings,
        current_revision=current,
        last_served_revision=current if pods.serving else before.get("lastServedRevision"),
        failed_start=planned.scale.failed_start,
        rollback=planned.trial.rollback,
        workers=workers_of(seen, revision),
        layers=layers_of(seen),
    ).dump()


def status_of_unreadable(endpoint: Object, why: str, now: datetime) -> Object:
    """For a spec that the API server took and the models do not. Its children are left as they are."""
    before: Object = endpoint.get("status", {})
    generation = endpoint["metadata"]["generation"]
    ready = before.get("readyReplicas", 0)
    verdicts = awake_verdicts(
        Progress(ready, ready, False, None, None), Finding(Reason.INVALID_SPEC, why), ready or 1
    )
    conditions = _conditions(verdicts, before, generation, now)
    return before | Status(observed_generation=generation, phase="Failed", conditions=conditions).dump()


def _conditions(verdicts: Verdicts, before: Object, generation: int, now: datetime) -> list[Condition]:
    since = {
        (each["type"], each["status"]): each["lastTransitionTime"] for each in before.get("conditions", ())
    }
    return [
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=str(finding.reason),
            message=shortened(finding.message, _LONGEST_MESSAGE),
            observed_generation=generation,
            last_transition_time=since.get((kind, str(holds)), f"{now:%Y-%m-%dT%H:%M:%SZ}"),
        )
        for kind, (holds, finding) in verdicts.items()
    ]
