"""The informer when lists, events and the responses to writes arrive in any order, and in any shape."""

import asyncio

import pytest
from hypothesis import given, settings

from roundhouse.kube import kinds
from roundhouse.kube.informer import ALL_NAMESPACES, Informer
from tests.support.kube.shapes import odd_objects


class SlowLists:
    """A client whose lists return when the test says so, with what the test says."""

    def __init__(self):
        self.pages = asyncio.Queue()

    async def call(self, method, path, **_):
        return await self.pages.get()


class Harness:
    def __init__(self, **options):
        self._client = SlowLists()
        self.changes = []
        options = {"on_change": lambda *pair: self.changes.append(pair)} | options
        self.informer = Informer(self._client, kinds.ENDPOINT, **options)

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


async def test_a_callback_that_fails_for_one_object_still_gets_the_others(caplog):
    def on_change(before, after):
        name = (after or before)["metadata"]["name"]
        if name == "bad":
            raise ValueError("broken on purpose")
        delivered.append(name)

    delivered = []
    harness = Harness(on_change=on_change)
    await harness.relist(10, [item("bad", 5), item("a", 6)])
    harness.event(item("bad", 11), deleted=True)
    harness.event(item("b", 12))
    assert (delivered, harness.versions) == (["a", "b"], {"a": 6, "b": 12})
    assert harness.informer.synced.is_set()
    assert caplog.messages == ["cannot handle a change of InferenceEndpoint team/bad"] * 2


async def test_an_object_that_cannot_be_cut_down_is_absent_until_it_can(caplog):
    harness = Harness(keep=lambda each: each | {"size": int(each.get("size", 0))})
    await harness.relist(10, [item("a", 5) | {"size": "large"}, item("b", 6)])
    assert harness.versions == {"b": 6}
    assert "ignoring InferenceEndpoint team/a, which cannot be read: ValueError" in caplog.text
    harness.event(item("a", 11))
    harness.event(item("b", 12) | {"size": None})
    assert harness.versions == {"a": 11}


@settings(max_examples=60)
@given(odd_objects, odd_objects)
async def test_objects_of_any_shape_leave_their_neighbours_alone(listed, watched):
    harness = Harness()
    await harness.relist(10, [item("a", 5), listed, None, item("b", 6)])
    harness.event(watched)
    harness.event(watched, deleted=True)
    harness.event(item("c", 11))
    assert harness.versions.items() >= {"a": 5, "b": 6, "c": 11}.items()
