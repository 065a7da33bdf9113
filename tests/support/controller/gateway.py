"""A stand-in for a gateway: its stream of demand, its acknowledgements, and its clients' requests.

The operator's real clients reach it without a socket.
"""

import asyncio
import base64
from contextlib import suppress
from dataclasses import dataclass

import httpx
import msgspec

from roundhouse.api import demand as protocol
from roundhouse.api.demand import EndpointDemand
from roundhouse.api.names import ENDPOINT_LABEL, HEAD_ROLE, SUSPENSION_ANNOTATION, SYSTEM_NAMESPACE, FullName
from roundhouse.api.objects import Pod
from roundhouse.controller import clock

_LABELS = {"app.kubernetes.io/name": "roundhouse", "app.kubernetes.io/component": "gateway"}
_AGES = ("waited_seconds", "idle_seconds", "load_seconds")
_WATCH_LAG_SECONDS = 0.001


@dataclass(eq=False)
class ClientRequest:
    """A client's request, which takes `seconds` once it has reached a pod."""

    model: str
    seconds: float
    arrived_at: float
    state: str = "held"
    """"held", "running", "served", or how it was lost."""
    pod: Pod | None = None
    waited_seconds: float | None = None


class Gateway:
    """One gateway pod. Its address is a name that never resolves, so only `respond` can reach it.

    A test either scripts a model's demand with `report`, or sends it requests with `send`.
    `can_serve` tells whether the engine in the pod with a given UID could work on a request.
    """

    def __init__(self, server, loop, can_serve, name="gateway"):
        self.address = f"{name}.invalid"
        self.is_watching = True
        """False freezes the gateway's view of the pods, as a broken watch would."""
        self._server = server
        self._loop = loop
        self._can_serve = can_serve
        self._is_reachable = True
        self._reports = {}
        self._streams = set()
        self._pods = {pod["metadata"]["uid"]: Pod.parse(pod) for pod in server.list("Pod")}
        self._requests = []
        self._changed = asyncio.Event()
        head = {"apiVersion": "v1", "kind": "Pod"}
        head["metadata"] = {"name": name, "namespace": SYSTEM_NAMESPACE, "labels": _LABELS}
        self.pod = server.create(head | {"spec": {"containers": []}, "status": {"podIP": self.address}})
        server.listeners.append(self._on_change)

    def report(self, model, **usage):
        """Replace what the gateway says about the model with these fields of `EndpointDemand`."""
        self._reports[model] = (EndpointDemand(**usage), clock.timestamp())
        for stream in self._streams:
            stream.put_nowait({model: EndpointDemand(**usage)})

    def send(self, model, seconds):
        """Take a request for the model with this full name, and hold it until a pod serves."""
        request = ClientRequest(model, seconds, clock.timestamp())
        self._requests.append(request)
        self._dispatch()
        self._report_requests(model)
        return request

    def abandon(self, request):
        """End a request, as when its client disconnects."""
        self._end(request, "abandoned")

    def has_requests_on(self, pod_uid):
        return any(request.pod and request.pod.uid == pod_uid for request in self._requests)

    def disconnect(self):
        """End the open streams and refuse new connections, until `reconnect`."""
        self._is_reachable = False
        for stream in self._streams:
            stream.put_nowait(None)

    def reconnect(self):
        self._is_reachable = True

    async def respond(self, request):
        """Return the response of the gateway's operations port to an httpx request."""
        if not self._is_reachable:
            raise httpx.ConnectError("refused")
        secret = self._server.find("Secret", protocol.SECRET, SYSTEM_NAMESPACE)
        token = secret and base64.b64decode(secret["data"][protocol.SECRET_KEY]).decode()
        if request.headers["Authorization"] != f"Bearer {token}":
            return httpx.Response(401)
        if request.url.path == protocol.DEMAND_PATH:
            return httpx.Response(200, content=self._lines())
        pod_uid = request.url.path.removeprefix(f"{protocol.SUSPENDED_PATH}/")
        suspension_id = request.url.params[protocol.SUSPENSION_ID_PARAMETER]
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while self._obstacle(pod_uid, suspension_id):
                    self._changed.clear()
                    await self._changed.wait()
        obstacle = self._obstacle(pod_uid, suspension_id)
        return httpx.Response(409, text=obstacle) if obstacle else httpx.Response(200)

    def _obstacle(self, pod_uid, suspension_id):
        pod = self._pods.get(pod_uid)
        if pod is None or pod.is_awake or pod.annotations.get(SUSPENSION_ANNOTATION) != suspension_id:
            return "not seen"
        return protocol.IN_FLIGHT_BODY if self.has_requests_on(pod_uid) else None

    def _on_change(self, change):
        if change.kind == "Pod":
            self._loop.call_later(_WATCH_LAG_SECONDS, self._see, change)
        elif change.kind == "InferenceEndpoint" and change.after:
            self._refuse_if_failed(change.after)

    def _refuse_if_failed(self, endpoint):
        if endpoint.get("status", {}).get("phase") == "Failed":
            for request in tuple(self._requests):
                if request.state == "held" and request.model == str(FullName.of(endpoint)):
                    self._end(request, f"refused: {endpoint['status']['conditions'][0]}")

    def _see(self, change):
        if not self.is_watching:
            return
        pod = Pod.parse(change.after or change.before)
        self._pods[pod.uid] = pod
        if change.after is None:
            del self._pods[pod.uid]
        self._changed.set()
        self._dispatch()

    def _dispatch(self):
        """Send each held request to a pod that serves, if its model has one."""
        for request in tuple(self._requests):
            pod = next((pod for pod in self._pods.values() if _serves(pod, request.model)), None)
            if request.state != "held" or pod is None:
                continue
            request.state, request.pod = "running", pod
            request.waited_seconds = clock.timestamp() - request.arrived_at
            if self._is_working(pod):
                self._loop.call_later(request.seconds, self._finish, request)
                self._report_requests(request.model)
            else:
                self._end(request, "sent to an engine that does not serve")

    def _finish(self, request):
        if request.state == "running":
            self._end(request, "served" if self._is_working(request.pod) else "cut off")

    def _is_working(self, pod):
        if pod.device_ids:
            return self._can_serve(pod.uid)
        return self._server.find("Pod", pod.name, pod.namespace) is not None

    def _end(self, request, state):
        request.state = state
        self._requests.remove(request)
        self._changed.set()
        self._report_requests(request.model, idle_seconds=0 if request.pod else None)

    def _report_requests(self, model, idle_seconds=None):
        own = [request for request in self._requests if request.model == model]
        held = [request.arrived_at for request in own if request.state == "held"]
        waited = clock.timestamp() - min(held) if held else 0
        usage = {"in_flight": len(own) - len(held), "waiting": len(held), "waited_seconds": waited}
        self.report(model, **usage, idle_seconds=idle_seconds)

    async def _lines(self):
        stream = asyncio.Queue()
        stream.put_nowait({model: _aged(*report) for model, report in self._reports.items()})
        self._streams.add(stream)
        try:
            while (report := await stream.get()) is not None:
                yield msgspec.json.encode(report) + b"\n"
        finally:
            self._streams.remove(stream)


def _serves(pod, model):
    is_own = f"{pod.label(ENDPOINT_LABEL)}@{pod.namespace}" == model
    return is_own and pod.role == HEAD_ROLE and pod.is_serving


def _aged(usage, reported_at):
    elapsed = clock.timestamp() - reported_at
    ages = {field: age + elapsed for field in _AGES if (age := getattr(usage, field)) is not None}
    return msgspec.structs.replace(usage, **ages)
