"""Makes the writes that a plan lists, and turns the API server's refusals into findings for the status."""

import logging
import re
from enum import Enum, auto

from roundhouse.api.names import GROUP_LABEL, FullName, Object
from roundhouse.api.objects import KubeObject, Workload
from roundhouse.api.status import Reason
from roundhouse.controller.apply import NameClashError, Writer
from roundhouse.controller.endpoint.decide.plan import Plan
from roundhouse.controller.endpoint.memory import EndpointMemory
from roundhouse.diagnosis.admission import explain_refusal
from roundhouse.diagnosis.findings import Finding, sanitize_message
from roundhouse.kube.client import ApiError

log = logging.getLogger(__name__)

_SHORT_GRACE_SECONDS = 3
# What server-side apply says about an unknown field or a value of the wrong type.
_SCHEMA_ERROR = "failed to create typed patch object"
_ERROR_IN_POD_TEMPLATE = re.compile(r"(?:is invalid: \[?|: (?:errors:\s+)?\.)spec\.template\.")


class _WriteFailure(Enum):
    """The kinds of failure of a child's write, each of which is handled differently."""

    INVALID_TEMPLATE = auto()
    """The revision's pod template is invalid, so the revision is not tried again."""
    REFUSED = auto()
    """A quota, a policy or a webhook refuses the child. That is reported, and the write is retried."""
    TRANSIENT = auto()
    """Anything else, such as a conflict or an outage. The whole reconcile fails and is retried."""


async def execute_plan(
    plan: Plan, writer: Writer, memory: EndpointMemory, *, has_deployment: bool
) -> Finding | None:
    """Make the plan's writes, and return why a child was refused, if any was.

    A transient failure raises ApiError. `has_deployment` says whether the endpoint's Deployment exists.
    """
    if rejection := await _dry_run(plan.dry_run, writer, memory):
        return rejection
    for claim in plan.orphan:
        await writer.orphan(claim.raw)
    # Delete these pods before another write can stop them: a kubelet keeps the first grace period it sees.
    for pod in plan.delete_without_drain:
        await writer.delete(pod.raw, _SHORT_GRACE_SECONDS)
    for item in plan.delete:
        await writer.delete(item.raw)
    refusal = await _apply_children(plan.apply, writer, memory, has_deployment)
    for job in plan.apply_if_allowed:
        if job_refusal := await _apply_child(job, writer, memory):
            log.warning("going on without Job %s: %s", FullName.of(job), job_refusal.message)
    return refusal


async def _dry_run(children: list[Object], writer: Writer, memory: EndpointMemory) -> Finding | None:
    """Have the API server validate the children, and return a finding if a pod template is invalid.

    The revision is then remembered as rejected. Any other failure is left for the real write to report.
    """
    for child in children:
        try:
            await writer.dry_run(child)
        except ApiError as error:
            if _classify(child["kind"], error) is _WriteFailure.INVALID_TEMPLATE:
                return _reject_revision(child, error, memory)
    return None


async def _apply_children(
    children: list[Object], writer: Writer, memory: EndpointMemory, has_deployment: bool
) -> Finding | None:
    """Apply the children in order, and return the last refusal, or None if all were accepted.

    For an endpoint that has no Deployment yet, the first refusal ends the writes.
    """
    last_refusal = None
    groups_without_policy: set[int] = set()
    for child in children:
        if groups_without_policy and _runs_workers_of(child, groups_without_policy):
            continue  # Workers accept anyone's connections, so they never start without their policy.
        refusal = await _apply_child(child, writer, memory)
        if refusal is None:
            continue
        # A new endpoint does not start with a child missing. A running one can still be edited and scaled.
        if not has_deployment:
            return refusal
        last_refusal = refusal
        parsed = KubeObject.parse(child)
        if parsed.kind == "NetworkPolicy" and parsed.label(GROUP_LABEL):
            groups_without_policy.add(parsed.group)
    return last_refusal


def _runs_workers_of(child: Object, groups: set[int]) -> bool:
    """Return whether the child is a StatefulSet that would run workers in one of these groups."""
    if child["kind"] != "StatefulSet":
        return False
    stateful_set = Workload.parse(child)
    return stateful_set.replicas > 0 and stateful_set.group in groups


async def _apply_child(child: Object, writer: Writer, memory: EndpointMemory) -> Finding | None:
    """Apply one child, and return why it was refused, if it was. A transient failure raises ApiError."""
    try:
        await writer.apply(child, memory.applied)
    except NameClashError as error:
        return Finding(Reason.NAME_CLASH, str(error))
    except ApiError as error:
        match _classify(child["kind"], error):
            case _WriteFailure.INVALID_TEMPLATE:
                return _reject_revision(child, error, memory)
            case _WriteFailure.REFUSED:
                return explain_refusal(str(error), f"the {child['kind']}")
            case _WriteFailure.TRANSIENT:
                raise
    return None


def _classify(kind: str, error: ApiError) -> _WriteFailure:
    """Return which kind of failure `error` is, given the `kind` of the child that was being written."""
    message = str(error)
    is_invalid = error.status == 422 or _SCHEMA_ERROR in message
    # A policy may deny with 422 too, but only a fault in the template lasts as long as the revision does.
    if is_invalid and kind in ("Deployment", "StatefulSet") and _ERROR_IN_POD_TEMPLATE.search(message):
        return _WriteFailure.INVALID_TEMPLATE
    # A ControllerRevision cannot be edited. A write to one is invalid only until the old one has gone.
    if is_invalid and kind != "ControllerRevision":
        return _WriteFailure.REFUSED
    if error.status in (400, 403, 404) or "webhook" in message:
        return _WriteFailure.REFUSED
    return _WriteFailure.TRANSIENT


def _reject_revision(workload: Object, error: ApiError, memory: EndpointMemory) -> Finding:
    """Remember that the revision of this Deployment or StatefulSet is invalid, and return the finding."""
    subject = "the pod" if workload["kind"] == "Deployment" else "a worker's pod"
    message = f"Kubernetes found {subject} invalid: {sanitize_message(str(error))}"
    memory.rejected_revisions = {KubeObject.parse(workload).revision: message}
    return Finding(Reason.REJECTED, message)
