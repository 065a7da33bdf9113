"""Which replica gets a request, at first and after failures."""

import random
from collections import Counter

import pytest

from roundhouse.gateway.balancing.capabilities import explained
from roundhouse.gateway.balancing.load_balancer import Balancer
from roundhouse.gateway.balancing.retry import Attempts
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import GatewayError, engine_error
from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.proxy.upstream import Failure
from roundhouse.gateway.routes import ROUTES, Route

A, B, C = (Backend(name, f"http://{name}", "vllm", "m") for name in "abc")
CHAT = ROUTES["/v1/chat/completions"]


def model(*backends, engine="vllm", **fields):
    return Model("chat", "team", engine, "Ready", backends=backends, **fields)


def after(*failures):
    attempts = Attempts()
    for backend, failure in failures:
        attempts.record(backend, failure, 1)
    return attempts


def refusal(attempts, of, route=CHAT):
    with pytest.raises(GatewayError) as raised:
        attempts.candidates(of, route)
    return raised.value


def test_the_least_busy_replica_is_chosen_and_counts_return_to_nothing():
    balancer = Balancer(random.Random(0))
    held = [balancer.acquire([A, B, C]) for _ in range(9)]
    assert Counter(held) == {A: 3, B: 3, C: 3}
    balancer.release(B)
    assert balancer.acquire([A, B, C]) is B
    for backend in held:
        balancer.release(backend)
    assert not dict(balancer.in_flight)


def test_ties_are_spread():
    assert {Balancer(random.Random(seed)).acquire([A, B, C]) for seed in range(30)} == {A, B, C}


def test_every_replica_is_tried_while_none_received_the_request():
    attempts = after((A, Failure.UNREACHABLE), (B, Failure.UNREACHABLE))
    assert attempts.candidates(model(A, B, C), CHAT) == [C]
    assert "accepts connections" in refusal(attempts, model(A, B)).message


def test_a_received_request_is_sent_once_more_and_elsewhere_if_possible():
    once = after((A, Failure.NO_ANSWER))
    assert once.candidates(model(A, B), CHAT) == [B]
    assert once.candidates(model(A), CHAT) == [A]
    assert refusal(after((A, Failure.NO_ANSWER), (B, Failure.NO_ANSWER)), model(A, B, C)).status == 502


def test_where_requests_can_wait_a_replica_that_failed_needs_a_later_check():
    once, only = after((A, Failure.NO_ANSWER)), model(A, wake_seconds=1)
    once.forgive(A.id, checked_at=0.5)
    assert once.candidates(only, CHAT) == []
    once.forgive(A.id, checked_at=2)
    assert once.candidates(only, CHAT) == [A]
    assert once.candidates(model(A, B, wake_seconds=1), CHAT) == [B]


@pytest.mark.parametrize(
    ("stuck", "headers"), [(False, {"Retry-After": "5"}), (True, {"X-Should-Retry": "false"})]
)
def test_without_a_replica_the_diagnosis_is_quoted(stuck, headers):
    error = refusal(Attempts(), model(diagnosis="Because.", stuck=stuck))
    assert (error.status, error.headers) == (503, headers)
    assert error.message == "The model chat@team has no ready replica. Because."


def test_a_route_that_the_engine_lacks_is_named():
    error = refusal(Attempts(), model(A), Route("POST", "/v1/dance", OPENAI))
    assert (error.status, error.code) == (400, "route_not_supported")
    assert "vllm, which does not serve /v1/dance" in error.message


@pytest.mark.parametrize(
    ("task", "path", "status", "is_about_the_task"),
    [
        ("embed", "/v1/chat/completions", 500, True),
        ("rerank", "/v1/messages", 400, True),
        ("embed", "/v1/chat/completions", 429, False),
        ("embed", "/v1/embeddings", 400, False),
        ("generate", "/v1/chat/completions", 500, False),
        (None, "/v1/chat/completions", 404, False),
    ],
)
def test_a_failure_to_generate_is_put_down_to_another_task(task, path, status, is_about_the_task):
    error = explained(engine_error(status, b"No logits"), model(A, task=task), ROUTES[path])
    assert error.message.endswith("No logits")
    assert error.status == (400 if is_about_the_task else status)
    assert ("`task: generate`" in error.message) == is_about_the_task


def test_an_engine_from_a_later_release_is_given_the_request():
    later = Backend("d", "http://d", "later", "m")
    assert Attempts().candidates(model(later, engine="later"), CHAT) == [later]
