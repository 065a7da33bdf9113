"""An endpoint's `routing`, which says how the gateway shares out its requests."""

from collections import deque
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, NamedTuple

from pydantic import Field, StringConstraints

from roundhouse.api.base import ApiModel, Count
from roundhouse.api.names import FullName


class Routing(ApiModel):
    weight: Annotated[int, Field(ge=0, le=100)] | None = None
    """This endpoint's percentage of a name that it shares, through `aliases`, with another in its namespace.
    The other takes the rest. A canary gets its percentage only once it has served."""
    fallback: Annotated[str, StringConstraints(pattern=r"^[^@\s]+$", max_length=253)] | None = None
    """Another name in this namespace, which takes the requests that this endpoint cannot."""
    max_concurrency: Count | None = None
    """The requests that each gateway sends to one replica at a time. More wait, and keys take turns."""


class FallbackLink(NamedTuple):
    """The names that an endpoint answers to, and the name that it falls back to."""

    name: str
    aliases: Sequence[str]
    fallback: str | None


def fallback_cycle(start: FallbackLink, others: Iterable[FallbackLink], namespace: str) -> str | None:
    """Return an error message if following fallbacks from `start` leads back to it, else None.

    `others` are the other endpoints of the namespace.
    """
    links = {link.name: link for link in (*others, start)}
    graph = _fallback_graph(links.values())
    # A breadth-first search, which notes for each name the name that led to it.
    reached_from: dict[str, str] = {}
    queue = deque([start.name])
    while queue and start.name not in reached_from:
        name = queue.popleft()
        for target in graph.get(name, ()):
            if target not in reached_from:
                reached_from[target] = name
                queue.append(target)
    if start.name not in reached_from:
        return None

    backwards = [start.name, reached_from[start.name]]
    while backwards[-1] != start.name:
        backwards.append(reached_from[backwards[-1]])
    # Full names, so that the gateway can hide those that a key may not see.
    chain = " -> ".join(str(FullName(name, namespace)) for name in reversed(backwards) if name in links)
    return f"routing.fallback: {chain} is a cycle; remove one of these fallbacks"


def names_on_a_cycle(links: Iterable[FallbackLink]) -> set[str]:
    """Return the names and aliases on one cycle of a namespace's fallbacks. Empty if there is no cycle."""
    try:
        TopologicalSorter(_fallback_graph(links)).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def _fallback_graph(links: Iterable[FallbackLink]) -> dict[str, list[str]]:
    """Map each endpoint's name to its fallback, and each alias to the endpoints that have it.

    An endpoint's own name beats another's alias.
    """
    by_name = {}
    by_alias: dict[str, list[str]] = {}
    for link in links:
        by_name[link.name] = [link.fallback] if link.fallback else []
        for alias in link.aliases:
            by_alias.setdefault(alias, []).append(link.name)
    return by_alias | by_name
