"""Keeps an endpoint's guards supplied with their tokens' hashes, and says whether the endpoint is guarded."""

from collections.abc import Iterable

from roundhouse.api.guard import is_guarded
from roundhouse.api.names import Object
from roundhouse.api.status import Reason
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.diagnosis.findings import Finding
from roundhouse.workloads.guard.hashes import hashes_config_map
from roundhouse.workloads.guard.sidecar import why_unguarded
from roundhouse.workloads.revisions import Revision

_GUARDED = Finding(Reason.GUARDED, "its engine admits only the gateway and the operator")
_TOKEN_REFUSED = Finding(
    Reason.TOKEN_REFUSED,
    "a pod's guard refuses the gateway's token, so requests wait. After the guards' Secret has changed, "
    "pods learn the new tokens within about 2 minutes",
)
_GROUP_PORTS_OPEN = Finding(
    Reason.GROUP_PORTS_OPEN,
    "its HTTP port is guarded, but only a NetworkPolicy protects the ports between its head and its workers",
)
_EARLIER_REVISION = "it runs an earlier revision, which has no guard"


def guard_config_maps(observed: Observed, revisions: Iterable[Revision]) -> list[Object]:
    """Return the ConfigMap of token hashes in a list, if any of these revisions has the guard.

    The list is also empty until the operator has read the Secret from which the tokens are derived.
    """
    if observed.guard_hashes is None or not any(is_guarded(revision.pod) for revision in revisions):
        return []
    return [hashes_config_map(observed.endpoint, observed.guard_hashes)]


def guard_finding(observed: Observed, revision: Revision | None) -> Finding | None:
    """Return the reason and message of the condition `Guarded`, which is true only for the reason Guarded.

    Returns None for a revision outside a pool with sharing, whose endpoint does not have the condition.
    """
    if revision is None or not revision.is_bound_by_pool:
        return None
    if not is_guarded(revision.pod):
        if unguarded := why_unguarded(observed.endpoint.spec):
            return Finding(unguarded.reason, unguarded.message)
        reason = Reason.HOST_NETWORK if revision.pod["spec"].get("hostNetwork") else Reason.OWN_COMMAND
        return Finding(reason, _EARLIER_REVISION)
    if observed.demand.token_refused:
        return _TOKEN_REFUSED
    return _GROUP_PORTS_OPEN if revision.workers else _GUARDED
