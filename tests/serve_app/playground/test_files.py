"""Images, PDFs and recordings in a chat."""

import asyncio
import json

import numpy as np
from PIL import Image
from playwright.async_api import expect

from gemma_engine import Engine
from tests.documents import pdf
from tests.fake_engine import EOS, FakeEngine
from tests.pictures import blobs, saved
from tests.recordings import recorded, speech
from tests.serve_app.playground.browser import (
    answered,
    attach,
    bodies_of,
    box,
    button,
    curl_command,
    needs_chromium,
    playground,
    replies,
)
from tests.tiny_hearing import CONFORMER

pytestmark = needs_chromium

HAND_OVER = """([kind, bytes, type]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "given", { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
  document.getElementById("prompt").dispatchEvent(event);
}"""


async def test_images_are_attached_pasted_and_dropped_and_their_curl_command_runs(seeing_model):
    engine = Engine.load(seeing_model("gemma-27b-like"), max_batch=2, max_context=512)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(250, 260, 3), dtype=np.uint8))
    async with playground(engine) as page:
        alert, bodies = page.get_by_role("alert"), bodies_of(page)
        async with page.expect_file_chooser() as chooser:
            await button(page, "Attach").click()
        await (await chooser.value).set_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": saved(noise)}
        )
        await expect(page.locator("#attached img")).to_have_count(1)
        for seed, kind in enumerate(("paste", "drop")):
            await page.evaluate(HAND_OVER, [kind, list(saved(blobs(seed, 40, 30))), "image/png"])
        await expect(page.locator("#attached img")).to_have_count(3)
        await page.get_by_label("Remove image 2").dblclick()
        await page.evaluate(HAND_OVER, ["drop", [0], "application/zip"])
        await expect(alert).to_contain_text("given is not a PDF, a recording, or a JPEG")
        await page.evaluate(HAND_OVER, ["drop", 25 << 20, "audio/wav"])
        await expect(alert).to_contain_text("given is too large")

        await page.get_by_label("System prompt").fill("long " * 1000)
        await answered(page, "Which?")
        await expect(alert).to_contain_text("choose a lower Detail")
        await page.get_by_label("System prompt").fill("")
        await page.get_by_label("Max tokens").fill("2")
        await page.get_by_label("Detail").select_option("Low")
        await button(page, "Run again").click()
        await expect(page.locator(".reply .hint")).to_contain_text("2 tokens")
        await expect(page.locator(".question img").first).to_have_js_property("naturalWidth", 260)
        await expect(page.locator("#attached img")).to_have_count(0)
        assert [part["image_url"]["detail"] for part in bodies[-1]["messages"][0]["content"][:-1]] == [
            "low"
        ] * 2
        assert engine.stats.encoded_spans == 2

        command = await curl_command(page)
        assert len(command) > 250_000
        shell = await asyncio.create_subprocess_exec("sh", stdin=-1, stdout=-1)
        (choice,) = json.loads((await shell.communicate(command.encode()))[0])["choices"]
        assert "lens" not in choice
        assert choice["message"]["content"].strip() == (await replies(page).text_content()).strip()


async def test_a_pdf_gives_its_text_and_a_scan_names_the_control_that_passes_over_it():
    engine = FakeEngine(context=1024)
    engine.say("Fine.", EOS)
    async with playground(engine) as page:
        await attach(page, "<b>bill.pdf", "application/pdf", pdf("The total is 41.50", blobs(0, 60, 80)))
        await answered(page, "How much?")
        await expect(page.locator(".question")).to_have_text("<b>bill.pdfHow much?")
        await expect(page.get_by_role("alert")).to_contain_text("set Detail to “Only the text of PDFs”")
        await page.get_by_label("Detail").select_option("Only the text of PDFs")
        await button(page, "Run again").click()
        await expect(replies(page)).to_have_text("Fine.")
        assert "The total is 41.50" in engine.card.tokenizer.decode(engine.requests[-1].prompt)


async def test_a_recording_is_heard_and_comes_back_with_its_question(hearing_model):
    engine = Engine.load(hearing_model(CONFORMER), max_batch=2)
    async with playground(engine) as page:
        await page.get_by_label("Max tokens").fill("2")
        await attach(page, "call.webm", "video/webm", recorded(speech(8000), "webm", rate=48_000))
        await answered(page, "Who speaks?")
        await expect(page.get_by_role("alert")).to_be_hidden()
        assert engine.stats.encoded_spans == 1
        await button(page, "Edit").click()
        await expect(box(page)).to_have_value("Who speaks?")
        await expect(page.locator("#attached")).to_have_text("call.webm")
