"""Judges the CRDs, the operator's Lease and the gateways' pods."""

from collections.abc import Iterator, Sequence

from roundhouse.api.names import API_VERSION, VERSION, Object, component_selector
from roundhouse.api.pods import is_live, is_ready, moment
from roundhouse.cli.commands.doctor.findings import Finding, broken, listed, ok, warning
from roundhouse.cli.output import duration

_APPLY = "roundhouse crds | kubectl apply --server-side -f -"


def judge_served(ours: Sequence[Object], discovered: Object | None) -> Finding:
    """`discovered` is the API's list of the group's resources, which every user may read."""
    served = {each["name"] for each in (discovered or {}).get("resources", ())}
    names = [each["spec"]["names"] for each in ours]
    if missing := [each["kind"] for each in names if each["plural"] not in served]:
        return broken("crds", f"the cluster does not serve {listed(missing)} in {API_VERSION}", _APPLY)
    return ok("crds", f"{listed(each['kind'] for each in names)} are served")


def judge_schema(ours: Object, installed: Object) -> list[Finding]:
    missing = list(_missing(_schema(ours), _schema(installed), ""))
    message = f"{ours['metadata']['name']} is older than this command: it lacks {listed(missing)}"
    return [warning("crds", message, f"upgrade the chart, or: {_APPLY}")] if missing else []


def _schema(definition: Object) -> Object:
    versions = (each for each in definition["spec"]["versions"] if each["name"] == VERSION)
    return next((each["schema"]["openAPIV3Schema"] for each in versions), {})


def _missing(ours: Object, theirs: Object, path: str) -> Iterator[str]:
    if "items" in ours:
        yield from _missing(ours["items"], theirs.get("items", {}), path)
    for name, field in ours.get("properties", {}).items():
        if name in theirs.get("properties", {}):
            yield from _missing(field, theirs["properties"][name], f"{path}{name}.")
        else:
            yield path + name


def is_fresh(lease: Object | None, now: float) -> bool:
    """By this machine's clock, which may be wrong in either direction."""
    spec = (lease or {}).get("spec", {})
    if not (spec.get("holderIdentity") and spec.get("renewTime")):
        return False
    return bool(abs(now - moment(spec["renewTime"])) <= spec.get("leaseDurationSeconds", 0))


def judge_lease(earlier: Object | None, lease: Object | None, now: float, home: str) -> Finding:
    """One that changed between two looks is alive, whatever the clocks say."""
    spec = (lease or {}).get("spec", {})
    holder, renewed = spec.get("holderIdentity"), spec.get("renewTime")
    if holder and (is_fresh(lease, now) or renewed != (earlier or {}).get("spec", {}).get("renewTime")):
        return ok("operator", f"{holder} holds the lease")
    if holder and renewed:
        cause = f"{holder} last renewed the lease {duration(max(now - moment(renewed), 0))} ago"
    else:
        cause = f"no operator holds the lease in {home}"
    return broken("operator", f"{cause}, so no model starts, wakes or changes", _describe("operator", home))


def judge_gateways(pods: Sequence[Object], home: str) -> Finding:
    live = list(filter(is_live, pods))
    if not live:
        advice = "install Roundhouse's chart, or give --gateway-namespace or --context"
        return broken("gateways", f"there is no gateway pod in {home}", advice)
    unready = [pod for pod in live if not is_ready(pod)]
    message = f"{len(live) - len(unready)} of {len(live)} ready in {home}"
    if not unready:
        return ok("gateways", message)
    message += f"; {listed(map(_why_unready, unready))}"
    return (broken if unready == live else warning)("gateways", message, _describe("gateway", home))


def _why_unready(pod: Object) -> str:
    status = pod.get("status", {})
    waits = (each.get("state", {}).get("waiting", {}) for each in status.get("containerStatuses", ()))
    reason = next((each["reason"] for each in waits if "reason" in each), None)
    is_pending = status.get("phase") == "Pending"
    return f"{pod['metadata']['name']}: {reason or ('Pending' if is_pending else 'not ready')}"


def _describe(component: str, home: str) -> str:
    return f"kubectl -n {home} describe pods -l {component_selector(component)}"
