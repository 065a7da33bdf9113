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
    """Pick at random, by weight, which of the endpoints that share the model `name` gets this request.

    `endpoint` is the result of looking `name` up in the table, and is returned if there is nothing to pick
    from. An endpoint is left out if it is outside the caller's `scopes`, is in `excluded_names`, or lacks the
    route. Endpoints that are ready or asleep are preferred, and then those that may still start.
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
