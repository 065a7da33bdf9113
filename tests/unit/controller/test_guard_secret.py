"""The guards' Secret on the in-memory API server and virtual time."""

import base64

import pytest

from roundhouse.api import guard
from roundhouse.api.guard import GuardSecrets
from roundhouse.controller.guard_secret import GuardSecretKeeper
from tests.support.kube.api_server import ApiServer
from tests.support.kube.memory_client import MemoryClient
from tests.support.kube.virtual_time import VirtualTime

NAMESPACE = "system"


@pytest.fixture
def time():
    with VirtualTime() as time:
        yield time


@pytest.fixture
def server():
    return ApiServer()


@pytest.fixture
def start(time, server):
    """Starts an operator's keeper, and returns a list of its secrets after each change."""

    def start():
        seen = []
        keeper = GuardSecretKeeper(MemoryClient(server), NAMESPACE, lambda: seen.append(keeper.secrets))
        tasks.append(time.loop.create_task(keeper.run()))
        return seen

    tasks = []
    yield start
    assert not any(task.done() for task in tasks)


def stored(server):
    return server.get("Secret", guard.SECRET, NAMESPACE)


def test_all_operators_agree_on_one_secret_which_a_restart_keeps(time, server, start):
    first, second = start(), start()
    time.advance(1)
    restarted = start()
    time.advance(600)
    assert first == second == restarted == [GuardSecrets.parse(stored(server))]


def test_a_deleted_secret_becomes_the_previous_one_until_the_next_deletion(time, server, start):
    seen = start()
    for _ in range(2):
        time.advance(1)
        server.delete(stored(server))
    time.advance(1)
    first, second, third = seen
    assert (first.previous, second.previous, third.previous) == (b"", first.current, second.current)
    assert len({each.current for each in seen}) == 3


def test_an_edit_is_followed_unless_it_leaves_no_secret(time, server, start, caplog):
    seen = start()
    for value in (b"chosen", b""):
        time.advance(1)
        server.patch(stored(server), {"data": {guard.SECRET_KEY: base64.b64encode(value).decode()}})
    time.advance(1)
    assert seen[1:] == [GuardSecrets(b"chosen")]
    assert "delete it to get a new one" in caplog.text


def test_a_refused_creation_is_tried_again(time, server, start, caplog):
    refusal = server.refuse("create", "Secret")
    seen = start()
    time.advance(12)
    assert (seen, caplog.text.count("cannot create Secret")) == ([], 3)
    refusal.lift()
    time.advance(5)
    assert len(seen) == 1
