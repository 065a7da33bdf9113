"""Reads a list in pages that stay small in memory, however large its objects are."""

from collections.abc import AsyncIterator, Mapping

from roundhouse.api.names import Object
from roundhouse.kube.client import Client, ResponseTooLargeError, check_list

PAGE_SIZE = 500
MAX_PAGE_BYTES = 16 * 2**20
_SHRINK_FACTOR = 8


async def read_pages(
    client: Client, path: str, query: Mapping[str, str], accept: str
) -> AsyncIterator[Object]:
    """Yield the pages of the list at `path`. Only a page of one object may exceed `MAX_PAGE_BYTES`.

    The API server limits a page by its number of objects alone, and 500 large pods are gigabytes. So a page
    that turns out too large is abandoned, and requested again with fewer objects.
    """
    limit = PAGE_SIZE
    position: dict[str, str] = {}
    while True:
        page_query = {**query, **position, "limit": str(limit)}
        max_bytes = MAX_PAGE_BYTES if limit > 1 else None
        try:
            page = await client.call("GET", path, query=page_query, accept=accept, max_bytes=max_bytes)
        except ResponseTooLargeError:
            limit = max(limit // _SHRINK_FACTOR, 1)
            continue
        check_list(page)
        yield page
        if not page["metadata"].get("continue"):
            return
        position = {"continue": page["metadata"]["continue"]}
        limit = min(limit * 2, PAGE_SIZE)
