"""A reload keeps everything, and brings back nothing that was cleared."""

import base64
import json

import numpy as np
from PIL import Image
from playwright.async_api import expect

from gemma_engine import Engine
from tests.fake_engine import EOS, FakeEngine
from tests.pictures import blobs, data_url, saved
from tests.serve_app.playground.browser import (
    answered,
    attach,
    bodies_of,
    box,
    button,
    needs_chromium,
    playground,
    replies,
)

pytestmark = needs_chromium


def photo(seed):
    """Noise, of about 4 MB."""
    return saved(
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(1100, 1300, 3), dtype=np.uint8))
    )


async def clear(page, answer):
    page.once("dialog", lambda dialog: getattr(dialog, answer)())
    await button(page, "Clear").click()


async def test_photos_drafts_and_settings_outlive_a_reload(seeing_model):
    engine = Engine.load(seeing_model("gemma-27b-like"), max_batch=2)
    async with playground(engine) as page:
        await page.get_by_label("Max tokens").fill("2")
        await attach(page, "sent.png", "image/png", photo(0))
        for text in ("What is this?", "One\n" * 9, "The newest"):
            await answered(page, text)
        await page.get_by_label("Show words only").check()
        await page.get_by_label("Lens", exact=True).select_option("off")
        await page.get_by_label("Completion").check()
        await box(page).fill("Once upon")
        await page.get_by_label("Chat").check()
        await expect(box(page)).to_have_value("")
        await attach(page, "unsent.png", "image/png", photo(1))
        await box(page).fill("And this")

        await page.reload()
        await expect(page.locator(".question")).to_have_count(3)
        await expect(page.locator(".reply").last).to_be_in_viewport(ratio=1)
        await expect(box(page)).to_have_value("And this")
        await expect(page.get_by_label("Show words only")).to_be_checked()
        await expect(page.get_by_label("Lens", exact=True)).to_have_value("off")
        for place, seed in ((".question", 0), ("#attached", 1)):
            kept = await page.locator(f"{place} img").get_attribute("src")
            assert base64.b64decode(kept.partition(",")[2]) == photo(seed)

        await clear(page, "dismiss")
        await expect(page.locator(".question")).to_have_count(3)
        await clear(page, "accept")
        await page.reload()
        await expect(box(page)).to_have_value("And this")
        await expect(page.locator(".question")).to_have_count(0)
        assert await page.evaluate("Object.keys(history.state).length") == 1
        await page.get_by_label("Completion").check()
        await expect(box(page)).to_have_value("Once upon")


async def test_a_file_that_the_browser_has_lost_is_not_left_out_in_silence():
    async with playground(FakeEngine()) as page:
        bodies = bodies_of(page)
        await attach(page, "memo.pdf", "application/pdf", b"%PDF")
        await page.evaluate("history.replaceState(null, '')")
        await page.reload()
        await answered(page, "Sum it up.")
        await expect(page.get_by_role("alert")).to_contain_text("did not keep an attachment (memo.pdf)")
        assert not bodies


async def test_a_tab_that_was_saved_in_the_first_format_opens_whole():
    calls = [
        {"id": id, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for id in "ab"
    ]
    settings = {"model": "fake", "seed": 1, "max_tokens": 96, "messages": []}

    def turn(message, **reply):
        plain = {"text": "", "thinking": "", "calls": [], "tokens": 5, "ending": "stop", "fields": {}} | reply
        return {"message": message, "settings": settings} | ({"plain": plain} if reply else {})

    def result(id, content):
        return {"role": "tool", "tool_call_id": id, "content": content}

    chat = [
        turn({"role": "user", "content": "Cold?"}, calls=calls, ending="tool_calls"),
        turn(result("a", "snow")),
        turn(result("b", "ice"), text="Yes."),
    ]
    state = {
        "conversations": {"chat": chat, "completion": []},
        "pins": ["a"],
        "edits": [],
        "forms": {"prompt": "Thanks", "workspace": "", "chat": True, "completion": False, "max_tokens": "7"},
        "images": [data_url(blobs(0, 40, 30))],
        "model": "fake",
    }
    engine = FakeEngine(context=1024)
    engine.say("Fine.", EOS)
    async with playground(engine) as page:
        url, bodies = page.url, bodies_of(page)
        await page.goto(f"{url}health")
        await page.evaluate(
            "text => (sessionStorage.clear(), sessionStorage.setItem('gemma-serve playground 1', text))",
            json.dumps(state),
        )
        await page.goto(url)
        await expect(page.locator("#pins button")).to_have_text(["a"])
        await page.get_by_label("Remove image 1").click()
        await button(page, "Send").click()
        await expect(replies(page)).to_have_text(["", "Yes.", "Fine."])
        assert [each["content"] for each in bodies[-1]["messages"]] == [
            "Cold?",
            "",
            "snow",
            "ice",
            "Yes.",
            "Thanks",
        ]
        assert bodies[-1]["max_tokens"] == 7
