"""An endpoint's `routing`, which says how the gateway shares out its requests."""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, StringConstraints

from roundhouse.api.base import ApiModel, Count
from roundhouse.api.names import FullName


class Routing(ApiModel):
    weight: Annotated[int, Field(ge=0, le=100)] | None = None
    """This endpoint's percentage of a name that it shares, through `aliases`, with another in its namespace.
    The other takes the rest."""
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
    visited = set()
    # A breadth-first search: the loop also takes the paths that it appends.
    paths = [[start]]
    for path in paths:
        for link in _fallback_targets(path[-1], links):
            if link is start:
                # Full names, so that the gateway can hide those that a key may not see.
                chain = " -> ".join(str(FullName(each.name, namespace)) for each in (*path, start))
                return f"routing.fallback: {chain} is a cycle; remove one of these fallbacks"
            if link.name not in visited:
                visited.add(link.name)
                paths.append([*path, link])
    return None


def _fallback_targets(link: FallbackLink, links: dict[str, FallbackLink]) -> list[FallbackLink]:
    """Return the endpoints that `link` falls back to. `links` holds all endpoints by name.

    An endpoint whose own name matches the fallback wins. Otherwise, every endpoint with that alias is
    returned.
    """
    if not link.fallback:
        return []
    if link.fallback in links:
        return [links[link.fallback]]
    return [each for each in links.values() if link.fallback in each.aliases]
