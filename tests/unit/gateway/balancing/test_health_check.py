"""What a health check that cannot connect says about a backend's silence."""

import errno
import socket
from unittest.mock import Mock

import aiohttp
import pytest

from roundhouse.gateway.balancing.health_check import responds
from roundhouse.gateway.discovery.table import Backend


@pytest.mark.parametrize(
    ("error", "is_silence"),
    [
        (OSError(errno.EHOSTUNREACH, "No route to host"), True),
        (OSError(errno.ECONNREFUSED, "Connection refused"), False),
        (OSError(errno.EMFILE, "Too many open files"), False),
        (socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution"), False),
    ],
)
async def test_only_an_unreachable_host_counts_as_silence(error, is_silence):
    session = Mock(get=Mock(side_effect=aiohttp.ClientConnectorError(Mock(), error)))
    assert await responds(session, Backend("pod", "http://pod", "vllm", "m")) is not is_silence
