"""A stand-in for a gateway's stream of demand, which the operator's real client reads without a socket."""

import asyncio
import base64

import httpx
import msgspec

from roundhouse.api.demand import SECRET, SECRET_KEY, EndpointDemand
from roundhouse.api.names import SYSTEM_NAMESPACE
from roundhouse.controller import clock

_LABELS = {"app.kubernetes.io/name": "roundhouse", "app.kubernetes.io/component": "gateway"}
_AGES = ("waited_seconds", "idle_seconds", "load_seconds")


class Gateway:
    """One gateway pod. Its address is a name that never resolves, so only `transport` can reach it."""

    def __init__(self, server):
        self.transport = httpx.MockTransport(self._respond)
        self._server = server
        self._is_reachable = True
        self._reports = {}
        self._streams = set()
        head = {"apiVersion": "v1", "kind": "Pod"}
        head["metadata"] = {"name": "gateway", "namespace": SYSTEM_NAMESPACE, "labels": _LABELS}
        self.pod = server.create(head | {"spec": {"containers": []}, "status": {"podIP": "gateway.invalid"}})

    def report(self, model, **usage):
        """Replace what the gateway says about the model with these fields of `EndpointDemand`."""
        self._reports[model] = (EndpointDemand(**usage), clock.timestamp())
        for stream in self._streams:
            stream.put_nowait({model: EndpointDemand(**usage)})

    def disconnect(self):
        """End the open streams and refuse new ones, until `reconnect`."""
        self._is_reachable = False
        for stream in self._streams:
            stream.put_nowait(None)

    def reconnect(self):
        self._is_reachable = True

    def _respond(self, request):
        if not self._is_reachable:
            raise httpx.ConnectError("refused")
        secret = self._server.find("Secret", SECRET, SYSTEM_NAMESPACE)
        token = secret and base64.b64decode(secret["data"][SECRET_KEY]).decode()
        if request.headers["Authorization"] != f"Bearer {token}":
            return httpx.Response(401)
        return httpx.Response(200, content=self._lines())

    async def _lines(self):
        stream = asyncio.Queue()
        stream.put_nowait({model: _aged(*report) for model, report in self._reports.items()})
        self._streams.add(stream)
        try:
            while (report := await stream.get()) is not None:
                yield msgspec.json.encode(report) + b"\n"
        finally:
            self._streams.remove(stream)


def _aged(usage, reported_at):
    elapsed = clock.timestamp() - reported_at
    ages = {field: age + elapsed for field in _AGES if (age := getattr(usage, field)) is not None}
    return msgspec.structs.replace(usage, **ages)
