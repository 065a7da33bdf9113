"""A canary in a pool: what the operator reports, and where a gateway that reads it sends the requests."""

import pytest

from roundhouse.api.keys import EVERYTHING
from roundhouse.gateway.discovery.parse import EndpointObject, build_endpoint_view
from roundhouse.gateway.discovery.table import EndpointTable
from tests.support.controller.handles import ASLEEP, NEVER_STARTED, SERVING
from tests.support.kube.pods import READY, container

POOL = {"pool": {"name": "lab"}}
CANARY = POOL | {"aliases": ["chat"], "routing": {"weight": 30}}
NO_FILE = container(state={"terminated": {"exitCode": 1, "message": "failed to open GGUF file 'a.gguf'"}})


def weight_of_canary(*manifests):
    """Return the canary's part of the name `chat`, as a new gateway sees it while the canary has no pod."""
    table = EndpointTable(build_endpoint_view(EndpointObject.parse(each), []) for each in manifests)
    shares = table.shares("chat", "default", [EVERYTHING])
    return next(share.weight for share in shares if share.endpoint.name == "canary")


def wake(cluster, model):
    model.demand(waiting=1)
    cluster.settle()
    model.demand()


@pytest.fixture
def chat(cluster):
    """The stable endpoint, which holds the pool's only device."""
    cluster.set_gpus(1)
    cluster.add_pool()
    return cluster.serve("chat", **POOL)


@pytest.fixture
def canary(cluster, chat):
    """A canary that has served, and has then given the device back."""
    canary = cluster.serve("canary", **CANARY)
    wake(cluster, canary)
    wake(cluster, chat)
    assert (chat.summary(), canary.summary()) == (SERVING, ASLEEP)
    return canary


def test_a_canary_on_a_full_pool_says_how_to_start_it_and_gets_its_weight_once_it_has_served(cluster, chat):
    canary = cluster.serve("canary", **CANARY)
    assert (canary.summary(), weight_of_canary(chat.manifest, canary.manifest)) == (NEVER_STARTED, 0)
    assert "roundhouse load or a request for its own name" in canary.condition("Ready")["message"]
    wake(cluster, canary)
    wake(cluster, chat)
    cluster.restart_operator()
    cluster.settle()
    assert (canary.summary(), weight_of_canary(chat.manifest, canary.manifest)) == (ASLEEP, 30)


def test_an_edit_takes_the_weight_away_even_before_the_operator_has_seen_it(cluster, chat, canary):
    before, old_status = chat.pod_uids, canary.status
    canary.edit(args=["--x"])
    cluster.settle()
    assert weight_of_canary(chat.manifest, canary.manifest | {"status": old_status}) == 0
    assert weight_of_canary(chat.manifest, canary.manifest) == 0
    assert (canary.summary(), chat.pod_uids) == (NEVER_STARTED, before)


def test_an_edited_canary_tries_its_new_revision_by_itself_if_a_device_is_free(cluster, chat, canary):
    cluster.set_gpus(2)
    canary.edit(args=["--x"])
    cluster.settle()
    assert (chat.summary(), canary.summary()) == (SERVING, SERVING)


def test_a_canary_whose_start_has_failed_gets_no_weight_even_after_the_back_off(cluster, chat, canary):
    canary.script_pods()
    wake(cluster, canary)
    canary.start_pod(NO_FILE)
    cluster.skip(3600)
    assert canary.condition("Available")["status"] == "True"
    assert weight_of_canary(chat.manifest, canary.manifest) == 0
    assert "the next request for its own name starts it" in canary.condition("Degraded")["message"]

    wake(cluster, canary)
    canary.start_pod(READY)
    assert weight_of_canary(chat.manifest, canary.manifest) == 30
