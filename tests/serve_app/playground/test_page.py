"""The playground's main jobs."""

from playwright.async_api import expect

from gemma_engine import Engine
from tests.fake_engine import EOS, FakeEngine, until
from tests.serve_app.playground.browser import (
    answered,
    bodies_of,
    box,
    button,
    curl_body,
    curl_command,
    idle,
    needs_chromium,
    playground,
    replies,
    say,
)

pytestmark = needs_chromium


async def test_chat_pin_and_steer():
    engine = Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct", max_context=256, max_batch=2)
    async with playground(engine) as page:
        await page.get_by_label("Temperature").fill("0")
        await page.get_by_label("Max tokens").fill("7")
        await say(page, "What is the capital of France?")
        await expect(page.locator(".reply .text")).to_have_text("The capital of France is Paris.")
        await expect(page.locator(".reply .hint")).to_contain_text("tokens/s")
        await expect(page.locator("#heatmap td")).to_have_count(7 * 12)

        await page.locator("#heatmap tr").first.get_by_text("Paris").click()
        await expect(page.locator("#pins button")).to_have_text(["Paris"])
        await idle(page)
        await expect(page.locator("#by-layer circle title")).to_have_text("Paris: rank 1")
        assert len((await page.locator("#by-token polyline").get_attribute("points")).split()) == 7

        await page.keyboard.press("Home")
        await page.keyboard.press("ArrowRight")
        await expect(page.locator("#top-title")).to_have_text("Layer 29, after “The”")
        await page.keyboard.press("Enter")
        await expect(page.locator("#pins button")).to_have_text(["Paris", "capital"])
        await idle(page)

        await page.get_by_label("Word to pin").fill("Parisianesque")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("is not one token")
        await expect(page.locator("#pins button")).to_have_count(2)

        await page.get_by_label("Toward").fill("ocean")
        await page.get_by_label("Strength").fill("0.5")
        await page.get_by_role("button", name="Add edit").click()
        await expect(page.locator(".reply.edited .text")).to_contain_text("ocean")
        await expect(page.locator(".reply .text").first).to_have_text("The capital of France is Paris.")
        await page.get_by_label("Edited").check()
        await expect(page.locator("#heatmap tr").first).to_contain_text("ocean")

        await page.get_by_label("Layers").fill("99")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("There is no layer 99")
        await expect(page.locator(".reply.edited .text")).to_contain_text("ocean")
        await page.get_by_role("button", name="Remove steer ocean").click()
        await expect(page.locator(".reply")).to_have_count(1)


async def test_stop_stops_and_the_chat_goes_on_from_what_was_said():
    engine = FakeEngine(context=1024)
    engine.say("A whole reply.", EOS)
    engine.steps_left = 4
    async with playground(engine) as page:
        bodies = bodies_of(page)
        await say(page, "Hi")
        await expect(replies(page)).to_have_text("A wh")
        await button(page, "Stop").click()
        await expect(page.locator(".reply .hint")).to_contain_text("stopped")
        await until(lambda: engine.aborted)
        engine.steps_left = 99
        await answered(page, "Go on")
        assert [message["content"] for message in bodies[-1]["messages"]] == ["Hi", "A wh", "Go on"]


async def test_a_key_raw_completion_and_curl(monkeypatch):
    monkeypatch.setenv("GEMMA_SERVE_API_KEY", "sesame")
    engine = FakeEngine()
    async with playground(engine) as page:
        await expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        await page.get_by_label("API key").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("was refused")
        await page.get_by_label("API key").fill("sesame")

        await page.get_by_label("Completion").check()
        await page.get_by_label("Max tokens").fill("4")
        await say(page, "it's $HOME")
        await expect(page.locator(".reply .text")).to_have_text("it's $HOMEit's")

        command, body = await curl_command(page), await curl_body(page)
        assert command.startswith(f"curl '{page.url}v1/completions'")
        assert (body["prompt"], body["seed"]) == ("it's $HOME", engine.requests[-1].seed)
        assert '"Authorization: Bearer $GEMMA_SERVE_API_KEY"' in command and "sesame" not in command
        await box(page).fill("")
        await box(page).press("Control+V")
        await expect(box(page)).to_have_value(command)
