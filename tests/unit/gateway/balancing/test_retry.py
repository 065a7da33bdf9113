"""Which backends a request may try, at first and after failures."""

import pytest

from roundhouse.gateway.balancing.retry import AttemptFailure, RetryState
from roundhouse.gateway.discovery.table import Backend, EndpointView
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.dialects import OPENAI
from roundhouse.gateway.routes import ROUTES, Route

A, B, C = (Backend(name, f"http://{name}", "vllm", "m") for name in "abc")
CHAT = ROUTES["/v1/chat/completions"]


def endpoint(*backends, engine="vllm", **fields):
    return EndpointView("chat", "team", engine, "Ready", backends=backends, **fields)


def after(failure, *backends):
    """Return the state of a request that each of these backends has failed at time 1."""
    retry = RetryState()
    for backend in backends:
        retry.record_failure(backend, failure, now=1)
    return retry


def error_from(retry, view, route=CHAT):
    with pytest.raises(GatewayError) as raised:
        retry.candidates(view, route)
    return raised.value


def test_every_backend_is_tried_while_none_received_the_request():
    retry = after(AttemptFailure.UNREACHABLE, A, B)
    assert retry.candidates(endpoint(A, B, C), CHAT) == [C]
    assert "accepts connections" in error_from(retry, endpoint(A, B)).message


def test_a_received_request_is_sent_once_more_and_elsewhere_if_possible():
    retry = after(AttemptFailure.NO_RESPONSE, A)
    assert retry.candidates(endpoint(A, B), CHAT) == [B]
    assert retry.candidates(endpoint(A), CHAT) == [A]
    assert error_from(after(AttemptFailure.NO_RESPONSE, A, B), endpoint(A, B, C)).status == 502


def test_where_requests_can_wait_a_backend_that_failed_needs_a_later_check():
    retry = after(AttemptFailure.NO_RESPONSE, A)
    only_a = endpoint(A, is_managed=True)
    retry.clear_suspect(A.id, checked_at=0.5)
    assert retry.candidates(only_a, CHAT) == []
    retry.clear_suspect(A.id, checked_at=2)
    assert retry.candidates(only_a, CHAT) == [A]
    assert retry.candidates(endpoint(A, B, is_managed=True), CHAT) == [B]


@pytest.mark.parametrize(
    ("is_stuck", "headers"), [(False, {"Retry-After": "5"}), (True, {"X-Should-Retry": "false"})]
)
def test_without_a_backend_the_diagnosis_is_quoted(is_stuck, headers):
    error = error_from(RetryState(), endpoint(diagnosis="Because.", is_stuck=is_stuck))
    assert (error.status, error.headers) == (503, headers)
    assert error.message == "The model chat@team has no ready replica. Because."


def test_a_route_that_the_engine_lacks_is_named():
    error = error_from(RetryState(), endpoint(A), Route("POST", "/v1/dance", OPENAI))
    assert (error.status, error.code) == (400, "route_not_supported")
    assert "vllm, which does not serve /v1/dance" in error.message


def test_an_engine_from_a_later_release_is_given_the_request():
    later = Backend("d", "http://d", "later", "m")
    assert RetryState().candidates(endpoint(later, engine="later"), CHAT) == [later]
