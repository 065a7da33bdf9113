"""How the operator sends an engine the steps of a suspend or a resume."""

import httpx
import pytest

from roundhouse.api.guard import ERROR_HEADER, GuardError
from roundhouse.api.objects import Pod
from roundhouse.controller.standby.engine_steps import run_steps
from roundhouse.engines.standby import RawBody, StandbyError, Step
from tests.support.kube.virtual_time import VirtualTime

TOKEN = "very-secret"
GUARD = {"name": "guard", "ports": [{"name": "http", "containerPort": 8000}]}


def run(steps, respond, address="engine.invalid"):
    """Run the steps against `respond`, and return the requests that it got."""
    pod = Pod.parse({"spec": {"initContainers": [GUARD]}, "status": {"podIP": address}})
    requests = []

    def record(request):
        requests.append(request)
        return respond(request)

    with VirtualTime() as time:
        http = httpx.AsyncClient(transport=httpx.MockTransport(record))
        time.run(run_steps(http, pod, steps, {"Token": TOKEN}))
    return requests


def test_each_step_is_sent_with_its_query_its_body_and_the_token():
    steps = [Step("POST", "/sleep?level=1", {"a": 1}), Step("POST", "/form", RawBody("text/plain", b"hi"))]
    sent = run(steps, lambda request: httpx.Response(200), address="2001:db8::1")
    assert [(str(each.url), each.content, each.headers["Content-Type"]) for each in sent] == [
        ("http://[2001:db8::1]:8000/sleep?level=1", b'{"a":1}', "application/json"),
        ("http://[2001:db8::1]:8000/form", b"hi", "text/plain"),
    ]
    assert {each.headers["Token"] for each in sent} == {TOKEN}


def test_a_step_is_repeated_until_it_is_done():
    answers = ["loading", "loading", "loaded", ""]
    steps = [Step("GET", "/models", is_done=lambda status, body: body == b"loaded"), Step("POST", "/check")]
    sent = run(steps, lambda request: httpx.Response(200, text=answers.pop(0)))
    assert [each.url.path for each in sent] == ["/models"] * 3 + ["/check"]


def break_connection(request):
    raise httpx.LocalProtocolError(f"illegal header value {TOKEN}")


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (break_connection, "the pod did not respond (LocalProtocolError)"),
        (
            lambda request: httpx.Response(503, headers={ERROR_HEADER: GuardError.UNREACHABLE}),
            "the engine did not accept the connection",
        ),
        (
            lambda request: httpx.Response(200, content=bytes(2**21)),
            "the engine's response is longer than 1Mi",
        ),
        (
            lambda request: httpx.Response(200, headers={"Content-Encoding": "gzip"}),
            "the engine's response is compressed",
        ),
        (lambda request: httpx.Response(307, headers={"Location": "/"}), "the engine responded with 307: "),
    ],
)
def test_a_failure_names_the_step_and_never_the_token(respond, cause):
    with pytest.raises(StandbyError) as raised:
        run([Step("POST", "/sleep?level=1")], respond)
    assert str(raised.value) == f"POST /sleep: {cause}"
