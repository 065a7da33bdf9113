"""llama.cpp and Ollama take turns on one device, and only Roundhouse can wake them."""

import pytest

from hack import models
from roundhouse.api.guard import Purpose
from tests.support.cluster.containers import Neighbour, ports_open_to_other_pods
from tests.support.cluster.namespace import ONE_OLLAMA_THREAD, QUESTION, SMOL
from tests.support.cluster.shared_pool import MORE_THAN_HALF, STANDBY, shared_pool

SPECS = {
    "llama": SMOL,
    "ollama": {
        "engine": "ollama",
        "model": f"pvc://models/{models.GGUF}",
        "options": SMOL["options"],
        "podTemplate": ONE_OLLAMA_THREAD,
    },
}
OTHER = {"llama": "ollama", "ollama": "llama"}


def chat(name):
    return {"model": name, "messages": QUESTION, "max_tokens": 1}


UNLOADS = {
    "llama": {"POST /models/unload": {"model": "llama"}, "GET /models?reload=1": None},
    "ollama": {"POST /api/generate": {"model": "ollama", "keep_alive": 0}},
}
LOADS = {
    "llama": {"POST /models/load": {"model": "llama"}, "GET /props?model=llama&autoload=true": None},
    "ollama": {"POST /api/generate": {"model": "ollama"}, "POST /api/chat": chat("ollama")},
}


@pytest.fixture(scope="module")
def pool():
    with shared_pool("mixed", STANDBY) as pool:
        pool.first_answers = {name: pool.serve(name, MORE_THAN_HALF, spec) for name, spec in SPECS.items()}
        yield pool


@pytest.fixture(scope="module")
def neighbour(pool):
    return Neighbour(pool.space)


def wake(pool, name):
    """Leave the member awake, and the other member on standby."""
    pool.ask(name)
    pool.wait_on_standby(OTHER[name])


@pytest.mark.parametrize("swaps", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_the_members_swap_under_load_and_answer_as_before(pool, swaps):
    pool.swap_under_load(SPECS, swaps)
    assert {name: pool.ask(name) for name in SPECS} == pool.first_answers


@pytest.mark.parametrize("name", SPECS)
def test_no_client_can_unload_or_load_a_model(pool, neighbour, name):
    wake(pool, name)
    other, swaps = OTHER[name], pool.swap_count()

    for member, calls in ((name, UNLOADS[name]), (other, LOADS[other])):
        address = pool.address(member)
        inference = {"POST /v1/chat/completions?autoload=true": chat(member)}
        assert set(neighbour.statuses(*address, calls | inference)) == {401}
        gateways_token = pool.token(member, Purpose.INFERENCE)
        assert set(neighbour.statuses(*address, calls, gateways_token)) == {403}
        for route, body in calls.items():
            if body:
                named = body | {"model": f"{member}@{pool.name}"}
                assert pool.post(route.removeprefix("POST "), named).status_code == 404

    # These are admitted, but what would load or unload a model does not reach the engine.
    open_paths = [f"GET {path}?model={other}&autoload=true" for path in ("/", "/health", "/metrics")]
    assert 200 in neighbour.statuses(*pool.address(other), dict.fromkeys(open_paths))
    body = chat(f"{name}@{pool.name}") | {"keep_alive": 0}
    assert pool.post(f"/v1/chat/completions?autoload=true&model={other}", body).status_code == 200

    assert (pool.held_mebibytes(name), pool.held_mebibytes(other)) == (5120, 0)
    assert pool.swap_count() == swaps
    pool.check_never_overbooked()


def test_ollama_answers_by_its_services_name_only_while_it_is_awake(pool, neighbour):
    def status_at(host, port):
        call = {"POST /v1/chat/completions": chat("ollama")}
        (status,) = neighbour.statuses(host, port, call, pool.token("ollama", Purpose.INFERENCE))
        return status

    def services_pods():
        slices = pool.space.get("endpointslices", "--selector=kubernetes.io/service-name=ollama")["items"]
        return [endpoint for each in slices for endpoint in each["endpoints"] or ()]

    service = f"ollama.{pool.name}.svc", pool.space.find("service", "ollama")["spec"]["ports"][0]["port"]
    wake(pool, "ollama")
    assert status_at(*pool.address("ollama")) == 200
    pool.wait_until(lambda: status_at(*service) == 200, "Ollama to answer by its Service's name")
    assert services_pods()

    wake(pool, "llama")
    pool.wait_until(lambda: not services_pods(), "the Service to drop the pod")


@pytest.mark.parametrize("name", SPECS)
def test_only_the_guard_listens_beyond_loopback(pool, name):
    wake(pool, name)
    _, port = pool.address(name)
    assert ports_open_to_other_pods(pool.pod(name)) == [port]
