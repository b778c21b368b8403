"""The playground's main jobs."""

import json
import shlex

from playwright.async_api import expect

from gemma_engine import Engine
from tests.fake_engine import EOS, FakeEngine, until
from tests.pictures import blobs, saved
from tests.serve_app.playground.browser import idle, needs_chromium, playground, say

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'><b>bold</b>"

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


async def test_markup_stays_text_and_stop_stops():
    engine = FakeEngine(context=1024)
    engine.say(MARKUP, EOS)
    async with playground(engine) as page:
        await say(page, MARKUP)
        await expect(page.locator(".reply .text")).to_have_text(MARKUP)
        await expect(page.locator(".question")).to_have_text(MARKUP)
        assert await page.locator("#transcript :is(script, img), .text b, .question b").count() == 0
        assert await page.evaluate("window.ran") is None
        await idle(page)

        engine.steps_left = 3
        await say(page, "Again")
        await expect(page.locator(".reply .text").last).to_have_text("<sc")
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator(".reply .hint").last).to_contain_text("stopped")
        await until(lambda: engine.aborted)
        assert engine.card.tokenizer.decode(engine.requests[-1].prompt).count(MARKUP) == 2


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

        await page.get_by_role("button", name="Copy as curl").click()
        await expect(page.get_by_label("Command")).to_be_visible()
        command = await page.get_by_label("Command").input_value()
        words = shlex.split(command.replace("\\\n", ""))
        assert words[:2] == ["curl", f"{page.url}v1/completions"]
        assert json.loads(words[-1])["prompt"] == "it's $HOME"
        assert json.loads(words[-1])["seed"] == engine.requests[-1].seed
        assert "Authorization: Bearer $GEMMA_SERVE_API_KEY" in words
        assert "sesame" not in command


HAND_OVER = """([kind, bytes, type]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "given", { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
  document.getElementById("prompt").dispatchEvent(event);
}"""


async def test_images_are_attached_pasted_and_dropped(seeing_model):
    engine = Engine.load(seeing_model("gemma-27b-like"), max_batch=2)
    files = [saved(blobs(seed, 40, 30)) for seed in range(3)]
    async with playground(engine) as page:
        async with page.expect_file_chooser() as chooser:
            await page.get_by_role("button", name="Attach image").click()
        await (await chooser.value).set_files({"name": "a.png", "mimeType": "image/png", "buffer": files[0]})
        for kind, data in zip(("paste", "drop"), files[1:], strict=True):
            await page.evaluate(HAND_OVER, [kind, list(data), "image/png"])
        await page.get_by_label("Remove image 3").click()
        await page.evaluate(HAND_OVER, ["drop", [0], "application/pdf"])
        await expect(page.get_by_role("alert")).to_have_text("given is not a JPEG, PNG, GIF or WebP image.")
        await page.get_by_label("Max tokens").fill("2")
        await say(page, "Which?")
        await expect(page.locator(".reply .hint")).to_contain_text("tokens/s")
        await expect(page.locator(".question img")).to_have_count(2)
        await expect(page.locator(".question img").first).to_have_js_property("naturalWidth", 40)
        await expect(page.locator("#attached img")).to_have_count(0)
        assert engine.stats.encoded_spans == 2
