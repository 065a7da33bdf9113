"""The informer when lists, a foreign watch's events and the responses to writes arrive in any order."""

import asyncio

import pytest

from roundhouse.kube import kinds
from roundhouse.kube.informer import ALL_NAMESPACES, Informer


class SlowLists:
    """A client whose lists return when the test says so, with what the test says."""

    def __init__(self):
        self.pages = asyncio.Queue()

    async def call(self, method, path, **_):
        return await self.pages.get()


class Harness:
    def __init__(self):
        self._client = SlowLists()
        self.changes = []
        self.informer = Informer(
            self._client, kinds.ENDPOINT, on_change=lambda *pair: self.changes.append(pair)
        )

    async def relist(self, version, items, meanwhile=lambda: None):
        listing = asyncio.create_task(self.informer.relist(ALL_NAMESPACES))
        await asyncio.sleep(0)
        meanwhile()
        self._client.pages.put_nowait({"metadata": {"resourceVersion": str(version)}, "items": items})
        await listing

    def event(self, item, deleted=False):
        self.informer.apply_event(item, deleted=deleted)

    @property
    def versions(self):
        return {each["metadata"]["name"]: int(each["metadata"]["resourceVersion"]) for each in self.informer}


def item(name, version, uid="first"):
    return {"metadata": {"namespace": "team", "name": name, "uid": uid, "resourceVersion": str(version)}}


@pytest.fixture
async def harness():
    harness = Harness()
    await harness.relist(10, [item("a", 5), item("b", 6)])
    harness.changes.clear()
    return harness


async def test_a_list_finds_a_deletion_and_a_late_event_does_not_undo_it(harness):
    await harness.relist(20, [item("b", 6)])
    harness.event(item("a", 15))
    assert harness.versions == {"b": 6}
    assert len(harness.changes) == 1


async def test_what_overtakes_a_list_is_kept(harness):
    def meanwhile():
        harness.event(item("a", 21), deleted=True)
        harness.informer.store_written(item("b", 22))
        harness.event(item("new", 23))

    await harness.relist(20, [item("a", 5), item("b", 6)], meanwhile)
    assert harness.versions == {"b": 22, "new": 23}
    assert len(harness.changes) == 3


async def test_a_list_wins_over_older_events_that_arrive_meanwhile(harness):
    await harness.relist(20, [item("b", 19)], lambda: [harness.event(item(name, 15)) for name in "ab"])
    assert harness.versions == {"b": 19}


async def test_a_write_is_stored_although_a_later_event_of_another_object_came_first(harness):
    harness.event(item("b", 12))
    harness.informer.store_written(item("a", 11))
    assert harness.versions == {"a": 11, "b": 12}


async def test_a_late_response_to_a_write_does_not_bring_a_deleted_object_back(harness):
    harness.event(item("a", 12), deleted=True)
    harness.informer.store_written(item("a", 11))
    assert harness.versions == {"b": 6}


async def test_late_events_of_an_earlier_object_leave_its_successor_alone(harness):
    harness.event(item("a", 13, uid="second"))
    harness.event(item("a", 11))
    harness.event(item("a", 12), deleted=True)
    harness.informer.forget(item("a", 11))
    assert harness.versions == {"a": 13, "b": 6}


async def test_versions_may_go_backwards_after_a_restore(harness):
    await harness.relist(4, [item("a", 3)])
    harness.event(item("new", 5))
    assert harness.versions == {"a": 3, "new": 5}
