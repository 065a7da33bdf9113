"""Makes the operator's HTTP requests to placeholder pods."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable

import httpx

from roundhouse.api import placeholder as protocol
from roundhouse.api.objects import Pod
from roundhouse.controller.placeholders.interface import DeviceError
from roundhouse.controller.placeholders.readings import Reading, parse_report

# A request may wait for one run of nvidia-smi before its own.
_READ_TIMEOUT = httpx.Timeout(2 * protocol.SMI_TIMEOUT_SECONDS + 1, connect=2)
_RELEASE_TIMEOUT = httpx.Timeout(2)
_LISTEN_SECONDS = 20
_RECONNECT_SECONDS = 0.1


class UnreachableError(DeviceError):
    """A placeholder did not respond."""


class PlaceholderClient:
    """Reads placeholders' devices, and releases placeholders.

    `read_token` returns the secret from which each placeholder's own token is derived.
    """

    def __init__(self, read_token: Callable[[], Awaitable[str]]) -> None:
        self._read_token = read_token
        # Without TLS there is nothing to verify, and loading the certificates would take a while.
        self._http = httpx.AsyncClient(trust_env=False, verify=False)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def token_for(self, pod_name: str) -> str:
        """Return the token that releases the placeholder of this name, and no other."""
        secret = await self._read_token()
        return hmac.digest(secret.encode(), f"placeholder:{pod_name}".encode(), "sha256").hex()

    async def read(self, pod: Pod) -> Reading:
        """Return the placeholder's device as it is now.

        Raises a DeviceError whose message continues a sentence about the pod: "sees no device".
        """
        try:
            response = await self._http.get(_url(pod, protocol.REPORT_PATH), timeout=_READ_TIMEOUT)
        except httpx.HTTPError as error:
            raise UnreachableError(
                f"does not respond on port {protocol.PORT} ({type(error).__name__})"
            ) from None
        return parse_report(response.content, pod.uid)

    async def read_once_listening(self, pod: Pod) -> Reading:
        """Return the device of a placeholder that has just started, and may not listen yet."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _LISTEN_SECONDS
        while True:
            try:
                return await self.read(pod)
            except UnreachableError:
                if loop.time() >= deadline:
                    raise
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def release(self, pod: Pod) -> bool:
        """Let the placeholder exit as soon as it is told to stop. Returns whether it has agreed."""
        headers = {"Authorization": f"Bearer {await self.token_for(pod.name)}"}
        try:
            url = _url(pod, protocol.RELEASE_PATH)
            response = await self._http.post(url, headers=headers, timeout=_RELEASE_TIMEOUT)
        except (httpx.HTTPError, UnreachableError):
            return False
        return response.is_success


def _url(pod: Pod, path: str) -> httpx.URL:
    """Return the URL of a path on the placeholder. Raises an UnreachableError if the pod has no address."""
    if not pod.ip:
        raise UnreachableError("has no address")
    return httpx.URL(scheme="http", host=pod.ip, port=protocol.PORT, path=path)
