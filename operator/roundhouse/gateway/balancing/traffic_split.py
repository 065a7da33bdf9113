"""Which endpoint takes a request: one of those that share its name, and then that one's fallbacks."""

import random
from collections.abc import Sequence

from roundhouse.api.keys import Scope
from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.discovery.table import Model, Table
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import Route


def drawn(
    name: str, model: Model, route: Route, scopes: Sequence[Scope], table: Table, tried: Sequence[Model] = ()
) -> Model:
    """`model` is what `name` resolved to. A share that cannot be served goes to the others."""
    shares = [share for share in table.shares(name, model, scopes) if share[1] and _serves(share[0], route)]
    shares = [share for share in shares if all(share[0].name != each.name for each in tried)]
    if not shares:
        return model
    ready = [share for share in shares if share[0].backends or share[0].available]
    models, weights = zip(
        *(ready or [share for share in shares if not share[0].stuck] or shares), strict=True
    )
    chosen: Model = random.choices(models, weights)[0]
    return chosen


def fallbacks(model: Model, route: Route, scopes: Sequence[Scope], table: Table) -> list[Model]:
    """In order. It ends at one that the caller may not use, and before it would return to an earlier one."""
    chain = [model]
    while (last := chain[-1]).fallback and not last.adapter:
        name = f"{last.fallback}@{last.namespace}"
        try:
            found = table.find(name, scopes)
        except GatewayError:  # the name is ambiguous, which is not this client's mistake
            break
        found = found and drawn(name, found, route, scopes, table, chain)
        if not found or any(found.full_name == each.full_name for each in chain):
            break
        chain.append(found)
    return [each for each in chain[1:] if _serves(each, route)]


def _serves(model: Model, route: Route) -> bool:
    return route.trait in traits_of(model.engine).routes
