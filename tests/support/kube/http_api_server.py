"""The in-memory API server over HTTP on 127.0.0.1, with the discovery documents that kopf reads."""

import asyncio
import json
import socket
from contextlib import suppress

from aiohttp import web

from roundhouse.api.names import API_VERSION, GROUP, VERSION
from roundhouse.kube import kinds
from roundhouse.kube.client import ApiError
from tests.support.kube.api_server import ApiServer
from tests.support.kube.memory_client import MemoryClient


class HttpApiServer(ApiServer):
    def __init__(self):
        super().__init__()
        self.crds = {kinds.ENDPOINT, kinds.POOL}
        """The custom kinds that are installed."""
        self.token = "first"
        """The only bearer token that is accepted."""
        self.substitutions = {}
        """Bytes to replace in responses, for JSON that the store cannot hold."""
        self.port = 0
        self._runner = None

    async def start(self):
        """Begin to listen. After `stop`, the port is the same again."""
        server = web.Server(self._respond, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener).start()

    async def stop(self):
        """Break the open connections and refuse new ones."""
        await self._runner.cleanup()

    def write_kubeconfig(self, path):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.port}"}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
        }
        path.write_text(json.dumps(config))

    async def _respond(self, request):
        # kopf names itself in its requests. All others come from Roundhouse's own client.
        client = MemoryClient(self, "kopf" if "kopf" in request.headers["User-Agent"] else "roundhouse")
        client.latency_seconds = 0
        try:
            self._check(request)
            if document := self._discovery_documents().get(request.path):
                return web.json_response(document)
            if "watch" in request.query:
                return await _stream_events(client, request, self._encode)
            body = json.loads(await request.read() or "null")
            options = {"query": dict(request.query), "content_type": request.content_type}
            result = await client.call(request.method, request.path, body, **options)
            if "limit" in request.query:
                result = _page_of(result, request.query)
            return web.Response(body=self._encode(result), content_type="application/json")
        except ApiError as error:
            return web.json_response(_status(error), status=error.status)

    def _encode(self, document):
        data = json.dumps(document).encode()
        for old, new in self.substitutions.items():
            data = data.replace(old, new)
        return data

    def _check(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            raise ApiError(401, "Unauthorized")
        missing = {kinds.ENDPOINT, kinds.POOL} - self.crds
        if any(kind.plural in request.path for kind in missing):
            raise ApiError(404, "the server could not find the requested resource")

    def _discovery_documents(self):
        version = {"groupVersion": API_VERSION, "version": VERSION}
        group = {"name": GROUP, "versions": [version], "preferredVersion": version}
        namespaces = kinds.Kind("v1", "Namespace", "namespaces")
        return {
            "/api": {"versions": ["v1"]},
            "/api/v1": {"resources": [_resource(namespaces, namespaced=False)]},
            "/apis": {"groups": [group] if self.crds else []},
            f"/apis/{API_VERSION}": {
                "resources": [_resource(kind, namespaced=kind != kinds.POOL) for kind in self.crds]
            },
        }


def _page_of(whole_list, query):
    """Return the part of a list that `limit` and `continue` ask for. The token is an offset."""
    start = int(query.get("continue", 0))
    end = start + int(query["limit"])
    token = {"continue": str(end)} if end < len(whole_list["items"]) else {}
    return {"metadata": whole_list["metadata"] | token, "items": whole_list["items"][start:end]}


async def _stream_events(client, request, encode):
    """Serve a watch. As from a real server, an expired version is an event, and other refusals a status."""
    response = web.StreamResponse()
    events = client.watch(request.path, dict(request.query), int(request.query["timeoutSeconds"]))
    first = asyncio.ensure_future(anext(events, None))
    try:
        # The headers must not wait for the first event, but must wait for a refusal.
        await asyncio.wait([first], timeout=0.01)
        refusal = first.exception() if first.done() else None
        if refusal and refusal.status != 410:
            raise refusal
        await response.prepare(request)
        with suppress(ConnectionError):
            await _write_events(response, first, events, encode)
        return response
    finally:
        first.cancel()
        await asyncio.wait([first])
        await events.aclose()


async def _write_events(response, first, rest, encode):
    try:
        event = await first
        while event:
            await response.write(encode(event) + b"\n")
            event = await anext(rest, None)
    except ApiError as error:
        await response.write(json.dumps({"type": "ERROR", "object": _status(error)}).encode() + b"\n")


def _status(error):
    return {"kind": "Status", "code": error.status, "message": str(error)}


def _resource(kind, namespaced):
    return {
        "name": kind.plural,
        "singularName": kind.name.lower(),
        "kind": kind.name,
        "namespaced": namespaced,
        "verbs": ["get", "list", "watch", "patch"],
    }
