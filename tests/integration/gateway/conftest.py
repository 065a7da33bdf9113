"""One gateway process in front of scripted engines, which start afresh for each test."""

from contextlib import ExitStack

import pytest
import yaml

from tests.support.engines.scripted_engine import ScriptedEngine, listener, refusing_socket, url_of
from tests.support.gateway.process import KEY, running_gateway

NARROW = {"modelId": "org/narrow", "maxTotalTokens": 100, "maxConcurrentRequests": 1, "maxStopSequences": 1}


@pytest.fixture(scope="package")
def sockets():
    with ExitStack() as stack:
        made = {"first": listener(), "second": listener(), "third": listener(), "dead": refusing_socket()}
        yield {name: stack.enter_context(each) for name, each in made.items()}


@pytest.fixture(scope="package")
def routes_file(sockets, tmp_path_factory):
    def route(name, *backends, **fields):
        urls = [url_of(sockets[backend]) for backend in backends]
        return {"name": name, "engine": "vllm", "backends": urls, **fields}

    routes = [
        route("chat", "first", aliases=["org/chat"], servedModel="served"),
        route("trio", "first", "second", "third"),
        route("limping", "dead", "first"),
        route("down", "dead"),
        route("narrow", "first", "second", namespace="engines", limits=NARROW),
        route("private", "second", namespace="lab"),
        *(
            route(engine, "first", engine=engine, namespace="engines", servedModel="fixed")
            for engine in ("llamacpp", "lmi", "ollama", "tgi", "transformers", "triton")
        ),
    ]
    keys = [
        {"name": "all", "key": KEY, "admin": True},
        {"name": "lab", "key": "lab-key", "namespaces": ["lab"]},
    ]
    path = tmp_path_factory.mktemp("routes") / "routes.yaml"
    path.write_text(yaml.safe_dump({"routes": routes, "keys": keys}))
    return path


@pytest.fixture(scope="package")
def shared_gateway(routes_file):
    with running_gateway(routes_file.parent, "--routes", routes_file) as gateway:
        yield gateway


@pytest.fixture
async def engines(sockets):
    async with (
        ScriptedEngine().serving(sockets["first"]) as first,
        ScriptedEngine().serving(sockets["second"]) as second,
        ScriptedEngine().serving(sockets["third"]) as third,
    ):
        yield first, second, third


@pytest.fixture
def engine(engines):
    """The engine behind the endpoint `chat`."""
    return engines[0]


@pytest.fixture
async def gateway(shared_gateway, engines):
    """The shared gateway. However a test's requests ended, they must leave nothing behind."""
    yield shared_gateway
    await shared_gateway.metric_reaches(0, "requests_in_flight")
    await shared_gateway.metric_reaches(0, "body_bytes")
    assert "Traceback" not in shared_gateway.log
    assert KEY not in shared_gateway.log


@pytest.fixture
async def client(gateway):
    async with gateway.openai(KEY) as client:
        yield client


@pytest.fixture
async def http(gateway):
    async with gateway.http(KEY) as client:
        yield client


@pytest.fixture
def start_gateway(routes_file, tmp_path):
    """Starts another gateway, for a test that needs its own flags or stops the process."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(running_gateway(tmp_path, "--routes", routes_file, *flags))
