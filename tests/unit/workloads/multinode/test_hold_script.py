"""The waiting part of a worker's preStop hook, in bash, against a connection on the loopback address."""

import socket
import subprocess
import time

import pytest

from roundhouse.workloads.multinode.worker_pods import HOLD_SCRIPT


@pytest.fixture
def connection():
    """A port, and the two ends of a connection to it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as head,
        server.accept()[0] as worker,
    ):
        yield server.getsockname()[1], head, worker


def start_hook(port, limit):
    return subprocess.Popen(["bash", "-pc", HOLD_SCRIPT, "hold", str(port), str(limit)])


def test_a_worker_is_held_until_its_head_disconnects(connection):
    port, head, _ = connection
    with start_hook(port, 60) as hook:
        time.sleep(0.7)
        was_held = hook.poll() is None
        head.close()
        assert hook.wait(10) == 0
    assert was_held


def test_the_hold_ends_at_the_limit(connection):
    with start_hook(connection[0], 0) as hook:
        assert hook.wait(10) == 0
