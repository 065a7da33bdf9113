"""Leader election on the in-memory API server and virtual time, and why the client's own is not used."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from kubernetes.aio import client as kubernetes_client
from kubernetes.aio.client.rest import RESTResponse
from kubernetes.aio.leaderelection import electionconfig, leaderelection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock
from yarl import URL

from roundhouse.controller.leader_election import (
    LEASE_DURATION_SECONDS,
    LEASE_NAME,
    RENEW_DEADLINE_SECONDS,
    RETRY_PERIOD_SECONDS,
    Lease,
)
from roundhouse.kube.client import ApiError
from tests.support.kube.api_server import ApiServer
from tests.support.kube.memory_client import MemoryClient
from tests.support.kube.virtual_time import VirtualTime

NAMESPACE = "system"


class Candidate:
    """Leads as the manager does, and releases the Lease when it is stopped."""

    def __init__(self, time, server, name):
        self.name = name
        self.client = MemoryClient(server, name)
        self.is_leading = False
        self._task = time.loop.create_task(self._run())

    def stop(self):
        self._task.cancel()

    async def _run(self):
        lease = Lease(self.client, NAMESPACE, self.name)
        try:
            while True:
                await lease.acquire()
                self.is_leading = True
                await lease.keep()
                self.is_leading = False
        finally:
            self.is_leading = False
            await lease.release()


@pytest.fixture
def time():
    with VirtualTime() as time:
        yield time


@pytest.fixture
def server():
    return ApiServer()


@pytest.fixture
def pair(time, server):
    """A leader and a standby, after a minute."""
    leader = Candidate(time, server, "leader")
    time.advance(1)
    standby = Candidate(time, server, "standby")
    time.advance(60)
    assert (leader.is_leading, standby.is_leading) == (True, False)
    return leader, standby


def holder(server):
    return server.get("Lease", LEASE_NAME, NAMESPACE)["spec"]["holderIdentity"]


def seconds_until(time, condition):
    started_at = time.loop.time()
    while not condition():
        assert time.loop.time() - started_at < 60
        time.advance(0.1)
    return time.loop.time() - started_at


def test_of_candidates_that_start_together_one_leads_and_stays(time, server):
    candidates = [Candidate(time, server, name) for name in "abc"]
    leaders = set()
    for _ in range(120):
        time.advance(1)
        leaders.add(tuple(each.name for each in candidates if each.is_leading))
    assert leaders == {(holder(server),)}


def disconnect(client):
    client.disconnect()


def hang(client):
    client.latency_seconds = 300


@pytest.mark.parametrize("fault", [disconnect, hang])
def test_a_leader_that_is_cut_off_gives_up_before_the_standby_takes_over(time, server, pair, fault):
    leader, standby = pair
    fault(leader.client)
    until_given_up = seconds_until(time, lambda: not leader.is_leading)
    assert until_given_up <= RENEW_DEADLINE_SECONDS
    assert not standby.is_leading

    without_leader = seconds_until(time, lambda: standby.is_leading)
    assert without_leader >= LEASE_DURATION_SECONDS - RENEW_DEADLINE_SECONDS
    assert until_given_up + without_leader <= LEASE_DURATION_SECONDS + 2 * RETRY_PERIOD_SECONDS
    assert holder(server) == "standby"


def test_a_former_leader_that_comes_back_stands_by(time, pair):
    leader, standby = pair
    leader.client.disconnect()
    time.advance(30)
    leader.client.reconnect()
    time.advance(60)
    assert (leader.is_leading, standby.is_leading) == (False, True)


def test_one_failed_renewal_does_not_end_the_term(time, server, pair):
    leader, _ = pair
    refusal = server.refuse("update", "Lease", 500, times=1)
    for _ in range(60):
        time.advance(0.5)
        assert leader.is_leading
    assert not refusal.remaining


def test_a_jump_of_the_wall_clock_changes_nothing(time, server, pair):
    time.jump(3600)
    time.advance(30)
    assert holder(server) == "leader"


def test_a_released_lease_is_taken_over_at_the_next_try(time, pair):
    leader, standby = pair
    leader.stop()
    assert seconds_until(time, lambda: standby.is_leading) <= RETRY_PERIOD_SECONDS + 0.2


def test_a_standby_that_stops_leaves_the_lease_alone(time, server, pair):
    _, standby = pair
    standby.stop()
    time.advance(0.1)
    assert holder(server) == "leader"
    assert not [request for request in server.writes if request.user == "standby"]


class LibraryCandidate(Candidate):
    """The Kubernetes client's own election, with the same timings, on the in-memory server."""

    async def _run(self):
        api = kubernetes_client.ApiClient(kubernetes_client.Configuration(host="http://in-memory.invalid"))
        api.rest_client.request = self._send
        config = electionconfig.Config(
            LeaseLock(LEASE_NAME, NAMESPACE, self.name, api),
            lease_duration=LEASE_DURATION_SECONDS,
            renew_deadline=RENEW_DEADLINE_SECONDS,
            retry_period=RETRY_PERIOD_SECONDS,
            onstarted_leading=self._lead,
            onstopped_leading=None,
        )
        await leaderelection.LeaderElection(config).run()

    async def _lead(self):
        self.is_leading = True
        try:
            await asyncio.Event().wait()
        finally:
            self.is_leading = False

    async def _send(self, method, url, body=None, _request_timeout=None, **_):
        try:
            async with asyncio.timeout(_request_timeout or 300):  # the client's default
                status, document = 200, await self.client.call(method, URL(url).path, body)
        except ApiError as error:
            status, document = error.status, {"code": error.status}
        response = RESTResponse(
            SimpleNamespace(status=status, reason="", headers={"content-type": "application/json"})
        )
        response.data = json.dumps(document).encode()
        return response


@pytest.fixture
def library_pair(time, server, monkeypatch):
    """The same with the client's election. If a test of it fails, the client may have become good enough."""
    monkeypatch.setattr(leaderelection, "time", SimpleNamespace(time=time.timestamp))
    # It cannot create the Lease: its request fails the client's own validation of arguments.
    metadata = {"name": LEASE_NAME, "namespace": NAMESPACE}
    server.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {}})
    time.advance(0.25)  # nor can it write a time that has no fraction of a second
    leader = LibraryCandidate(time, server, "leader")
    time.advance(1)
    standby = LibraryCandidate(time, server, "standby")
    time.advance(60)
    assert (leader.is_leading, standby.is_leading) == (True, False)
    return leader, standby


def test_the_clients_election_has_two_leaders_while_a_request_hangs(time, library_pair):
    leader, standby = library_pair
    hang(leader.client)
    time.advance(4 * LEASE_DURATION_SECONDS)
    assert (leader.is_leading, standby.is_leading) == (True, True)


def test_the_clients_election_does_not_release_the_lease(time, server, library_pair):
    leader, standby = library_pair
    leader.stop()
    assert seconds_until(time, lambda: standby.is_leading) >= LEASE_DURATION_SECONDS - RETRY_PERIOD_SECONDS
