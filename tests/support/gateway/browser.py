"""Drives the console in Chromium through Playwright, as a user would."""

import re
import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from hack.tools import install_debian
from tests.support.gateway.process import PATIENCE_SECONDS

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@asynccontextmanager
async def chromium():
    install_debian({"chromium": "chromium"})
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
        async with await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ) as browser:
            yield browser


@asynccontextmanager
async def console_at(browser, url, key=None, **options):
    """Open the console, and sign in if there is a key.

    The test fails if a script fails, breaks the page's security policy or calls another address.
    """
    faults = []
    async with await browser.new_context(**DESKTOP | options) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        page = await context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        await page.goto(url)
        console = Console(page)
        if key:
            await console.sign_in(key)
            await expect(console.button("Sign out")).to_be_visible()
        yield console
    assert not faults


class Console:
    def __init__(self, page):
        self.page = page
        self.message = page.get_by_role("textbox", name="Message")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def card(self, full_name):
        return self.page.get_by_role("listitem", name=full_name, exact=True)

    def members(self, pool, role):
        return self.card(f"Pool {pool}").get_by_role("list", name=role).locator(".member")

    def picker(self, what, side="First"):
        return self.page.get_by_role("group", name=f"{side} model").get_by_role("combobox", name=what)

    async def sign_in(self, key):
        await self.page.get_by_label("API key").fill(key)
        await self.page.keyboard.press("Enter")

    async def configure(self, **settings):
        await self.button("Settings").click()
        for label, value in settings.items():
            await self.page.get_by_label(label.replace("_", " ")).fill(str(value))
        await self.button("Settings").click()

    async def compare(self, first, second):
        await self.page.get_by_label("Side by side").check()
        await self.picker("Model").select_option(first)
        await self.picker("Model", "Second").select_option(second)

    async def ask(self, question):
        """Send a question, and return the answers as soon as they have begun."""
        turns = self.page.locator(".turn")
        await expect(self.button("Send")).to_be_visible()
        turn = turns.nth(await turns.count())
        await self.message.fill(question)
        await self.message.press("Enter")
        await expect(turn).to_be_visible()
        return [Answer(each) for each in await turn.get_by_role("article").all()]


class Answer:
    def __init__(self, root):
        self.root = root
        self.text = root.locator("[data-part=text]")

    async def figures(self):
        """Wait for the answer to end, and return the figures that are shown under it, by label."""
        await expect(self.root).to_have_attribute("aria-busy", "false")
        labels, values = [await self.root.locator(f"{tag}:visible").all_inner_texts() for tag in ("dt", "dd")]
        return dict(zip(labels, values, strict=True))


def seconds(figure):
    """Parse a duration as the console shows it, such as "1.5 s"."""
    number, unit = re.fullmatch(r"([\d.]+) (ms|s|min)", figure).groups()
    return float(number) * {"ms": 0.001, "s": 1, "min": 60}[unit]
