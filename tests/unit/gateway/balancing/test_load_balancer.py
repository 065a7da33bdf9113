import random
from collections import Counter
from dataclasses import replace

import pytest

from roundhouse.gateway.balancing.load_balancer import LoadBalancer
from roundhouse.gateway.discovery.table import Backend
from roundhouse.gateway.in_flight import InFlight

BACKENDS = [Backend(f"pod-{number}", "", "vllm", "m") for number in range(5)]
A, B, C = BACKENDS[:3]
ENDPOINT = "chat@team"


def take_slots(in_flight, backends, count, conversation=None):
    """Choose a backend and take a slot on it, `count` times. Return the chosen backends."""
    balancer = LoadBalancer(in_flight, random.Random(0))
    chosen = []
    for _ in range(count):
        chosen.append(balancer.choose(backends, conversation))
        in_flight.take_slot(ENDPOINT, chosen[-1].id)
    return chosen


def test_the_least_busy_backend_is_chosen():
    in_flight = InFlight()
    assert Counter(take_slots(in_flight, [A, B, C], 9)) == {A: 3, B: 3, C: 3}
    in_flight.release_slot(ENDPOINT, B.id)
    assert take_slots(in_flight, [A, B, C], 1) == [B]


def test_ties_are_spread():
    chosen = {LoadBalancer(InFlight(), random.Random(seed)).choose([A, B, C]) for seed in range(30)}
    assert chosen == {A, B, C}


def test_a_backend_at_its_capacity_has_no_free_slot():
    in_flight = InFlight()
    limited = replace(A, max_concurrency=2)
    take_slots(in_flight, [B], 5)
    for expected in ([limited, B], [B]):
        take_slots(in_flight, [limited], 1)
        assert LoadBalancer(in_flight).with_free_slots([limited, B]) == expected


def test_a_new_backend_takes_only_its_share_of_conversations_whatever_the_order():
    balancer = LoadBalancer(InFlight())
    before = [balancer.choose(BACKENDS[:4], conversation) for conversation in range(2000)]
    after = [balancer.choose(BACKENDS[::-1], conversation) for conversation in range(2000)]
    moved = [new for old, new in zip(before, after, strict=True) if old is not new]
    assert set(moved) == {BACKENDS[4]}
    assert len(moved) == pytest.approx(400, abs=60)


def test_many_requests_of_one_conversation_are_spread():
    chosen = take_slots(InFlight(), BACKENDS, 200, conversation=7)
    assert len(set(chosen[:3])) == 1
    assert max(Counter(chosen).values()) <= 1.25 * 40 + 1
