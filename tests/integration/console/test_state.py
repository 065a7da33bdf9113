"""Keys, endpoints and pools in the console."""

import re

import pytest
from playwright.async_api import expect

from tests.support.gateway.cluster import AVAILABLE, TOKEN
from tests.support.gateway.objects import condition, key_secret
from tests.support.gateway.process import KEY, running_gateway, until

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_key_sees_only_its_own_and_loses_that_when_revoked(scene, visit):
    scene.api.put("secrets", secret := key_secret("brief", key="brief-key", namespaces="team"))
    scene.add("private", "lab", pool="shared")
    scene.serve("private")
    scene.add("secluded", "lab", pool="theirs")
    scene.add("ours", pool="shared")
    scene.wait("ours", "waiting for private@lab to finish running requests and stop")
    console = await visit(None)
    page = console.page
    for key, refusal in (("wrong", "not valid"), ("“key”", "one line of ASCII")):
        await console.sign_in(key)
        await expect(page.get_by_role("alert").filter(has_text=refusal)).to_be_visible()

    await console.sign_in("  brief-key ")
    await expect(console.card("Pool shared")).to_contain_text("waiting for another model to finish")
    assert not re.search("private|secluded|theirs", await page.content())
    await expect(console.card("ours@team").get_by_role("button")).to_have_text(["Chat", "Ping"])
    kept = await page.evaluate("[Object.values(sessionStorage), localStorage.length, document.cookie]")
    assert (kept, page.url) == ([["brief-key"], 0, ""], f"{scene.gateway.url}/")
    await page.reload()
    await expect(page.get_by_text("Key: brief")).to_be_visible()

    scene.api.delete("secrets", secret)
    await expect(page.get_by_text("The API key is not valid.")).to_be_visible()
    assert "ours@team" not in await page.content()
    assert await page.evaluate("sessionStorage.length") == 0

    await console.sign_in(KEY)
    await expect(console.members("shared", "Holding")).to_have_text(["private@lab"])
    await console.button("Sign out").click()
    await expect(page.get_by_label("API key")).to_be_focused()
    assert await page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize(("owner", "aliases"), [("free", []), ("promoted", ["free"])])
async def test_open_models_need_no_key(scene, visit, owner, aliases):
    scene.add(owner, "lab", aliases=aliases)
    scene.add("private", "lab")
    for name in (owner, "private"):
        scene.serve(name)
    console = await visit(None)
    await console.button("Use the open models without a key").click()
    await expect(console.card(f"{owner}@lab")).to_contain_text("Ready")
    assert "private" not in await console.page.content()
    await console.configure(Temperature=0, Most_tokens=12)
    [answer] = await console.ask("What is the capital of France?")
    await expect(answer.text).to_contain_text("Paris")


