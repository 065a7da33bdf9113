import asyncio

import pytest

from roundhouse.controller.background import BackgroundTasks


async def fail():
    raise ValueError("broken on purpose")


async def test_only_the_failure_of_an_essential_task_ends_the_others(caplog):
    background = BackgroundTasks()
    running = asyncio.create_task(background.run())
    bystander = background.start(asyncio.Event().wait())
    cancelled = background.start_essential(asyncio.Event().wait())
    await asyncio.wait([background.start(fail())])
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert caplog.messages == ["a background task failed"]
    assert not running.done()
    assert not bystander.cancelling()

    background.start_essential(fail())
    with pytest.raises(ValueError, match="broken on purpose"):
        await running
    assert bystander.cancelled()
