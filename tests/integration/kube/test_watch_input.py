"""An informer with the real client, when the API server sends objects that are huge or hard to decode."""

import asyncio

import pytest

from roundhouse.kube import client as client_module
from roundhouse.kube import kinds, paging
from roundhouse.kube.client import Client
from roundhouse.kube.decoding import decode_json
from roundhouse.kube.informer import Informer
from roundhouse.scheduler.nodes import slim_pod

PLACEHOLDER = b'"PLACEHOLDER"'
ODD_VALUES = {
    "6 MB": b'"%b"' % (rb"\u003c" * 1_000_000),
    "deep nesting": b'{"a":' * 9000 + b"1" + b"}" * 9000,
    "invalid UTF-8": b'"\xc3\x28"',
    "half a surrogate pair": rb'"\ud83d"',
    "a number out of range": b"[1e999, %b]" % (b"9" * 5000),
}


@pytest.fixture
async def informer(server, tmp_path):
    """An informer of all pods, as the operator has once a pool exists."""
    server.write_kubeconfig(tmp_path / "kubeconfig")
    client = await Client.connect(str(tmp_path / "kubeconfig"))
    yield Informer(client, kinds.POD, keep=slim_pod)
    await client.close()


@pytest.fixture
async def until(informer):
    """Return a function that runs the informer until it holds the pods of the given names."""
    running = []

    async def wait(*names):
        if not running:
            running.append(asyncio.create_task(informer.run()))
        async with asyncio.timeout(60):
            while {pod["metadata"]["name"] for pod in informer} != set(names):
                assert not running[0].done(), running[0].exception()
                await asyncio.sleep(0.01)

    yield wait
    running[0].cancel()
    await asyncio.wait(running)


def create_pod(server, name, **spec):
    metadata = {"name": name, "namespace": "default"}
    return server.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def verbs(server):
    return [request.verb for request in server.requests]


@pytest.mark.parametrize("value", ODD_VALUES)
async def test_an_odd_pod_is_listed_and_watched_like_any_other(server, until, caplog, value):
    server.substitutions[PLACEHOLDER] = ODD_VALUES[value]
    listed = create_pod(server, "listed", odd="PLACEHOLDER")
    await until("listed")
    create_pod(server, "watched", odd="PLACEHOLDER")
    server.delete(listed, 0)
    create_pod(server, "plain")
    await until("watched", "plain")
    assert (verbs(server), caplog.messages) == (["list", "watch"], [])


async def test_lines_that_are_no_events_are_skipped(server, until):
    lines = [
        b"",
        b" \r",
        b"null",
        b"[]",
        b"{}",
        b'{"type": [], "object": 1}',
        b'{"type": "ADDED", "object": {}}',
    ]
    server.substitutions[b'{"type": "ADDED"'] = b"\n".join([*lines, b'{"type": "ADDED"'])
    create_pod(server, "listed")
    await until("listed")
    create_pod(server, "watched")
    await until("listed", "watched")
    assert verbs(server) == ["list", "watch"]


@pytest.mark.parametrize("start", [b'\xff{"type": "ADDED"', b'{"type": "ERROR", "object": null}\n'])
async def test_a_new_list_finds_the_change_that_a_garbled_line_hid(server, until, caplog, start):
    server.substitutions[b'{"type": "ADDED"'] = start
    create_pod(server, "listed")
    await until("listed")
    create_pod(server, "hidden")
    await until("listed", "hidden")
    assert [record.levelname for record in caplog.records] == ["WARNING"]


async def test_a_list_of_huge_pods_is_read_in_small_pages(server, until, monkeypatch):
    def decode_and_measure(data):
        sizes.append(len(data))
        return decode_json(data)

    sizes = []
    monkeypatch.setattr(client_module, "decode_json", decode_and_measure)
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", 50_000)
    paddings = [20_000] * 10 + [60_000] + [0] * 100
    for number, padding in enumerate(paddings):
        create_pod(server, f"pod-{number}", padding="x" * padding)
    await until(*(f"pod-{number}" for number in range(len(paddings))))

    # Only the pod that is larger than a page exceeds the limit, on a page of its own.
    assert [size // 1000 for size in sizes if size > 50_000] == [60]
    assert verbs(server).count("list") < 30  # the pages grow again after the large pods
