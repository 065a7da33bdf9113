"""The interface of `roundhouse.kube.client.Client`, on an in-memory API server."""

import asyncio

from roundhouse.kube.client import ApiError, Client
from tests.support.kube.api_server import Request
from tests.support.kube.object_store import copy_of

_JSON = "application/json"


class MemoryClient(Client):
    """One process's connection. The server records its requests under the name `user`."""

    def __init__(self, server, user="operator"):
        self.latency_seconds = 0.001
        """How long a request takes. Being above 0, it keeps a busy loop from stopping virtual time."""
        self.watch_lag_seconds = 0.001
        """How long each event of a watch takes to arrive."""
        self._server = server
        self._user = user
        self._is_connected = True
        self._watches = set()

    def disconnect(self):
        """Break this client's watches and fail its requests, until `reconnect`."""
        self._is_connected = False
        for watch in self._watches:
            watch.fail(_unreachable())

    def reconnect(self):
        self._is_connected = True

    async def close(self):
        pass

    async def call(
        self, method, path, body=None, *, query=None, content_type=_JSON, accept=_JSON, max_bytes=None
    ):
        request = Request.parse(self._user, method, path, query or {}, copy_of(body), content_type)
        response = await self._send(request)
        if request.verb == "list":
            response["items"] = [_as_accepted(item, accept) for item in response["items"]]
        return copy_of(response)

    async def text(self, path, query):
        return await self._send(Request.parse(self._user, "GET", path, query))

    async def watch(self, path, query, seconds, accept=_JSON):
        request = Request.parse(self._user, "GET", path, {**query, "watch": "true"})
        watch = Watch(request, self.watch_lag_seconds)
        for change in await self._send(request):
            watch.notify(change)
        timer = asyncio.get_running_loop().call_later(seconds, lambda: watch.end(self._server.version))
        self._watches.add(watch)
        self._server.watches.add(watch)
        self._server.listeners.append(watch.notify)
        try:
            while event := await watch.next_event():
                yield copy_of(event | {"object": _as_accepted(event["object"], accept)})
        finally:
            timer.cancel()
            self._watches.remove(watch)
            self._server.watches.remove(watch)
            self._server.listeners.remove(watch.notify)

    async def _send(self, request):
        await asyncio.sleep(self.latency_seconds + self._server.delay_seconds(request))
        if not self._is_connected:
            raise _unreachable()
        response = self._server.handle(request)
        if not self._is_connected:  # A listener has killed the process as its write was stored.
            raise _unreachable()
        return response


class Watch:
    """The events that one open watch has yet to deliver."""

    def __init__(self, request, lag_seconds):
        self.request = request
        self._lag_seconds = lag_seconds
        self._loop = asyncio.get_running_loop()
        self._pending = asyncio.Queue()

    def notify(self, change):
        """Queue the event for a change. An object that stops matching the selector counts as deleted."""
        if change.kind != self.request.kind:
            return
        was_selected = change.before is not None and self.request.selects(change.before)
        if change.after is not None and self.request.selects(change.after):
            self._put({"type": "MODIFIED" if was_selected else "ADDED", "object": change.after})
        elif was_selected:
            metadata = change.before["metadata"] | {"resourceVersion": str(change.version)}
            self._put({"type": "DELETED", "object": change.before | {"metadata": metadata}})

    def end(self, version):
        """End as a watch does whose time is up, after a bookmark from which the next may go on."""
        self._put({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": str(version)}}})
        self._put(None)

    def fail(self, error):
        self._put(error)

    async def next_event(self):
        """Wait for the next event. Returns None at the watch's end, and raises the error that broke it."""
        arrival, event = await self._pending.get()
        if arrival > self._loop.time():
            await asyncio.sleep(arrival - self._loop.time())
        if isinstance(event, ApiError):
            raise event
        return event

    def _put(self, event):
        self._pending.put_nowait((self._loop.time() + self._lag_seconds, event))


def _as_accepted(item, accept):
    return {"metadata": item["metadata"]} if "PartialObjectMetadata" in accept else item


def _unreachable():
    return ApiError(0, "cannot reach the API server: disconnected")
