"""The console in Chromium, with the real operator swapping two models on one device."""

from playwright.async_api import expect

from hack import cluster
from tests.support.cluster.namespace import SMOL
from tests.support.gateway.browser import chromium, console_at


async def test_console(space, one_device_pool, admin_key, tmp_path):
    first, second, broken = (f"{name}@{space.name}" for name in ("first", "second", "broken"))
    space.apply("broken", **SMOL | {"model": "pvc://models/absent.gguf"})
    for name in ("first", "second"):
        space.serve(name, pool={"name": one_device_pool})
    reason = space.wait_for("broken", "Degraded", True)["reason"]

    async with chromium() as browser, console_at(browser, cluster.GATEWAY_URL, admin_key) as console:
        await expect(console.card(broken).locator(".note.bad")).to_contain_text(reason)
        await expect(console.members(one_device_pool, "Holding")).to_have_text([first])
        await console.configure(Temperature=0, Most_tokens=16)
        await console.compare(first, second)
        answers = await console.ask("What is the capital of France?")
        assert ["Wake" in await answer.figures() for answer in answers] == [False, True]
        for answer in answers:
            await expect(answer.text).to_contain_text("Paris")
        await expect(console.members(one_device_pool, "Holding")).to_have_text([second])
        await console.page.screenshot(path=tmp_path / "cluster.png")

        for verb, outcome in (("Load", "Loaded in"), ("Ping", "Answered in"), ("Unload", "Unloaded")):
            await console.button(f"{verb} {first}").click()
            await expect(console.card(first).get_by_role("status")).to_contain_text(outcome)
        await expect(console.members(one_device_pool, "Not loaded")).to_have_text([first, second])
