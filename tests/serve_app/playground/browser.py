"""The playground in headless Chromium, against the real API."""

import json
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
    assert all(each.startswith((url, "data:")) for each in urls)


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
    await box(page).fill(text)
    await page.keyboard.press("Enter")


def box(page):
    return page.get_by_label("Prompt", exact=True)


def replies(page):
    return page.locator(".reply .text")


async def answered(page, text):
    """Says that, and waits for the end of its reply."""
    count = await page.locator(".turn").count()
    await say(page, text)
    await expect(page.locator(".turn")).to_have_count(count + 1)
    await idle(page)


async def attach(page, name, media_type, data):
    count = await page.locator("#attached button").count()
    await page.locator("#files").set_input_files({"name": name, "mimeType": media_type, "buffer": data})
    await expect(page.locator("#attached button")).to_have_count(count + 1)


async def hang(page, wanted):
    """Chats with that in their bodies get no answer."""
    await page.route(
        "**/chat/completions", lambda route: None if wanted in route.request.post_data else route.fallback()
    )


def bodies_of(page):
    """A list that gets the body of each request for a reply."""
    bodies = []

    def note(request):
        if request.method == "POST" and (body := json.loads(request.post_data)).get("stream"):
            bodies.append(body)

    page.on("request", note)
    return bodies


async def curl_command(page):
    await button(page, "Copy as curl").click()
    await expect(page.get_by_label("Command")).to_be_visible()
    command = await page.get_by_label("Command").text_content()
    await button(page, "Close").click()
    return command


async def curl_body(page):
    return json.loads((await curl_command(page)).partition("<<'JSON'")[2].removesuffix("JSON\n"))