async def test_state_and_diagnoses_follow_the_cluster(scene, visit):
    console = await visit()
    await expect(console.page.get_by_text("There is no endpoint")).to_be_visible()
    await expect(console.button("Send")).to_be_disabled()
    for name in ("big", "small"):
        scene.add(name, pool="gpus")
    scene.add("stray", pool="absent")
    scene.fail("stray", "PoolNotFound", "no AcceleratorPool is named absent")
    scene.serve("small")
    await expect(console.members("gpus", "Holding")).to_have_text(["small@team"])
    await expect(console.members("gpus", "Not loaded")).to_have_text(["big@team"])
    await expect(console.card("Pool absent")).to_have_count(0)
    await console.button("Ping big@team").focus()

    scene.suspend("small")
    await expect(console.members("gpus", "On standby")).to_have_text(["small@team"])
    await expect(console.members("gpus", "Holding")).to_have_count(0)
    for verb in ("Load", "Unload"):
        await expect(console.button(f"{verb} small@team")).to_be_enabled()
    scene.wait("small", "waiting for room on its device")
    await expect(console.members("gpus", "Waiting")).to_contain_text(["small@team"])
    await expect(console.members("gpus", "On standby")).to_have_text(["small@team"])
    scene.serve("small")

    scene.add("above")
    scene.drain("small")
    scene.wait("big", "waiting for small@team to finish running requests and stop")
    await expect(console.members("gpus", "Waiting")).to_have_text(["big@team"])
    await expect(console.members("gpus", "Leaving")).to_have_text(["small@team"])
    await expect(console.members("gpus", "Holding")).to_have_count(0)

    words = 'exit code 1: <b>bold</b> &amp; <img src="x">'
    scene.fail("big", "EngineCrashed", words)
    await expect(console.card("big@team").locator(".note.bad")).to_have_text(f"EngineCrashed: {words}")
    scene.serve("big")
    await expect(console.card("big@team").locator(".note")).to_be_hidden()
    scene.report("big", "Ready", AVAILABLE, condition("Degraded", "True", "RolledBack", "a bad edit"))
    await expect(console.card("big@team").locator(".note.bad")).to_contain_text("RolledBack")
    await expect(console.page.get_by_text("1 of 4 loaded · 2 problems")).to_be_visible()
    await expect(console.button("Ping big@team")).to_be_focused()

    await console.page.get_by_role("searchbox").fill("FAILED team")
    await expect(console.page.locator(".endpoint h3")).to_have_text(["stray@team"])

    await console.page.context.set_offline(True)
    await expect(console.page.get_by_role("alert")).to_contain_text("cannot be reached")
    await console.page.context.set_offline(False)
    await expect(console.page.get_by_role("alert")).to_be_empty()


async def test_ping_load_and_unload(scene, visit, faulty):
    scene.add("smol")
    scene.add("broken")
    scene.fail("broken", "HostOutOfMemory", "raise resources.limits.memory")
    scene.add("vectors", task="embed")
    scene.serve("vectors", faulty.port)
    console = await visit()

    async def press(verb, name):
        await console.button(f"{verb} {name}@team").click()
        return console.card(f"{name}@team").get_by_role("status")

    async def is_asked_to_unload():
        secret = {"Authorization": f"Bearer {TOKEN}"}
        async with scene.gateway.http() as http:
            return '"unload":true' in (await http.get(f"{scene.gateway.ops_url}/usage", headers=secret)).text

    await expect(await press("Ping", "broken")).to_contain_text("raise resources.limits.memory")
    await expect(await press("Ping", "vectors")).to_contain_text("Answered in")
    assert [call.request.path for call in faulty.calls] == ["/v1/embeddings"]
    await expect(console.picker("Model").get_by_role("option")).to_have_text(["broken", "smol"])
    await expect(await press("Ping", "smol")).to_contain_text("did not wake it")

    outcome = await press("Load", "smol")
    await expect(console.card("smol@team")).to_contain_text("1 waiting")
    scene.serve("smol")
    await expect(outcome).to_contain_text("Loaded in")
    await expect(console.button("Load smol@team")).to_be_disabled()

    before = await scene.gateway.metric("tokens_total", model="smol@team", kind="completion")
    await expect(await press("Ping", "smol")).to_contain_text("Answered in")
    await scene.gateway.metric_reaches(before + 1, "tokens_total", model="smol@team", kind="completion")

    await press("Unload", "smol")
    await until(is_asked_to_unload)
    scene.sleep("smol", "it was unloaded")
    await expect(outcome).to_contain_text("Unloaded")
    await expect(console.card("smol@team")).to_contain_text("it was unloaded")


async def test_a_routes_file_without_keys(visit, llamacpp, tmp_path):
    routes = tmp_path / "routes.yaml"
    routes.write_text(f'routes: [{{name: smol, engine: llamacpp, backends: ["{llamacpp.base_url}"]}}]')
    with running_gateway(tmp_path, "--routes", routes, "--no-auth") as gateway:
        console = await visit(None, gateway.url)
        await expect(console.card("smol@default").get_by_role("button")).to_have_text(["Chat", "Ping"])
        await console.configure(Most_tokens=4)
        [answer] = await console.ask("Tell me a story.")
        assert (await answer.figures()).keys() == {"First token", "Tokens/s", "Tokens"}
        await expect(answer.root).to_contain_text("Cut off at the token limit.")
