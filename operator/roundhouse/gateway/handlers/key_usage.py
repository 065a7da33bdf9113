"""Says which API keys an endpoint's requests come from, as far as the caller may know."""

from collections import Counter
from collections.abc import Iterable

from roundhouse.api.demand import DemandReport
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.discovery.table import EndpointView


def requests_by_key(
    endpoint: EndpointView, reports: Iterable[DemandReport], caller: Caller
) -> dict[str, int]:
    """Return the endpoint's running and held requests by key name, summed over the gateways' `reports`.

    An admin key whose own scope has the endpoint sees every key. Any other key sees only itself.
    """
    if caller.key is None:
        return {}
    counts: Counter[str] = Counter()
    for report in reports:
        if demand := report.get(endpoint.full_name):
            counts.update(demand.requests_by_key)
    sees_all = caller.key.admin and caller.require_admin().may_name(endpoint)
    return {name: count for name, count in counts.items() if sees_all or name == caller.key.name}
