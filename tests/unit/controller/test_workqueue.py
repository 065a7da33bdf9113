import asyncio

import pytest

from roundhouse.controller.workqueue import WorkQueue
from tests.support.kube.virtual_time import VirtualTime


@pytest.fixture
def time():
    with VirtualTime() as time:
        yield time


async def seconds_until_taken(queue):
    started_at = asyncio.get_running_loop().time()
    await queue.take()
    return asyncio.get_running_loop().time() - started_at


async def test_the_queue_merges_serialises_and_retries():
    queue = WorkQueue()
    for key in "aab":
        queue.add(key)
    assert [await queue.take(), await queue.take(), len(queue)] == ["a", "b", 0]
    queue.add("a")
    queue.add("c")
    assert await queue.take() == "c"  # not "a", which is still being worked on
    queue.done("a", retry=False)
    assert await queue.take() == "a"
    queue.done("a", retry=True)
    assert len(queue) == 0
    assert await asyncio.wait_for(queue.take(), 10) == "a"


def test_retries_back_off_up_to_a_limit_until_a_success(time):
    async def delay_after_failure(queue):
        queue.done("a", retry=True)
        return await seconds_until_taken(queue)

    queue = WorkQueue()
    queue.add("a")
    time.run(queue.take())
    assert [time.run(delay_after_failure(queue)) for _ in range(8)] == [0.25, 0.5, 1, 2, 4, 8, 15, 15]
    queue.done("a", retry=False)
    queue.add("a")
    time.run(queue.take())
    assert time.run(delay_after_failure(queue)) == 0.25


def test_a_requeue_replaces_or_cancels_the_one_before(time):
    async def requeue():
        queue.add_at("later", time.timestamp() + 5)
        queue.add_at("later", time.timestamp() + 60)
        queue.add_at("never", time.timestamp() + 5)
        queue.add_at("never", None)

    queue = WorkQueue()
    time.run(requeue())
    assert time.run(seconds_until_taken(queue)) == pytest.approx(60, abs=0.1)
    assert len(queue) == 0
