"""Ask a pod whether it answers, while requests wait for it."""

import asyncio

import aiohttp
from yarl import URL

from roundhouse.gateway.discovery.table import Backend
from roundhouse.gateway.proxy.http_client import CONNECT_SECONDS, IDLE_SECONDS

STARTING_SECONDS = 0.03
DOUBTED_SECONDS = 0.25
# A new pod's first packets may be dropped until its network policy is in place, and TCP would wait 1 s.
_STARTING = aiohttp.ClientTimeout(total=10, sock_connect=0.25)
_DOUBTED = aiohttp.ClientTimeout(total=10, sock_connect=CONNECT_SECONDS)


def open_session() -> aiohttp.ClientSession:
    """For all but clients' requests."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


async def until_started(session: aiohttp.ClientSession, probe_url: str) -> None:
    while True:
        if await _passes(session, probe_url, _STARTING):
            return
        await asyncio.sleep(STARTING_SECONDS)


async def is_well(session: aiohttp.ClientSession, backend: Backend) -> bool:
    """By its probe if that can be asked, since a restarted engine listens before it has loaded."""
    if backend.probe_url:
        return await _passes(session, backend.probe_url, _DOUBTED)
    url = URL(backend.url)
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(url.host, url.port)
    except OSError:
        return False
    writer.close()
    return True


async def _passes(session: aiohttp.ClientSession, url: str, timeout: aiohttp.ClientTimeout) -> bool:
    try:
        async with session.get(url, timeout=timeout, allow_redirects=False) as response:
            return 200 <= response.status < 300
    except (aiohttp.ClientError, TimeoutError):
        return False
