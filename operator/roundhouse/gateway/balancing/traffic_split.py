"""Picks one of the endpoints that share a model name, at random and by `routing.weight`."""

import random
from collections.abc import Collection, Sequence

from roundhouse.api.keys import Scope
from roundhouse.gateway.balancing.capabilities import engine_serves
from roundhouse.gateway.discovery.table import EndpointTable, EndpointView
from roundhouse.gateway.routes import Route


def pick_by_weight(
    name: str,
    endpoint: EndpointView,
    route: Route,
    *,
    scopes: Sequence[Scope],
    table: EndpointTable,
    excluded_names: Collection[str] = (),
) -> EndpointView:
    """Return the endpoint that gets this request for the model `name`.

    `endpoint` is what the table found for the name. It is also the result if the name has no traffic split,
    or no usable share. The share of an endpoint that cannot serve the request goes to the others.
    """
    shares = [
        share
        for share in table.shares(name, endpoint.namespace, scopes)
        if share.weight
        and engine_serves(share.endpoint.engine, route)
        and share.endpoint.name not in excluded_names
    ]
    if not shares:
        return endpoint
    ready_or_asleep = [share for share in shares if share.endpoint.backends or share.endpoint.is_available]
    best = ready_or_asleep or [share for share in shares if not share.endpoint.is_stuck] or shares
    (picked,) = random.choices(best, weights=[share.weight for share in best])
    return picked.endpoint
