"""The result of a deletion reaches the informer without a watch, so the next reconcile does not repeat it."""

import pytest

from roundhouse.api.names import ENDPOINT_LABEL
from roundhouse.controller.apply import Writer
from roundhouse.controller.metrics import OperatorMetrics
from roundhouse.kube import kinds
from roundhouse.kube.informer import ALL_NAMESPACES, Informer
from tests.support.kube.api_server import ApiServer
from tests.support.kube.memory_client import MemoryClient

CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "cache", "namespace": "default", "labels": {ENDPOINT_LABEL: "model"}},
    "spec": {},
}


@pytest.fixture
def server():
    server = ApiServer()
    server.create(CLAIM)
    return server


@pytest.fixture
async def informer(server):
    """Return an informer that has listed the claim and does not watch."""
    informer = Informer(MemoryClient(server), kinds.CLAIM, selector=ENDPOINT_LABEL)
    await informer.relist(ALL_NAMESPACES)
    return informer


@pytest.fixture
def writer(server, informer):
    return Writer(MemoryClient(server), {CLAIM["kind"]: informer}, OperatorMetrics())


async def test_a_deleted_object_leaves_the_informer(writer, informer):
    (claim,) = informer
    await writer.delete(claim)
    assert list(informer) == []


async def test_an_object_that_lingers_stays_in_the_informer_as_terminating(server, writer, informer):
    (claim,) = informer
    server.delay_deletion(claim)
    await writer.delete(claim)
    (claim,) = informer
    assert "deletionTimestamp" in claim["metadata"]


async def test_deleting_an_object_that_was_replaced_spares_the_new_one(server, writer, informer):
    (old,) = informer
    server.delete(old)
    new = server.create(CLAIM)
    await informer.relist(ALL_NAMESPACES)
    await writer.delete(old)
    assert [claim["metadata"]["uid"] for claim in informer] == [new["metadata"]["uid"]]
    assert server.latest(new) == new


async def test_an_orphaned_object_leaves_the_informer_but_not_the_cluster(server, writer, informer):
    (claim,) = informer
    await writer.orphan(claim)
    assert list(informer) == []
    assert not server.latest(claim)["metadata"].get("labels")
