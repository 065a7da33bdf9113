"""The console's chat with real llama.cpp. A scripted engine gives what a model will not say on cue."""

import asyncio
import json
import time

import pytest
from playwright.async_api import expect

from tests.support.engines.scripted_engine import DONE, token
from tests.support.gateway.browser import seconds
from tests.support.gateway.process import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

FRANCE = "What is the capital of France?"


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


async def test_an_answer_has_the_engines_own_count(scene, visit, llamacpp):
    scene.add("smol")
    scene.serve("smol")
    console = await visit()
    await console.configure(Temperature=0, Most_tokens=40)
    [answer] = await console.ask(FRANCE)
    figures = await answer.figures()
    request = {"messages": [{"role": "user", "content": FRANCE}], "temperature": 0, "max_tokens": 40}
    direct = (await llamacpp.post("/v1/chat/completions", json=request)).json()
    assert await answer.text.text_content() == direct["choices"][0]["message"]["content"]
    assert figures.pop("Tokens") == str(direct["usage"]["completion_tokens"])
    assert float(figures.pop("Tokens/s")) > 0
    assert seconds(figures.pop("First token")) > 0
    assert not figures


async def test_stop_ends_the_engines_work_and_keeps_the_text(scene, visit, llamacpp):
    async def is_idle():
        await asyncio.sleep(1.5)  # llama.cpp looks for a closed connection after a second without news
        return not any(slot["is_processing"] for slot in (await llamacpp.get("/slots")).json())

    async def without_end(route):
        await route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    scene.add("endless")
    scene.serve("endless")
    console = await visit()
    await console.page.route("**/v1/chat/completions", without_end)
    [answer] = await console.ask("Tell me a long story.")
    await console.page.wait_for_function(
        "text => text.textContent.length > 30", arg=await answer.text.element_handle()
    )
    await console.button("Stop").click()
    assert (await answer.figures())["Tokens/s"].startswith("≈")
    await expect(answer.root).to_contain_text("Stopped.")
    await expect(answer.text).not_to_be_empty()
    await expect(console.button("Send")).to_be_focused()
    await scene.gateway.metric_reaches(1, "requests_total", model="endless@team", code="499")
    await until(is_idle)


async def test_models_that_share_a_device_take_turns_and_the_wake_is_apart(scene, visit):
    for name in ("asleep", "loaded"):
        scene.add(name, pool="gpus")
    scene.serve("loaded")
    console = await visit()
    await console.configure(Temperature=0, Most_tokens=12)
    await console.compare("asleep@team", "loaded@team")
    asleep, loaded = await console.ask(FRANCE)
    await expect(asleep.root).to_contain_text("Waking")
    assert await loaded.root.get_attribute("aria-busy") == "false"
    await scene.holds("asleep")
    held_at = time.monotonic()
    await expect(
        console.page.get_by_text("In turn: they share the devices of the pool gpus.")
    ).to_be_visible()
    scene.wait("asleep", "waiting for loaded@team to finish running requests and stop")
    await expect(asleep.root).to_contain_text("WaitingForDevices: waiting for loaded@team")
    await asyncio.sleep(11)  # past the first keep-alive comment

    scene.sleep("loaded")
    scene.serve("asleep")
    held = time.monotonic() - held_at
    figures = await asleep.figures()
    since_release = time.monotonic() - held_at - held
    assert seconds(figures["Wake"]) >= held - 0.1
    assert seconds(figures["First token"]) <= since_release + 0.1
    assert "Wake" not in await loaded.figures()
    for answer in (asleep, loaded):
        await expect(answer.text).to_contain_text("Paris")

    await expect(console.members("gpus", "Holding")).to_have_text(["asleep@team"])
    _, displaced = await console.ask("And of Italy?")
    await expect(displaced.root).to_contain_text("Waking")
    await scene.holds("loaded")
    await console.page.keyboard.press("Escape")
    assert await displaced.figures() == {}
    await scene.holds("loaded", 0)


