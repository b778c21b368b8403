"""The lens, the pins and the edits that the page shows are those of the reply that it shows."""

import pytest
from playwright.async_api import expect

from gemma_engine import Engine
from serve_app.cli import main
from tests.fake_engine import FakeEngine, fake_dispatcher
from tests.goldens import FOLDER
from tests.serve_app.api.client import serving
from tests.serve_app.playground.browser import (
    answered,
    bodies_of,
    button,
    curl_body,
    hang,
    idle,
    needs_chromium,
    opened,
    playground,
)

pytestmark = needs_chromium
JACOBIAN_LAYERS, LOGIT_LAYERS = 4, 12  # that each lens reads


@pytest.fixture(scope="module")
def engine(tiny_model, tiny_adapter, tmp_path_factory):
    model, lens = str(tiny_model("gemma-27b-like")), str(tmp_path_factory.mktemp("lens") / "lens")
    main(["lens", "import", str(FOLDER / "lens.pt"), "--model", model, "-o", lens])
    return Engine.load(
        model, lens=lens, max_batch=4, bf16_dots=False, adapters={"tuned": tiny_adapter("plain")}
    )


async def pin(page, word):
    await page.get_by_label("Word to pin").fill(word)
    await page.keyboard.press("Enter")


async def steer(page, word, layers=""):
    await page.get_by_label("Toward").fill(word)
    await page.get_by_label("Layers").fill(layers)
    await button(page, "Add edit").click()


async def set_reply(page, seed, tokens):
    await page.get_by_label("Seed").fill(str(seed))
    await page.get_by_label("Max tokens").fill(str(tokens))


async def test_each_model_offers_its_own_lens(engine):
    async with (
        fake_dispatcher(engine) as (first, _),
        fake_dispatcher(FakeEngine(), name="other") as (second, _),
        serving(first, second) as api,
        opened(api.url) as page,
    ):
        cells, lens = page.locator("#heatmap td"), page.get_by_label("Lens", exact=True)
        await set_reply(page, seed=2, tokens=3)
        await answered(page, "Hi")
        await expect(page.locator("#lens-facts")).to_contain_text("The Jacobian lens was fitted on 2 texts")
        await expect(lens.locator(":checked")).to_have_text("Jacobian lens")
        await expect(cells).to_have_count(3 * JACOBIAN_LAYERS)
        await lens.select_option("logit")
        await expect(cells).to_have_count(3 * LOGIT_LAYERS)

        await expect(page.locator("#model option")).to_have_text(["fake", "tuned (adapter)", "other"])
        await steer(page, "z")
        await expect(page.locator(".reply.edited")).to_have_count(1)
        for name in ("tuned", "other"):
            await page.locator("#model").select_option(name)
            await answered(page, "Hi")
            await expect(page.locator(".reply:not(.edited) b").last).to_have_text(name)
        await expect(page.locator("#edit-form")).to_be_hidden()
        await expect(page.get_by_role("alert")).to_be_hidden()
        await expect(page.locator(".reply.edited")).to_have_count(2)


async def test_each_mode_keeps_its_own_pins_edits_and_lens(engine):
    async with playground(engine) as page:
        bodies, workspace = bodies_of(page), page.get_by_label("Workspace off")
        await set_reply(page, seed=2, tokens=3)
        await page.get_by_label("Lens", exact=True).select_option("logit")
        await answered(page, "Hi")
        await pin(page, "a")
        await steer(page, "z", "2-3")
        await expect(page.locator("#edits button")).to_have_text(["steer z (0.015, layers 2-3)"])
        assert "lens" not in await curl_body(page)
        await workspace.select_option("light")
        await expect(page.locator(".edited .hint")).to_contain_text(
            "light, steer z (0.015, layers 2-3) · 3 tokens"
        )

        await page.get_by_label("Completion").check()
        await answered(page, "Once")
        assert bodies[-1]["lens"]["pinned"] == [] and "interventions" not in bodies[-1]
        await expect(page.locator(".chip")).to_have_count(0)
        await expect(workspace).to_have_value("")

        await page.reload()
        await expect(page.locator("#heatmap td")).to_have_count(3 * LOGIT_LAYERS)
        await page.get_by_label("Chat").check()
        await expect(page.locator(".chip")).to_have_text(["a", "steer z (0.015, layers 2-3)"])
        await expect(workspace).to_have_value("light")
        await expect(page.locator("#by-layer circle title")).to_contain_text("a: rank")


async def test_an_edited_reply_with_no_token_shows_no_figures_and_follows_the_lens(engine):
    async with playground(engine) as page:
        bodies, details = bodies_of(page), page.locator("#details")
        await set_reply(page, seed=2, tokens=3)
        await answered(page, "Hi")
        await hang(page, "workspace_off")
        await page.get_by_label("Workspace off").select_option("heavy")
        await expect(details).to_be_visible()
        await page.get_by_label("Edited").check()
        await expect(details).to_be_hidden()
        await button(page, "Stop").click()
        await page.unroute_all(behavior="ignoreErrors")
        await button(page, "Run again").click()
        await expect(page.locator(".edited .hint")).to_contain_text("workspace off: heavy · 3 tokens")
        await expect(details).to_be_visible()

        # The workspace is that of the lens, so another lens gives another text.
        await page.get_by_label("Max tokens").fill("5")
        former = await page.locator(".edited").element_handle()
        await page.get_by_label("Lens", exact=True).select_option("logit")
        await former.wait_for_element_state("hidden")
        await idle(page)
        assert {body["max_tokens"] for body in bodies} == {3}
        command = await curl_body(page)
        assert (command["workspace_off"], command["lens"]["type"]) == ("heavy", "logit")


async def test_work_on_pins_and_edits_shows_and_stops(engine):
    async with playground(engine) as page:
        alert, pins = page.get_by_role("alert"), page.locator("#pins button")
        await set_reply(page, seed=2, tokens=12)
        await answered(page, "Hi")
        assert "bytes:" not in await page.locator("#lens").inner_text()
        await page.locator("#heatmap td", has_text="(part)").first.click()
        await expect(alert).to_contain_text("only part of a character")
        word = await page.locator("#top button").first.element_handle()

        await hang(page, '"pinned":["a"')
        for letter in "abcdefghijklmnopq":
            await pin(page, letter)
        await expect(alert).to_contain_text("There can be 16 pins")
        await expect(page.get_by_label("Word to pin")).to_have_value("q")
        await expect(page.locator(".reply .hint")).to_contain_text("reading it again")
        assert await word.evaluate("node => node.isConnected")  # through all that redrawing
        await pins.nth(1).dblclick()
        await expect(pins).to_have_count(15)
        await button(page, "Stop").click()
        await idle(page)

        await steer(page, "北京")
        await expect(alert).to_contain_text("try a shorter or commoner word")
        await page.get_by_label("Strength").fill("50")
        assert await page.get_by_label("Strength").evaluate("input => input.validity.rangeOverflow")
        await page.get_by_label("Strength").fill("0.5")
        for letter in "zzy":
            await steer(page, letter)
        await expect(page.locator("#edits button")).to_have_text(["steer z (0.5)", "steer y (0.5)"])
        await expect(page.locator(".reply.edited")).to_be_in_viewport()
        await button(page, "Remove steer z (0.5)").dblclick()
        await expect(page.locator("#edits button")).to_have_text(["steer y (0.5)"])
