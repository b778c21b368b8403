"""The playground in headless Chromium, against the real API."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.fake_engine import fake_dispatcher
from tests.serve_app.api.client import serving

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY = "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=30_000)


@asynccontextmanager
async def browser_page(*host_rules):
    rules = f"--host-resolver-rules={', '.join([*host_rules, LOOPBACK_ONLY])}"
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, rules])
        yield await browser.new_page()
        await browser.close()


@asynccontextmanager
async def opened(url):
    """The page. It may raise no error, and load nothing from elsewhere."""
    errors, urls = [], []
    async with browser_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        await page.goto(url)
        yield page
    assert not errors
    assert all(each.startswith(url) for each in urls)


@asynccontextmanager
async def playground(engine, **settings):
    async with (
        fake_dispatcher(engine) as (dispatcher, _),
        serving(dispatcher, **settings) as api,
        opened(api.url) as page,
    ):
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def idle(page):
    await expect(button(page, "Stop")).to_be_disabled()


async def say(page, text):
    await page.get_by_label("Prompt", exact=True).fill(text)
    await page.keyboard.press("Enter")
