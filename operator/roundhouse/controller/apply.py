"""Writes an endpoint's children: only its own, and only where they differ."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import APPLIED_ANNOTATION, ENDPOINT_LABEL, Object
from roundhouse.controller.drift import matches, stamped
from roundhouse.controller.endpoint.decide.observed import is_owned_by
from roundhouse.controller.metrics import Metrics
from roundhouse.kube import kinds
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Cache, key_of

log = logging.getLogger(__name__)

_APPLY = "application/apply-patch+yaml"
_MERGE = "application/merge-patch+json"
_MANAGER = {"fieldManager": "roundhouse"}
# Apply refuses unknown fields regardless. Validation would only parse the body again, for duplicate keys.
_APPLY_OPTIONS = {"force": "true", "fieldValidation": "Ignore"}


class NameClashError(RoundhouseError):
    pass


@dataclass
class Memory:
    """What passes over one endpoint remember, to repeat no write in vain. Losing it costs one write."""

    uid: str
    rejected: dict[str, str] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    """Paths that were someone else's."""
    altered: dict[str, Object] = field(default_factory=dict)
    """By path, what a mutating webhook made of our last write."""
    wake_began: float | None = None


class Writer:
    def __init__(self, client: Client, caches: Mapping[str, Cache], metrics: Metrics) -> None:
        """`caches` are by kind."""
        self._client = client
        self._caches = caches
        self._metrics = metrics

    async def apply(self, desired: Object, memory: Memory) -> None:
        desired = stamped(desired)
        kind = desired["kind"]
        cache = self._caches[kind]
        path = cache.kind.path(*key_of(desired))
        live = cache.get(*key_of(desired))
        if live is None and path not in memory.taken and await self._create(cache, desired):
            return
        live = live or await self._client.find(path)  # not ours, or stripped of our label
        if live and not is_owned_by(live, memory.uid):
            memory.taken.add(path)
            raise _clash(live, desired)
        memory.taken.discard(path)
        if live is None:
            if not await self._create(cache, desired):
                raise ApiError(409, f"{kind} {key_of(desired)[1]} was created meanwhile")
        elif not matches(desired, live) and not _as_left(live, desired, memory.altered.get(path)):
            written = await self._update(cache, desired, live["metadata"]["uid"])
            memory.altered.pop(path, None)
            if not matches(desired, written):
                memory.altered[path] = written

    async def rehearse(self, desired: Object) -> None:
        path = self._caches[desired["kind"]].kind.path(*key_of(desired))
        query = _MANAGER | _APPLY_OPTIONS | {"dryRun": "All"}
        await self._client.call("PATCH", path, desired, query=query, content_type=_APPLY)

    async def delete(self, item: Object, grace_seconds: int | None = None) -> None:
        path = self._caches[item["kind"]].kind.path(*key_of(item))
        self._metrics.writes.labels(item["kind"]).inc()
        # A Job's pods would otherwise stay.
        options = {"preconditions": {"uid": item["metadata"]["uid"]}, "propagationPolicy": "Background"}
        try:
            await self._client.call("DELETE", path, options | {"gracePeriodSeconds": grace_seconds})
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def disown(self, item: Object) -> None:
        """Without our label too, so that it leaves the cache."""
        identity = {key: item["metadata"][key] for key in ("name", "namespace", "uid")}
        metadata = identity | {"ownerReferences": None, "labels": {ENDPOINT_LABEL: None}}
        self._metrics.writes.labels(item["kind"]).inc()
        path = self._caches[item["kind"]].kind.path(*key_of(item))
        await self._client.call("PATCH", path, {"metadata": metadata}, query=_MANAGER, content_type=_MERGE)

    async def patch_status(self, endpoint: Object, status: Object) -> None:
        body = _head(endpoint, "name", "namespace", "uid") | {"status": status}
        await self._patch(self._caches[endpoint["kind"]], body, _APPLY, "/status")

    async def patch_pool_status(self, pool: Object, status: Object) -> None:
        """Only over the version that was decided on, so that two operators cannot both grant a device."""
        body = _head(pool, "name", "uid", "resourceVersion") | {"status": status}
        await self._patch(self._caches[pool["kind"]], body, _APPLY, "/status")

    async def patch_pod(self, pod: Object, patch: Object) -> None:
        head = _head(pod, "name", "namespace", "uid")
        try:
            await self._patch(self._caches["Pod"], _with_metadata(patch | head, **patch["metadata"]), _MERGE)
        except ApiError as error:
            if error.status != 404:
                raise

    async def post_events(self, events: list[Object]) -> None:
        for event in events:
            about = "/".join(filter(None, key_of({"metadata": event["involvedObject"]})))
            log.info("%s: %s: %s", about, event["reason"], event["message"])
            self._metrics.writes.labels("Event").inc()
            try:
                await self._client.call("POST", kinds.EVENT.path(event["metadata"]["namespace"]), event)
            except ApiError as error:
                log.warning("%s: cannot post an Event: %s", about, error)

    async def _create(self, cache: Cache, desired: Object) -> bool:
        """Apply has no create-only mode, but a version that no object has is ignored only on creation."""
        try:
            await self._patch(cache, _with_metadata(desired, resourceVersion="1"), _APPLY)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    async def _update(self, cache: Cache, desired: Object, uid: str) -> Object:
        desired = _with_metadata(desired, uid=uid)
        try:
            written = await self._patch(cache, desired, _APPLY)
            if matches(desired, written):
                return written
        except ApiError as error:
            if error.status != 422:
                raise
        # Apply keeps what others added to a list, which may even clash with ours. A merge patch does not.
        if strategy := desired.get("spec", {}).get("strategy"):
            desired = desired | {"spec": desired["spec"] | {"strategy": {"rollingUpdate": None} | strategy}}
        return await self._patch(cache, desired, _MERGE)

    async def _patch(self, cache: Cache, body: Object, content_type: str, subresource: str = "") -> Object:
        self._metrics.writes.labels(body["kind"]).inc()
        query = _MANAGER | (_APPLY_OPTIONS if content_type == _APPLY else {"fieldValidation": "Strict"})
        path = cache.kind.path(*key_of(body)) + subresource
        written = await self._client.call("PATCH", path, body, query=query, content_type=content_type)
        cache.remember(written)
        return written


def _head(item: Object, *keys: str) -> Object:
    metadata = {key: item["metadata"][key] for key in keys}
    return {"apiVersion": item["apiVersion"], "kind": item["kind"], "metadata": metadata}


def _with_metadata(item: Object, **fields: object) -> Object:
    return item | {"metadata": item["metadata"] | fields}


def _as_left(live: Object, desired: Object, written: Object | None) -> bool:
    mark = desired["metadata"]["annotations"][APPLIED_ANNOTATION]
    return (
        written is not None
        and written["metadata"].get("annotations", {}).get(APPLIED_ANNOTATION) == mark
        and live.get("spec") == written.get("spec")
        and live["metadata"].get("labels") == written["metadata"].get("labels")
    )


def _clash(live: Object, desired: Object) -> RoundhouseError:
    what = f"{desired['kind']} {desired['metadata']['name']}"
    (ours,) = desired["metadata"]["ownerReferences"]
    for owner in live["metadata"].get("ownerReferences", ()):
        if (owner["kind"], owner["name"]) == (ours["kind"], ours["name"]):
            return ApiError(409, f"{what} of a deleted endpoint with this name is still being removed")
    return NameClashError(f"{what} exists and is not this endpoint's; delete it, or rename the endpoint")
