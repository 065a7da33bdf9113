"""Doctor's only ways into the cluster. None writes, and each refusal names the right that is missing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import httpx

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import ENGINE_CONTAINER, Object
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.exec import Ran, execute
from roundhouse.kube.kinds import POD, Kind
from roundhouse.kube.portforward import Tunnel

_PAGE = "500"
_SECONDS = 15


class RefusedError(RoundhouseError):
    pass


@contextmanager
def _needing(verbs: str, resource: str, namespace: str | None) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != 403:
            raise
        where = f"in {namespace}" if namespace else "cluster-wide"
        raise RefusedError(f"needs {verbs} on {resource} {where}") from None


class Reader:
    def __init__(self, client: Client) -> None:
        self.client = client

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        with _needing("`get`", kind.plural, namespace):
            return await self.client.find(kind.path(namespace, name))

    async def items(self, kind: Kind, namespace: str | None = None, **query: str) -> list[Object]:
        """A kind that the cluster lacks has none."""
        items: list[Object] = []
        query["limit"] = _PAGE
        with _needing("`list`", kind.plural, namespace):
            while True:
                try:
                    page = await self.client.call("GET", kind.path(namespace), query=query)
                except ApiError as error:
                    if error.status == 404:
                        return []
                    raise
                items += page["items"] or ()
                if not (rest := page.get("metadata", {}).get("continue")):
                    return items
                query["continue"] = rest

    async def run(self, pod: Object, command: Sequence[str]) -> Ran:
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        with _needing("`get` and `create`", "pods/exec", namespace):
            return await execute(self.client, namespace, name, ENGINE_CONTAINER, command, _SECONDS)

    async def proxied_metrics(self, pod: Object, port: int) -> str:
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        with _needing("`get`", "pods/proxy", namespace):
            return await self.client.text(f"{POD.path(namespace, f'{name}:{port}')}/proxy/metrics", {})

    async def forwarded_metrics(self, pod: Object, port: int) -> str:
        """An engine's NetworkPolicy keeps the API server's proxy out, and not a port-forward."""
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        tunnel = Tunnel(self.client, namespace, name, port)
        with _needing("`get` and `create`", "pods/portforward", namespace):
            async with tunnel.listening() as local, httpx.AsyncClient(trust_env=False, verify=False) as http:
                try:
                    answer = await http.get(f"http://127.0.0.1:{local}/metrics", timeout=_SECONDS)
                except httpx.RequestError as error:
                    raise tunnel.failure or ApiError(0, f"{name}: {error!r}") from None
        if not answer.is_success:
            raise RoundhouseError(f"{name} answered {answer.status_code} for its metrics")
        return answer.text
