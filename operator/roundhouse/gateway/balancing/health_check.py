"""Asks a pod whether it responds. The gateway does this only while requests wait for the pod or at it."""

import asyncio
import errno
from enum import Enum, auto

import aiohttp
from yarl import URL

from roundhouse.api.guard import ERROR_HEADER, GuardError
from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.discovery.table import Backend
from roundhouse.gateway.proxy.connection_pool import CONNECT_TIMEOUT_SECONDS, MAX_IDLE_SECONDS

STARTUP_INTERVAL_SECONDS = 0.03
SUSPECT_INTERVAL_SECONDS = 0.25
# A new pod's first packets may be dropped until its network policy is in place. TCP would resend them only
# after 1 s, so it is quicker to give the connection up and start another.
_STARTUP_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=0.25)
_SUSPECT_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=CONNECT_TIMEOUT_SECONDS)
# Shorter than the 10 s that a guard waits for a connection. So a guard's error always means a refusal.
_SILENCE_TIMEOUT = aiohttp.ClientTimeout(total=8)
SILENCE_CHECK_AGENT = "roundhouse-silence-check"
# How a connection to a dead node fails.
_HOST_IS_GONE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ETIMEDOUT)


class Health(Enum):
    """The result of one health check."""

    HEALTHY = auto()
    UNHEALTHY = auto()
    TOKEN_REFUSED = auto()  # The pod's guard does not know the gateway's token.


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


async def check(session: aiohttp.ClientSession, backend: Backend) -> Health:
    """Check a backend once: by its readiness probe if the gateway can run that, or else by connecting.

    The probe is the better test, because a restarted engine listens before it has loaded its model.
    """
    if backend.guard_headers is not None:
        return await _check_through_guard(session, backend)
    if backend.probe_url:
        passes = await _probe_passes(session, backend.probe_url, _SUSPECT_TIMEOUT)
    else:
        passes = await _accepts_connections(URL(backend.url))
    return Health.HEALTHY if passes else Health.UNHEALTHY


async def responds(session: aiohttp.ClientSession, backend: Backend) -> bool:
    """Ask for the engine's health once, and return whether there was any response in time.

    An error or a refused connection counts as a response. Neither comes from a frozen engine, and an engine
    that shuts down refuses connections while it finishes its requests. So does a failure of the gateway's
    own, such as a lack of file descriptors or of DNS, which says nothing against the engine.
    """
    url = backend.url + traits_of(backend.engine).health_path
    headers = {"User-Agent": SILENCE_CHECK_AGENT}
    try:
        async with session.get(url, headers=headers, timeout=_SILENCE_TIMEOUT, allow_redirects=False):
            return True
    except TimeoutError:
        return False
    except aiohttp.ClientConnectorError as error:
        return error.os_error.errno not in _HOST_IS_GONE
    except aiohttp.ClientError:
        return True


async def _check_through_guard(session: aiohttp.ClientSession, backend: Backend) -> Health:
    """Check a backend whose engine is behind a guard, and check the gateway's token with the same request.

    The guard is a proxy that accepts connections even while the engine does not. So without a readiness
    probe, this asks for the engine's health path, and any response that is not the guard's own passes.
    """
    if not backend.guard_headers:
        return Health.TOKEN_REFUSED  # The gateway has no token yet.
    # A probe on another port of the pod does not pass through the guard, and must not be sent the token.
    uses_probe = backend.probe_url.startswith(f"{backend.url}/")
    url = backend.probe_url if uses_probe else backend.url + traits_of(backend.engine).health_path
    try:
        async with session.get(
            url, headers=backend.guard_headers, timeout=_SUSPECT_TIMEOUT, allow_redirects=False
        ) as response:
            guard_error = response.headers.get(ERROR_HEADER)
    except (aiohttp.ClientError, TimeoutError):
        return Health.UNHEALTHY
    if guard_error == GuardError.TOKEN_REFUSED:
        return Health.TOKEN_REFUSED
    has_failed = guard_error or (uses_probe and not 200 <= response.status < 300)
    return Health.UNHEALTHY if has_failed else Health.HEALTHY


async def _accepts_connections(url: URL) -> bool:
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
