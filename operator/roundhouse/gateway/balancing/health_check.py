"""Asks a pod whether it responds. The dispatcher does this only while requests wait for the pod."""

import asyncio

import aiohttp
from yarl import URL

from roundhouse.gateway.discovery.table import Backend
from roundhouse.gateway.proxy.http_client import CONNECT_TIMEOUT_SECONDS, MAX_IDLE_SECONDS

STARTUP_INTERVAL_SECONDS = 0.03
SUSPECT_INTERVAL_SECONDS = 0.25
# A new pod's first packets may be dropped until its network policy is in place. TCP would resend them only
# after 1 s, so it is quicker to give the connection up and start another.
_STARTUP_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=0.25)
_SUSPECT_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=CONNECT_TIMEOUT_SECONDS)


def open_session() -> aiohttp.ClientSession:
    """Open the HTTP session for the gateway's own requests: health checks, and queries of other gateways."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=MAX_IDLE_SECONDS)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


async def wait_until_started(session: aiohttp.ClientSession, probe_url: str) -> None:
    """Repeat a starting pod's readiness probe until the probe passes."""
    while True:
        if await _probe_passes(session, probe_url, _STARTUP_TIMEOUT):
            return
        await asyncio.sleep(STARTUP_INTERVAL_SECONDS)


async def is_healthy(session: aiohttp.ClientSession, backend: Backend) -> bool:
    """Check a backend once: by its readiness probe if the gateway can run that, or else by connecting.

    The probe is the better test, because a restarted engine listens before it has loaded its model.
    """
    if backend.probe_url:
        return await _probe_passes(session, backend.probe_url, _SUSPECT_TIMEOUT)
    url = URL(backend.url)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(url.host, url.port)
    except OSError:
        return False
    writer.close()
    return True


async def _probe_passes(session: aiohttp.ClientSession, url: str, timeout: aiohttp.ClientTimeout) -> bool:
    """Send one GET to `url`, and return whether a 2xx response came in time."""
    try:
        async with session.get(url, timeout=timeout, allow_redirects=False) as response:
            return 200 <= response.status < 300
    except (aiohttp.ClientError, TimeoutError):
        return False
