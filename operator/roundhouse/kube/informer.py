"""A list-and-watch copy of one kind. Each relist replaces the contents, so no deletion is missed."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing

from roundhouse.api.names import ENDPOINT_LABEL, Object
from roundhouse.kube.client import JSON, ApiError, Client
from roundhouse.kube.kinds import Kind

log = logging.getLogger(__name__)

Key = tuple[str, str]
"""Namespace and name."""

OnChange = Callable[[Object | None, Object | None], None]
"""Takes the object before and after a change, once the cache holds the change. None is absence."""

PAGE_SIZE = 500
WATCH_SECONDS = (60, 120)
LONGEST_RETRY_SECONDS = 5
_METADATA = "application/json;as={};g=meta.k8s.io;v=v1"


def key_of(item: Object) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


def _version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


class Cache:
    """Objects of `kind` in `namespaces` (all when empty) that match the label `selector`.

    `keep` cuts each down to what is needed, which includes its name, namespace and resourceVersion.
    """

    def __init__(
        self,
        client: Client,
        kind: Kind,
        *,
        namespaces: Sequence[str] = (),
        selector: str = "",
        on_change: OnChange = lambda before, after: None,
        metadata_only: bool = False,
        keep: Callable[[Object], Object] = lambda item: item,
    ) -> None:
        self.kind = kind
        self.synced = asyncio.Event()
        self._client = client
        self._scopes = set(namespaces) or {""}
        self._query = {"labelSelector": selector} if selector else {}
        self._on_change = on_change
        self._metadata_only = metadata_only
        self._keep = keep
        self._items: dict[Key, Object] = {}
        self._by_endpoint: defaultdict[Key, dict[str, Object]] = defaultdict(dict)
        self._seen_up_to: dict[str, int] = {}

    def __iter__(self) -> Iterator[Object]:
        return iter(self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def get(self, namespace: str, name: str) -> Object | None:
        return self._items.get((namespace, name))

    def of_endpoint(self, namespace: str, label: str) -> list[Object]:
        """The objects whose endpoint label has this value."""
        return list(self._by_endpoint.get((namespace, label), {}).values())

    def remember(self, written: Object) -> None:
        """Takes in the answer to a write, so that the next pass does not act on the state before it."""
        namespace = key_of(written)[0]
        if _version_of(written) > self._seen_up_to.get(namespace if namespace in self._scopes else "", 0):
            self._update(written)

    async def run(self) -> None:
        """Keeps the cache current until cancelled. While the API server is away, the contents stay."""
        async with asyncio.TaskGroup() as tasks:
            for scope in self._scopes:
                tasks.create_task(self._follow(scope))

    async def _follow(self, scope: str) -> None:
        failures = 0
        while True:
            try:
                await self._relist(scope)
                while True:
                    await self._watch(scope)
                    failures = 0
            except ApiError as error:
                if error.status == 404 and self.kind.optional:
                    self._listed(scope, 0)
                    await asyncio.sleep(WATCH_SECONDS[1])
                    continue
                if error.status != 410:  # an expired watch is routine
                    log.warning("watching %s: %s", self.kind.plural, error)
                await asyncio.sleep(min(0.2 * 2**failures, LONGEST_RETRY_SECONDS) * random.uniform(0.5, 1))
                failures = min(failures + 1, 10)

    async def _relist(self, scope: str) -> None:
        listed: dict[Key, Object] = {}
        query = {**self._query, "limit": str(PAGE_SIZE)}
        while True:
            page = await self._client.call(
                "GET", self.kind.path(scope), query=query, accept=self._accept("PartialObjectMetadataList")
            )
            listed.update((key_of(item), self._slimmed(item)) for item in page["items"] or ())
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        for key in [key for key in self._items if scope in ("", key[0]) and key not in listed]:
            self._set(key, None)
        for key, item in listed.items():
            # Not `_update`: after the cluster is restored from a backup, versions go backwards.
            if key not in self._items or _version_of(self._items[key]) != _version_of(item):
                self._set(key, item)
        self._listed(scope, _version_of(page))

    def _listed(self, scope: str, version: int) -> None:
        self._seen_up_to[scope] = version
        if self._seen_up_to.keys() == self._scopes:
            self.synced.set()

    async def _watch(self, scope: str) -> None:
        query = {**self._query, "resourceVersion": str(self._seen_up_to[scope])}
        events = self._client.watch(
            self.kind.path(scope),
            query,
            random.randint(*WATCH_SECONDS),
            self._accept("PartialObjectMetadata"),
        )
        async with aclosing(events):
            async for event in events:
                item = event["object"]
                self._seen_up_to[scope] = _version_of(item)
                if event["type"] != "BOOKMARK":
                    self._update(item, deleted=event["type"] == "DELETED")

    def _update(self, item: Object, deleted: bool = False) -> None:
        known = self._items.get(key_of(item))
        if deleted:
            if known and _version_of(known) <= _version_of(item):
                self._set(key_of(item), None)
        elif not known or _version_of(known) < _version_of(item):
            self._set(key_of(item), self._slimmed(item))

    def _set(self, key: Key, after: Object | None) -> None:
        before = self._items.pop(key, None)
        if before and (owner := _endpoint_of(before)):
            del self._by_endpoint[owner][key[1]]
            if not self._by_endpoint[owner]:
                del self._by_endpoint[owner]
        if after:
            self._items[key] = after
            if owner := _endpoint_of(after):
                self._by_endpoint[owner][key[1]] = after
        self._on_change(before, after)

    def _slimmed(self, item: Object) -> Object:
        metadata = item["metadata"]
        metadata.pop("managedFields", None)
        metadata.get("annotations", {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
        head = {"apiVersion": self.kind.api_version, "kind": self.kind.name}  # lists leave them out
        return self._keep(item | head)

    def _accept(self, partial_kind: str) -> str:
        return _METADATA.format(partial_kind) if self._metadata_only else JSON


def _endpoint_of(item: Object) -> Key | None:
    label = item["metadata"].get("labels", {}).get(ENDPOINT_LABEL)
    return (key_of(item)[0], label) if label else None
