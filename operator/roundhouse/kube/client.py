"""Plain JSON calls through the `kubernetes` package's async client, which handles login and TLS."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import yaml
from aiohttp.http import HttpProcessingError
from kubernetes.aio import client as kubernetes_client
from kubernetes.aio import config as kubernetes_config

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import Object
from roundhouse.kube.decoding import decode_json, has_version

log = logging.getLogger(__name__)

JSON = "application/json"
TEXT_TIMEOUT = aiohttp.ClientTimeout(total=3)
CALL_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
_WATCH_GRACE_SECONDS = 15
_EVENT_TYPES = ("ADDED", "MODIFIED", "DELETED", "BOOKMARK")


class ApiError(RoundhouseError):
    """The API server refused (`status` is the HTTP status) or could not be reached (`status` is 0)."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ResponseTooLargeError(ApiError):
    """A response was abandoned because it is longer than the caller allows."""


class Client:
    """A connection to the API server. Every failed request raises an `ApiError`."""

    def __init__(self, api: Any) -> None:
        """Wrap `api`, an `ApiClient` of the `kubernetes` package. Use `connect` to get a client."""
        self._api = api

    @classmethod
    async def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> Self:
        """Log in as the pod's service account, or outside a cluster as kubectl would.

        Giving a `kubeconfig` path or a `context` name selects the kubeconfig even inside a pod.
        """
        configuration = kubernetes_client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not kubeconfig and not context:
                kubernetes_config.load_incluster_config(client_configuration=configuration)
            else:
                await kubernetes_config.load_kube_config(
                    kubeconfig, context, client_configuration=configuration, persist_config=False
                )
        except (kubernetes_config.ConfigException, OSError, TypeError) as error:  # TypeError: an empty file
            raise RoundhouseError(f"no Kubernetes cluster is configured: {error}") from None
        except yaml.YAMLError:  # its message quotes the file, which holds credentials
            raise RoundhouseError(
                "the kubeconfig is not valid YAML; `kubectl config view` says where"
            ) from None
        configuration.proxy = configuration.proxy or _proxy_from_environment(configuration.host)
        api = kubernetes_client.ApiClient(configuration)
        api.rest_client.pool_manager = _new_session(api)
        return cls(api)

    async def close(self) -> None:
        await self._api.close()

    @property
    def server(self) -> str:
        """The API server's URL."""
        return str(self._api.configuration.host)

    def new_session(self, middlewares: Sequence[aiohttp.ClientMiddlewareType]) -> aiohttp.ClientSession:
        """Return an HTTP session with this client's login, for a library that sends its own requests.

        Each request passes through `middlewares`, and then gets the credentials that are current at that
        time, since a service account's token is rotated. The caller closes the session.
        """

        async def log_in(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            """Add the current credentials and the TLS server name to the request, and send it."""
            _, headers = await self._url_and_headers("GET", "", {}, {})
            headers.pop("User-Agent", None)  # the library names itself
            request.headers.update(headers)
            request.server_hostname = self._api.configuration.tls_server_name
            return await send(request)

        return _new_session(self._api, [*middlewares, log_in])

    async def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
        max_bytes: int | None = None,
    ) -> Object:
        """Send a request with `body` as JSON, and return the decoded response.

        Raises a `ResponseTooLargeError` as soon as the response is longer than `max_bytes`.
        """
        with unreachable_as_api_error():
            headers = {"Content-Type": content_type, "Accept": accept}
            async with await self._send(method, path, body, query or {}, headers, CALL_TIMEOUT) as response:
                decoded: Object = decode_json(await _read_body(response.content, max_bytes))
                return decoded

    async def text(self, path: str, query: Mapping[str, str]) -> str:
        """Get a plain-text response, such as a pod's log, with a short timeout."""
        with unreachable_as_api_error():
            response = await self._send("GET", path, None, query, {}, TEXT_TIMEOUT)
            return await response.text("utf-8", errors="replace")

    async def find(self, path: str) -> Object | None:
        """Get the object at `path`, or None if it does not exist."""
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def watch(
        self, path: str, query: Mapping[str, str], seconds: int, accept: str = JSON
    ) -> AsyncGenerator[Object, None]:
        """Yield watch events until the server ends the watch after `seconds`.

        A connection that stays open much longer than that is dead, and raises an `ApiError`.
        """
        timeout = aiohttp.ClientTimeout(total=seconds + _WATCH_GRACE_SECONDS, sock_connect=5)
        query = {**query, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        with unreachable_as_api_error():
            async with await self._send("GET", path, None, query, {"Accept": accept}, timeout) as response:
                async for event in read_watch_events(response.content):
                    yield event

    async def websocket(
        self, path: str, query: Mapping[str, str], protocol: str
    ) -> aiohttp.ClientWebSocketResponse:
        """Open a WebSocket to the API server, as exec and port-forward need.

        `protocol` is the WebSocket subprotocol. The `kubernetes` package's WebSocket client is not used,
        because it ignores the kubeconfig's `proxy-url` and `tls-server-name`.
        """
        url, headers = await self._url_and_headers("GET", path, query, {})
        session: aiohttp.ClientSession = self._api.rest_client.pool_manager
        with unreachable_as_api_error():
            try:
                async with asyncio.timeout(CALL_TIMEOUT.total):
                    return await session.ws_connect(
                        url,
                        headers=headers,
                        protocols=[protocol],
                        server_hostname=self._api.configuration.tls_server_name,
                        timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    )
            except aiohttp.WSServerHandshakeError as error:
                raise ApiError(error.status, f"the API server answered {error.status}") from None

    async def _url_and_headers(
        self, method: str, path: str, query: Mapping[str, str], headers: dict[str, str]
    ) -> tuple[str, dict[str, str]]:
        """Return the request's whole URL, and its headers with the current credentials added."""
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params=headers,
            auth_settings=["BearerToken"],
        )
        return url, headers

    async def _send(
        self,
        method: str,
        path: str,
        body: Any,
        query: Mapping[str, str],
        headers: dict[str, str],
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        """Send a request, and return the successful response with its body still unread."""
        url, headers = await self._url_and_headers(method, path, query, headers)
        wrapped = await self._api.call_api(method, url, headers, body, None, _request_timeout=timeout)
        response: aiohttp.ClientResponse = wrapped.response
        await raise_for_status(response)
        return response


async def raise_for_status(response: aiohttp.ClientResponse) -> None:
    """Raise an `ApiError` with the API server's own message if the response is a refusal."""
    if response.status < 400:
        return
    message = await response.text("utf-8", errors="replace")
    with suppress(msgspec.DecodeError):  # a proxy's refusal need not be JSON
        match decode_json(message.encode()):
            case {"message": str(explanation)}:
                message = explanation
    raise ApiError(response.status, message)


def check_list(page: Any) -> None:
    """Raise an `ApiError` unless `page` is a page of a list, with a version from which to watch."""
    if not has_version(page) or "items" not in page or not isinstance(page["items"], list | None):
        raise ApiError(0, "the API server's response is not a list")


async def read_watch_events(body: aiohttp.StreamReader) -> AsyncIterator[Object]:
    """Yield the events of a watch, each with an object that has a version. An ERROR raises an `ApiError`.

    JSON that is no event is skipped. A line that is not JSON raises a `DecodeError`: it may be the remains
    of an event, and only a new list can tell what was missed.
    """
    async for line in _read_lines(body):
        if not line or line.isspace():
            continue
        event = decode_json(line)
        match event:
            case {"type": "ERROR", "object": {"code": int(code)} as status}:
                raise ApiError(code, str(status.get("message", "")))
            case {"type": "ERROR"}:
                raise ApiError(500, "the watch ended with an error that has no code")
            case {"type": event_type, "object": item} if event_type in _EVENT_TYPES and has_version(item):
                yield event
            case _:  # The line is not quoted, because it may hold a Secret.
                log.warning("skipping a line of a watch that is not an event")


async def _read_lines(body: aiohttp.StreamReader) -> AsyncIterator[bytearray]:
    """Yield the body's lines, however long. aiohttp's own reader has a limit, which one pod can exceed."""
    line = bytearray()
    async for chunk in body.iter_any():
        *line_ends, rest = chunk.split(b"\n")
        for line_end in line_ends:
            line += line_end
            yield line
            line = bytearray()
        line += rest
    yield line


async def _read_body(body: aiohttp.StreamReader, max_bytes: int | None) -> bytearray:
    """Return the whole body, or raise a `ResponseTooLargeError` once it is longer than `max_bytes`."""
    data = bytearray()
    async for chunk in body.iter_any():
        data += chunk
        if max_bytes is not None and len(data) > max_bytes:
            raise ResponseTooLargeError(0, f"the API server's response is longer than {max_bytes} bytes")
    return data


@contextmanager
def unreachable_as_api_error() -> Iterator[None]:
    """Turn a failed connection, a timeout or a garbled response into an `ApiError` with status 0."""
    try:
        yield
    except (aiohttp.ClientError, HttpProcessingError, OSError, msgspec.DecodeError) as error:
        cause = str(error) or type(error).__name__
        raise ApiError(0, f"cannot reach the API server: {cause}") from error


def _new_session(api: Any, middlewares: Sequence[aiohttp.ClientMiddlewareType] = ()) -> aiohttp.ClientSession:
    """Return an HTTP session with the TLS settings and proxy of `api`, a `kubernetes` `ApiClient`."""
    return aiohttp.ClientSession(
        # No limit on connections, since each watch holds one.
        connector=aiohttp.TCPConnector(limit=0, ssl=api.rest_client.ssl_context),
        proxy=api.configuration.proxy or None,
        # Otherwise aiohttp reads the proxy variables and ~/.netrc for every request, each in a thread.
        trust_env=False,
        middlewares=middlewares,
    )


def _proxy_from_environment(server: str) -> str | None:
    """Return the proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` name for the server's URL, if any."""
    url = urlsplit(server)
    if proxy_bypass(url.hostname or ""):
        return None
    proxy = getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
