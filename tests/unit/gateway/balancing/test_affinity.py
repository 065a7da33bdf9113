"""A conversation finds its replica again, in any gateway, unless that is overloaded."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.gateway.balancing.affinity import conversation_of
from roundhouse.gateway.balancing.load_balancer import Balancer
from roundhouse.gateway.balancing.outlier_detection import Ejections
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.discovery.table import Backend

REPLICAS = [Backend(f"pod-{number}", "", "vllm", "m") for number in range(5)]
SYSTEM = "You are helpful. " * 500


def conversation(**body):
    return conversation_of(parse_body(json.dumps(body).encode()))


def chat(*turns):
    roles = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return [{"role": "system", "content": SYSTEM}, *roles]


def templated(*turns):
    return (
        "".join(f"<|im_start|>{each['role']}\n{each['content']}" for each in chat(*turns))
        + "<|im_start|>assistant"
    )


FORMS = [
    lambda *turns: {"messages": chat(*turns)},
    lambda *turns: {"system": SYSTEM, "messages": chat(*turns)[1:]},
    lambda *turns: {"instructions": SYSTEM, "input": chat(*turns)[1:]},
    lambda *turns: {"prompt": templated(*turns)},
    lambda *turns: {"inputs": templated(*turns)},
]


@pytest.mark.parametrize("form", FORMS)
def test_follow_ups_agree_and_a_shared_system_prompt_spreads(form):
    firsts = [conversation(**form(f"Question {number}")) for number in range(500)]
    assert firsts == [conversation(**form(f"Question {number}", *"abcdef")) for number in range(500)]
    homes = Counter(Balancer().choose(REPLICAS, first).id for first in firsts)
    assert (len(homes), max(homes.values()) < 130) == (5, True)


def test_a_marker_for_caching_changes_nothing_and_a_named_conversation_wins():
    marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
    assert conversation(messages=chat(marked)) == conversation(messages=chat("Hi", "a", marked))
    assert conversation(input="Hi") == conversation(input=[{"role": "user", "content": "Hi"}])
    assert len({conversation(prompt_cache_key="k", messages=chat(first)) for first in "ab"}) == 1


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner),
)


@given(st.dictionaries(st.sampled_from(["messages", "system", "prompt", "prompt_cache_key"]), VALUES))
def test_any_body_gives_a_number_or_none(body):
    assert conversation(**body) is None or 0 <= conversation(**body) < 2**32


def test_a_new_replica_takes_only_its_share_whatever_the_order():
    before = [Balancer().choose(REPLICAS[:4], number) for number in range(2000)]
    after = [Balancer().choose(REPLICAS[::-1], number) for number in range(2000)]
    moved = [new for old, new in zip(before, after, strict=True) if old is not new]
    assert set(moved) == {REPLICAS[4]}
    assert len(moved) == pytest.approx(400, abs=60)


def test_one_conversation_many_times_over_is_spread():
    balancer = Balancer(random.Random(0))
    assert len({balancer.acquire(REPLICAS, 7) for _ in range(3)}) == 1
    for _ in range(197):
        balancer.acquire(REPLICAS, 7)
    assert max(balancer.in_flight.values()) <= 1.25 * 40 + 1


def test_a_failing_replica_is_passed_over_for_longer_each_time_until_it_serves():
    now = [0]
    ejections, (first, *others) = Ejections(lambda: now[0]), REPLICAS
    assert [ejections.failed(first, has_answered=True) for _ in range(4)] == [0, 0, 5, 0]
    for seconds in (5, 10, 20):
        now[0] += seconds - 1
        assert ejections.usable(REPLICAS) == others
        now[0] += 1
        assert ejections.usable(REPLICAS) == REPLICAS
        assert ejections.failed(first, has_answered=True)
    ejections.served(first)
    assert ejections.usable(REPLICAS) == REPLICAS


@pytest.mark.parametrize(("failing", "has_answered", "left"), [(4, True, 5), (4, False, 1), (5, False, 5)])
def test_bad_requests_cannot_eject_most_replicas_and_nothing_ejects_all(failing, has_answered, left):
    ejections = Ejections()
    for backend in REPLICAS[:failing] * 3:
        ejections.failed(backend, has_answered=has_answered)
    assert len(ejections.usable(REPLICAS)) == left
