"""When a backend counts as silent, with the real timeouts on virtual time."""

import asyncio
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest

from roundhouse.gateway.balancing.attempt import Attempt
from roundhouse.gateway.balancing.retry import RetryState
from roundhouse.gateway.balancing.silence import SilenceDetector
from roundhouse.gateway.discovery.table import Backend, EndpointView
from roundhouse.gateway.routes import FORWARDED
from tests.support.kube.virtual_time import VirtualTime

BACKEND = Backend("pod", "http://pod", "vllm", "m")
ENDPOINT = EndpointView("chat", "team", "vllm", "Ready", backends=(BACKEND,))


@dataclass
class World:
    """Plays the dispatcher and the backend."""

    time: VirtualTime
    health_seconds: float | None = None  # None is an engine that never responds.
    has_alternative: bool = True
    is_routed: bool = True
    checks: int = 0
    changes: list = field(default_factory=list)

    def __post_init__(self):
        self.detector = SilenceDetector(self, self.responds)
        self.task = self.time.loop.create_task(self.detector.run())

    def start(self, *, has_begun=False):
        attempt = Attempt(
            ENDPOINT, BACKEND, FORWARDED[0], RetryState(), (), Mock(has_new_bytes=False), has_begun
        )
        self.detector.attempts.add(attempt)
        return attempt

    async def responds(self, backend):
        self.checks += 1
        await asyncio.sleep(8 if self.health_seconds is None else self.health_seconds)
        return self.health_seconds is not None

    def is_routed_to(self, endpoint_name, backend):
        return self.is_routed

    def can_move(self, attempt):
        return self.has_alternative

    def set_silent(self, endpoint_name, backend, *, is_silent):
        self.changes.append(is_silent)


@pytest.fixture
def world():
    with VirtualTime() as time:
        yield World(time)


def is_cut(attempt):
    return attempt.connection.close.called


def test_a_frozen_backend_loses_waiting_requests_within_10_s_and_begun_ones_within_a_minute(world):
    waiting, begun = world.start(), world.start(has_begun=True)
    world.time.advance(8)
    assert (world.changes, is_cut(waiting)) == ([], False)
    world.time.advance(2)
    assert (world.changes, is_cut(waiting), is_cut(begun)) == ([True], True, False)
    world.time.advance(30)
    assert not is_cut(begun)
    world.time.advance(10)
    assert is_cut(begun)


@pytest.mark.parametrize("health_seconds", [0.001, 6])
def test_a_backend_that_passes_its_health_checks_keeps_its_requests(world, health_seconds):
    world.health_seconds = health_seconds
    attempts = [world.start(), world.start(has_begun=True)]
    world.time.advance(600)
    assert (world.changes, any(map(is_cut, attempts))) == ([], False)


def test_a_backend_that_sends_anything_needs_no_health_check(world):
    waiting, streaming = world.start(), world.start(has_begun=True)
    for _ in range(30):
        streaming.connection.has_new_bytes = True
        world.time.advance(1)
    world.detector.finish(streaming)
    for _ in range(30):
        world.detector.finish(world.start(has_begun=True))
        world.time.advance(1)
    assert (world.checks, is_cut(waiting)) == (0, False)


def test_whole_answers_that_arrive_between_two_sweeps_are_signs_of_life(world):
    waiting = world.start()
    for _ in range(30):
        answered = world.start()
        world.time.advance(1)
        answered.has_begun = answered.connection.has_new_bytes = True
        world.detector.finish(answered)
    assert (world.changes, is_cut(waiting)) == ([], False)


def test_a_request_stays_until_it_has_somewhere_to_go(world):
    world.has_alternative = False
    waiting = world.start()
    world.time.advance(600)
    assert not is_cut(waiting)
    world.has_alternative = True
    world.time.advance(1)
    assert is_cut(waiting)


@pytest.mark.parametrize(("attribute", "value"), [("health_seconds", 0.001), ("is_routed", False)])
def test_silence_outlasts_the_requests_and_ends_with_a_recovery_or_a_removal(world, attribute, value):
    waiting = world.start()
    world.time.advance(10)
    world.detector.finish(waiting)
    world.time.advance(100)
    assert world.changes == [True]
    setattr(world, attribute, value)
    world.time.advance(10)
    checks = world.checks
    world.time.advance(100)
    assert (world.changes, world.checks) == ([True, False], checks)
