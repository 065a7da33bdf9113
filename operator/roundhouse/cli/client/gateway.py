"""A connection to a gateway: at the user's URL, or through a port-forward."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import Object
from roundhouse.api.redaction import shortened
from roundhouse.cli.client.target import KEY_VARIABLE, Target

TIMEOUT = httpx.Timeout(40)  # above the API server's, whose errors say more


class UnreachableError(RoundhouseError):
    """No answer began. `Gateway.explaining` says more."""

    def __init__(self, error: httpx.RequestError) -> None:
        self.why = str(error) or type(error).__name__
        super().__init__(f"the connection failed: {self.why}")


@dataclass(frozen=True)
class Gateway:
    http: httpx.AsyncClient
    """Has the base URL and the key."""
    namespace: str | None
    """The kubeconfig context's, if one is in use."""
    explain: Callable[[str], str]
    """What to tell the user when the connection fails with these words."""

    async def call(self, method: str, path: str, *, patient: bool = False) -> Object:
        """A `patient` call leaves the time limit to the gateway."""
        timeout = httpx.Timeout(TIMEOUT.connect, read=None) if patient else TIMEOUT
        with self.explaining():
            return answer_of(await self.http.request(method, path, timeout=timeout))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise RoundhouseError(self.explain(UnreachableError(error).why)) from None
        except UnreachableError as error:
            raise RoundhouseError(self.explain(error.why)) from None


def answer_of(response: httpx.Response) -> Object:
    body = _body_of(response)
    if response.is_success and isinstance(body, dict) and not complaint_in(body):
        return body
    raise refusal_of(response, "a gateway's", "the gateway")


def refusal_of(response: httpx.Response, expected: str, who: str = "the server") -> RoundhouseError:
    body = _body_of(response)
    match body:
        case {"error": {"code": "model_not_found" | "model_ambiguous", "message": str(message)}}:
            return InputError(message)
        case {"error": {"code": "route_not_found"}}:
            return RoundhouseError(
                "the gateway lacks this route: check the URL's path, or upgrade Roundhouse"
            )
    if not (complaint := complaint_in(body)):
        said = excerpt(response.headers.get("Location") or response.text)
        return RoundhouseError(f"the answer is not {expected}: {response.status_code} {said}")
    if response.status_code in (401, 403):
        return RoundhouseError(f"{who} refused the key; put one that fits in {KEY_VARIABLE}: {complaint}")
    return RoundhouseError(complaint)


def complaint_in(body: object) -> str | None:
    """The message of an error in OpenAI's shape, TGI's or older vLLM's."""
    match body:
        case {"error": {"message": str(message)} | str(message)} | {
            "object": "error",
            "message": str(message),
        }:
            return message or "the server failed without saying why"
        case {"error": error} if error:
            return excerpt(str(error))
    return None


def excerpt(text: str) -> str:
    return shortened(" ".join(text.split()), 200)


def _body_of(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None


@asynccontextmanager
async def connected(target: Target) -> AsyncIterator[Gateway]:
    if url := target.url:
        async with _http(url, target.key, through_proxies=True) as http:
            yield Gateway(http, None, lambda why: f"the connection to {url} failed: {why}")
    else:
        async with _forwarded(target) as gateway:
            yield gateway


@asynccontextmanager
async def _forwarded(target: Target) -> AsyncIterator[Gateway]:
    # Here, so that --url does not wait for the Kubernetes client to load.
    from roundhouse.cli.client import discovery
    from roundhouse.cli.client import kube as cluster
    from roundhouse.kube.portforward import Tunnel

    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(cluster.logged_in(target.context))
        pod = await discovery.gateway_pod(client, target.gateway_namespace)
        key = target.key or await discovery.admin_key(client, pod)
        home, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        tunnel = Tunnel(client, home, name, discovery.public_port(pod))
        port = await stack.enter_async_context(tunnel.listening())

        def explain(why: str) -> str:
            if tunnel.failure and tunnel.failure.status == 403:
                return (
                    f"you may not port-forward in {home}: ask for `get` and `create` on pods/portforward, "
                    f"{discovery.OR_USE_URL}"
                )
            return f"the port-forward to {name} in {home} failed: {tunnel.failure or why}"

        http = await stack.enter_async_context(_http(f"http://127.0.0.1:{port}", key, through_proxies=False))
        yield Gateway(http, cluster.namespace_of(target.context), explain)


def _http(url: str, key: str | None, *, through_proxies: bool) -> httpx.AsyncClient:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # Past httpx's usual limits, a benchmark's requests would wait here and be timed as the server's.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx.AsyncClient(
        base_url=url, headers=headers, timeout=TIMEOUT, limits=limits, trust_env=through_proxies
    )
