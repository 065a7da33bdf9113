"""Fixtures that the integration tests of several packages share."""

import pytest

from tests.support.kube.http_api_server import HttpApiServer


@pytest.fixture
async def server():
    """The in-memory API server, reachable over HTTP."""
    server = HttpApiServer()
    await server.start()
    yield server
    await server.stop()
