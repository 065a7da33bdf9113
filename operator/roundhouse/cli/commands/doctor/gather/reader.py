"""Reads from the cluster for doctor. Nothing is written, and each 403 names the missing permission."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import httpx

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import ENGINE_CONTAINER, Object
from roundhouse.api.objects import Pod
from roundhouse.cli.client.errors import ForbiddenError
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.exec import ExecResult, execute
from roundhouse.kube.kinds import POD, Kind
from roundhouse.kube.portforward import PortForward

_PAGE_SIZE = 500
_TIMEOUT_SECONDS = 15


class ClusterReader:
    """Reads objects and metrics, and runs commands in pods. A missing permission is a ForbiddenError."""

    def __init__(self, client: Client) -> None:
        self.client = client

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        """Fetch one object. Returns None if it does not exist."""
        with _naming_permission("`get`", kind.plural, namespace):
            return await self.client.find(kind.path(namespace, name))

    async def list_objects(self, kind: Kind, namespace: str | None = None, **query: str) -> list[Object]:
        """List the objects of a kind, page by page, by default in all namespaces.

        `query` holds parameters for the API server, such as `labelSelector`. The list is empty if the cluster
        does not have this kind.
        """
        items: list[Object] = []
        query["limit"] = str(_PAGE_SIZE)
        with _naming_permission("`list`", kind.plural, namespace):
            while True:
                try:
                    page = await self.client.call("GET", kind.path(namespace), query=query)
                except ApiError as error:
                    if error.status == 404:
                        return []
                    raise
                items += page["items"] or ()
                token = page.get("metadata", {}).get("continue")
                if not token:
                    return items
                query["continue"] = token

    async def list_pods(self, namespace: str | None = None, **query: str) -> list[Pod]:
        return [Pod.parse(item) for item in await self.list_objects(POD, namespace, **query)]

    async def exec_in_engine(self, pod: Pod, command: Sequence[str]) -> ExecResult:
        """Run a command in the pod's engine container."""
        with _naming_permission("`get` and `create`", "pods/exec", pod.namespace):
            return await execute(
                self.client, pod.namespace, pod.name, ENGINE_CONTAINER, command, _TIMEOUT_SECONDS
            )

    async def scrape_by_proxy(self, pod: Pod, port: int) -> str:
        """Fetch a pod's metrics through the API server's proxy."""
        path = POD.path(pod.namespace, f"{pod.name}:{port}")
        with _naming_permission("`get`", "pods/proxy", pod.namespace):
            return await self.client.text(f"{path}/proxy/metrics", {})

    async def scrape_by_port_forward(self, pod: Pod, port: int) -> str:
        """Fetch a pod's metrics text through a port-forward, which a NetworkPolicy does not block."""
        tunnel = PortForward(self.client, pod.namespace, pod.name, port)
        with _naming_permission("`get` and `create`", "pods/portforward", pod.namespace):
            async with (
                tunnel.listening() as local_port,
                httpx.AsyncClient(trust_env=False, verify=False, timeout=_TIMEOUT_SECONDS) as http,
            ):
                try:
                    response = await http.get(f"http://127.0.0.1:{local_port}/metrics")
                except httpx.RequestError as error:
                    raise tunnel.failure or ApiError(0, f"{pod.name}: {error!r}") from None
        if not response.is_success:
            raise RoundhouseError(f"{pod.name} answered {response.status_code} for its metrics")
        return response.text


@contextmanager
def _naming_permission(verbs: str, resource: str, namespace: str | None) -> Iterator[None]:
    """Turn a 403 in the block into a ForbiddenError that names the permission which the block needs."""
    try:
        yield
    except ApiError as error:
        if error.status != 403:
            raise
        where = f"in {namespace}" if namespace else "cluster-wide"
        raise ForbiddenError(f"needs {verbs} on {resource} {where}") from None