async def test_models_on_their_own_devices_answer_at_once_each_with_its_own_history(scene, visit, faulty):
    async def only_together(call):
        await until(lambda: len(faulty.calls) % 2 == 0)
        await call.send(token(f"I am {call.json['model']}.", "stop"), DONE)

    faulty.script = only_together
    for name in ("left", "right"):
        scene.add(name, pool="gpus")
        scene.serve(name, faulty.port, served=name)
    console = await visit()
    await console.configure(System_prompt="Be brief.")
    await console.compare("left@team", "right@team")
    for question in ("Who?", "Sure?"):
        for answer in await console.ask(question):
            await answer.figures()
    heard = {call.json["model"]: [each["content"] for each in call.json["messages"]] for call in faulty.calls}
    assert heard == {name: ["Be brief.", "Who?", f"I am {name}.", "Sure?"] for name in ("left", "right")}

    await console.button("New chat").click()
    for answer in await console.ask("Anew"):
        await answer.figures()
    assert len(faulty.calls[-1].json["messages"]) == 2


async def test_the_engine_switcher_keeps_the_weights_and_adapters_are_models(scene, visit, faulty):
    scene.add("a-smol")
    scene.add("b-other", engine="vllm", model="org/other")
    scene.add("c-smol", engine="vllm", adapters=[{"name": "poet"}])
    scene.serve("a-smol")
    scene.serve("b-other", faulty.port)
    scene.serve("c-smol", faulty.port, adapters={"poet": {"model": "poet"}})
    console = await visit()
    await expect(console.picker("Model")).to_have_value("a-smol@team")
    await console.picker("Engine").select_option("vllm")
    await expect(console.picker("Model")).to_have_value("c-smol@team")
    await console.picker("Model").select_option(label="poet (adapter of c-smol)")
    [answer] = await console.ask("Hello")
    await expect(answer.text).to_have_text("Hello there")
    assert faulty.calls[0].json["model"] == "poet"
    await console.button("Chat a-smol@team").click()
    await expect(console.picker("Engine")).to_have_value("llamacpp")


async def test_output_stays_text_and_faults_are_told(scene, visit, faulty):
    markup = '<h1>Title</h1>\n  <img src="x"> &lt; [link](/) 日本語 <script>1</script>'

    async def three_tokens_an_event(call):
        await call.send(event(choices=[{"delta": {"reasoning_content": "<i>Hm</i>"}}]))
        await asyncio.sleep(0.1)
        await call.send(token(markup, "stop"), event(choices=[], usage={"completion_tokens": 6}), DONE)

    async def breaks_off(call):
        await call.send(token("Half"))

    scene.add("odd")
    scene.serve("odd", faulty.port)
    console = await visit()
    faulty.script = three_tokens_an_event
    [answer] = await console.ask(markup)
    assert (await answer.figures())["Tokens"] == "6"
    assert await answer.text.text_content() == markup
    await expect(answer.root.get_by_role("group")).to_contain_text("<i>Hm</i>")
    await expect(console.page.locator(".turn").locator("h1, img, a, i, script")).to_have_count(0)

    faulty.script = breaks_off
    [answer] = await console.ask("Again")
    await expect(answer.root.locator(".bad")).to_contain_text("ended before")
    await expect(answer.text).to_have_text("Half")

    scene.sleep("odd")
    scene.fail("odd", "HostOutOfMemory", "raise resources.limits.memory")
    await expect(console.card("odd@team")).to_contain_text("Failed")
    [answer] = await console.ask("Once more")
    await expect(answer.root.locator(".bad")).to_contain_text("raise resources.limits.memory")

    await console.configure(Most_tokens=0)
    await console.message.fill("Kept")
    await console.message.press("Enter")
    await expect(console.page.get_by_label("Most tokens")).to_be_focused()
    await expect(console.message).to_have_value("Kept")


async def test_the_order_of_two_answers(scene, visit, faulty):
    for name, accelerator in (("cpu-a", "cpu"), ("cpu-b", "cpu"), ("gpu", "nvidia x1")):
        scene.add(name, accelerator=accelerator)
        scene.serve(name, faulty.port)
    console = await visit()
    await console.button("Settings").click()
    for other, order, manner in (
        ("cpu-a", "As devices allow", "In turn: they run on the same engine."),
        ("cpu-b", "As devices allow", "In turn: they share the CPU of node-1."),
        ("gpu", "As devices allow", "Both at once."),
        ("gpu", "In turn", "In turn: as set."),
        ("cpu-b", "At once", "Both at once."),
    ):
        await console.compare("cpu-a@team", f"{other}@team")
        await console.page.get_by_label("Ask two models").select_option(label=order)
        for answer in await console.ask("Hello"):
            await expect(answer.text).to_have_text("Hello there")
        await expect(console.page.locator(".manner").last).to_have_text(manner)
