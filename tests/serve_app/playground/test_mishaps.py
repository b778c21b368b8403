"""Nothing typed or answered is lost, no click is, and the page says what is going on."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from gemma_engine import Engine
from gemma_engine.types import PromptProgress
from serve_app.cli import main
from tests.fake_engine import EOS, FakeEngine, fake_dispatcher, until
from tests.goldens import FOLDER
from tests.serve_app.api.client import serving
from tests.serve_app.api.families import gemma4_card
from tests.serve_app.playground.browser import button, idle, needs_chromium, opened, playground, say

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def engine(tiny_model, tiny_adapter, tmp_path_factory):
    model, lens = str(tiny_model("gemma-27b-like")), str(tmp_path_factory.mktemp("lens") / "lens")
    main(["lens", "import", str(FOLDER / "lens.pt"), "--model", model, "-o", lens])
    return Engine.load(
        model, lens=lens, max_batch=4, bf16_dots=False, adapters={"tuned": tiny_adapter("plain")}
    )


async def hang(page, wanted):
    """Requests with that in their bodies get no answer."""
    await page.route(
        "**/chat/completions", lambda route: None if wanted in route.request.post_data else route.fallback()
    )


async def test_no_words_are_lost():
    engine = FakeEngine(context=1024)
    engine.say("Fine.", EOS)
    async with playground(engine) as page:
        prompt, questions = page.get_by_label("Prompt", exact=True), page.locator(".question")
        await hang(page, "A long one")
        await say(page, "A long one")
        await expect(page.locator(".reply .hint")).to_contain_text("reading the prompt")
        await prompt.fill("and also")
        await page.keyboard.press("Escape")
        await page.unroute_all(behavior="ignoreErrors")
        await page.route("**/chat/completions", lambda route: route.abort(), times=1)
        await button(page, "Run again").click()
        await expect(page.get_by_role("alert")).to_contain_text("Check that gemma-serve is running")
        await button(page, "Run again").click()
        await expect(page.locator(".reply .text")).to_have_text("Fine.")

        await page.get_by_label("Completion").check()
        await expect(questions).to_have_count(0)
        await page.get_by_label("Chat").check()
        await page.reload()
        await expect(page.locator(".turn")).to_contain_text(["A long one"])
        await expect(page.locator(".reply .text")).to_have_text("Fine.")
        await expect(prompt).to_have_value("and also")

        await say(page, "x" * 2000)
        await expect(page.get_by_role("alert")).to_contain_text("maximum context length is 1024 tokens")
        await prompt.fill("more")
        await button(page, "Edit the question").click()
        await expect(prompt).to_have_value("x" * 2000 + "\nmore")
        for answer, left in (("dismiss", 1), ("accept", 0)):
            page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
            await button(page, "Clear").click()
            await expect(questions).to_have_count(left)


async def test_the_first_click_after_a_pasted_key_sends(monkeypatch):
    monkeypatch.setenv("GEMMA_SERVE_API_KEY", "sesame")
    async with playground(FakeEngine()) as page:
        await page.get_by_label("API key").fill("sésame")
        await page.get_by_label("Prompt", exact=True).fill("Hi")
        await expect(page.get_by_role("alert")).to_contain_text("Paste it again")
        await page.get_by_label("API key").fill("sesame\u200b")
        await button(page, "Send").click(delay=300)
        await expect(page.locator(".reply .text")).not_to_be_empty()


async def test_thinking_is_folded_and_calls_are_answered():
    engine = FakeEngine()
    engine.card = gemma4_card()
    call = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
    engine.say(
        "", *engine.card.tokenizer.encode(f"<|channel>thought\nHm.\n<channel|>{call}{call}<|tool_response>")
    )
    async with playground(engine) as page:
        await page.get_by_label("Tools").fill("{weather")
        await say(page, "Cold?")
        await expect(page.get_by_role("alert")).to_contain_text("The tools are not valid JSON")
        await page.get_by_label("Tools").fill('{"name": "weather"}')
        await page.get_by_label("Thinking").select_option("On")
        await button(page, "Send").click()
        await expect(page.locator(".reply pre")).to_have_text('weather({"city": "Oslo"})\n' * 2)
        await expect(page.get_by_text("Hm.")).to_be_hidden()
        await page.locator("summary").click()
        await expect(page.get_by_text("Hm.")).to_be_visible()
        await idle(page)
        for count, result in enumerate(("snow", "ice"), 2):
            await say(page, result)
            await expect(page.locator(".question")).to_have_count(count)
        await until(lambda: len(engine.requests) == 2)
        text = engine.card.tokenizer.decode(engine.requests[1].prompt)
        assert text.count("response:weather") == 2 and text.index("snow") < text.index("ice")


async def test_it_waits_for_the_model_and_offers_each_ones_own(engine):
    async with (
        fake_dispatcher(engine) as (first, _),
        fake_dispatcher(FakeEngine(), name="other") as (second, _),
        serving(first, second) as api,
        opened(api.url) as page,
    ):
        await page.route("**/v1/lens?*", lambda route: route.fulfill(status=503))
        await page.reload()
        await expect(page.get_by_role("status")).to_contain_text("The model is loading")
        await page.get_by_label("Max tokens").fill("3")
        await say(page, "Hi")
        await page.unroute_all(behavior="ignoreErrors")
        await expect(page.locator("#lens-facts")).to_contain_text("The Jacobian lens was fitted on 2 texts")
        await expect(page.locator("#heatmap td")).to_have_count(3 * 4)
        await expect(page.locator("#model option")).to_have_text(["fake", "tuned (adapter)", "other"])
        for name in ("tuned", "other"):
            await idle(page)
            await page.locator("#model").select_option(name)
            await say(page, "Hi")
            await expect(page.locator(".reply b").last).to_have_text(name)
        await expect(page.locator(".question")).to_have_count(3)
        await expect(page.locator("#edit-form")).to_be_hidden()


async def test_work_on_pins_and_edits_shows_and_stops(engine):
    async with playground(engine) as page:
        alert, edited = page.get_by_role("alert"), page.locator(".reply.edited")
        await page.get_by_label("Seed").fill("2")
        await page.get_by_label("Max tokens").fill("12")
        await say(page, "Hi")
        await expect(page.locator(".reply .hint")).to_contain_text("12 tokens")
        await idle(page)
        assert "bytes:" not in await page.locator("#lens").inner_text()
        await page.locator("#heatmap td", has_text="(part)").first.click()
        await expect(alert).to_contain_text("only part of a character")
        word = await page.locator("#top button").first.element_handle()

        await hang(page, '"pinned":["a"')
        for letter in "abcdefghijklmnopq":
            await page.get_by_label("Word to pin").fill(letter)
            await page.keyboard.press("Enter")
        await expect(alert).to_contain_text("There can be 16 pins")
        await expect(page.get_by_label("Word to pin")).to_have_value("q")
        await expect(page.locator(".reply .hint")).to_contain_text("reading it again")
        assert await word.evaluate("node => node.isConnected")  # through all that redrawing
        await button(page, "Stop").click()
        await idle(page)

        await page.get_by_label("Toward").fill("北京")
        await button(page, "Add edit").click()
        await expect(alert).to_contain_text("try a shorter or commoner word")
        await page.get_by_label("Toward").fill("z")
        await page.get_by_label("Strength").fill("50")
        assert await page.get_by_label("Strength").evaluate("input => input.validity.rangeOverflow")
        await page.get_by_label("Strength").fill("0.5")
        await button(page, "Add edit").dblclick()
        await expect(edited).to_be_in_viewport()
        await asyncio.sleep(0.2)
        await expect(page.locator("#edits button")).to_have_count(1)
        await button(page, "Remove steer z (0.5)").click()
        await idle(page)
        await expect(button(page, "Send")).to_be_enabled()

        await page.get_by_label("Workspace off").select_option("heavy")
        await button(page, "Stop").click()
        await page.unroute_all(behavior="ignoreErrors")
        await button(page, "Run again").click()
        await expect(edited.locator(".hint")).to_contain_text("workspace off: heavy · 12 tokens")
        await button(page, "Copy as curl").click()
        await expect(page.get_by_label("Command")).to_be_visible()
        assert (
            json.dumps({"workspace_off": "heavy"})[1:-1] in await page.get_by_label("Command").input_value()
        )


async def test_a_long_prompt_shows_how_much_is_read_and_the_time_left():
    engine = FakeEngine(context=1024)
    engine.say("Fine.", EOS)
    engine.steps_left = 0
    async with playground(engine) as page:
        await say(page, "A long one")
        await until(lambda: engine.running)
        (id,) = engine.running
        # 2,000 tokens took 40 s, and 12,000 are left.
        engine.prompt_progress = [PromptProgress(id, total=16_000, cached=2000, processed=4000, seconds=40)]
        hint = page.locator(".reply .hint")
        await expect(hint).to_contain_text("4,000 of 16,000 tokens · 2,000 cached · about 4 min left")
        engine.prompt_progress = []
        engine.steps_left = 99
        await expect(page.locator(".reply .text")).to_have_text("Fine.")
        await expect(hint).not_to_contain_text("reading")
