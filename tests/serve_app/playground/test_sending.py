"""A question is fixed when it is sent, a rerun follows the controls, and a failure says what to do."""

from playwright.async_api import expect

from gemma_engine.types import PromptProgress
from tests.fake_engine import EOS, FakeEngine, fake_dispatcher, until
from tests.serve_app.api.client import serving
from tests.serve_app.api.families import gemma4_card
from tests.serve_app.playground.browser import (
    answered,
    bodies_of,
    box,
    button,
    curl_body,
    hang,
    idle,
    needs_chromium,
    opened,
    playground,
    replies,
    say,
)

pytestmark = needs_chromium


def saying(text):
    engine = FakeEngine(context=1024)
    engine.say(text, EOS)
    return engine


def calling_twice():
    engine = FakeEngine(context=1024)
    engine.card = gemma4_card()
    calls = "".join(
        f'<|tool_call>call:weather{{city:<|"|>{city}<|"|>}}<tool_call|>' for city in ("Oslo", "Rome")
    )
    engine.say(
        "", *engine.card.tokenizer.encode(f"<|channel>thought\nHm.\n<channel|>{calls}<|tool_response>")
    )
    return engine


def said(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


async def test_a_question_that_waits_for_the_model_is_shown_and_fixed_and_can_be_taken_back():
    async with playground(saying("Fine.")) as page:
        await page.route("**/v1/models", lambda route: route.fulfill(status=503))
        await page.reload()
        bodies = bodies_of(page)
        await expect(page.get_by_role("status")).to_contain_text("The model is loading")
        for control in ("Stop", "Remove", "Edit"):
            await say(page, control)
            await expect(page.locator(".turn").last).to_contain_text(
                f"{control}Thinkingwaiting for the model"
            )
            await button(page, control).last.click()
            await idle(page)
        await expect(box(page)).to_have_value("Edit")

        await page.get_by_label("Max tokens").fill("9")
        await say(page, "Whole")
        await box(page).fill("half-ty")
        await page.get_by_label("Max tokens").fill("1")
        await page.get_by_label("Completion").check()
        await page.unroute_all(behavior="ignoreErrors")
        await idle(page)
        await page.get_by_label("Chat").check()
        await expect(replies(page)).to_have_text(["", "Fine."])
        await expect(box(page)).to_have_value("half-ty")
        assert [(body["model"], body["max_tokens"], said(body)) for body in bodies] == [
            ("fake", 9, [("user", "Whole")])
        ]


async def test_a_stopped_refused_or_failed_question_is_not_sent_again():
    async with playground(saying("Fine.")) as page:
        bodies, alert = bodies_of(page), page.get_by_role("alert")
        await answered(page, "First")
        await hang(page, "Stopped")
        await say(page, "Stopped")
        await expect(page.locator(".reply .hint").last).to_contain_text("reading the prompt")
        await page.keyboard.press("Escape")
        await idle(page)
        for status in (413, 500):
            await page.route(
                "**/chat/completions", lambda route, _, its=status: route.fulfill(status=its), times=1
            )
            await answered(page, f"Got {status}")
        await answered(page, "x" * 2000)
        await expect(alert).to_contain_text("maximum context length is 1024 tokens")
        await expect(alert).to_contain_text("shorten the text or press Clear for a new chat.")
        await answered(page, "Last")
        assert said(bodies[-1]) == [("user", "First"), ("assistant", "Fine."), ("user", "Last")]
        await expect(page.get_by_text("left out of the chat").filter(visible=True)).to_have_count(4)

        await box(page).fill("more")
        await page.locator(".turn", has_text="xxx").get_by_role("button", name="Edit").click()
        await expect(box(page)).to_have_value("x" * 2000 + "\nmore")
        await button(page, "Remove").first.dblclick()
        await expect(page.locator(".question")).to_have_text(["First", "Got 413", "Got 500", "Last"])


async def test_a_rerun_and_the_curl_command_follow_the_controls():
    async with (
        fake_dispatcher(saying("One.")) as (first, _),
        fake_dispatcher(saying("Two."), name="other") as (second, _),
        serving(first, second) as api,
        opened(api.url) as page,
    ):
        bodies, alert, tools = bodies_of(page), page.get_by_role("alert"), page.get_by_label("Tools")
        await tools.fill("{weather")
        await say(page, "Cold?")
        await expect(alert).to_contain_text("The tools are not valid JSON")
        await tools.fill('[{"name": "clock"}, {"description": "The weather"}]')
        await button(page, "Send").click()
        await expect(alert).to_have_text('Tool 2 needs a "name". Add it under Tools.')
        await tools.fill('{"name": "the weather"}')
        await button(page, "Run again").click()
        await expect(alert).to_contain_text('Tool 1, "the weather", has a fault in "name"')

        await tools.fill('{"name": "weather"}')
        await page.locator("#model").select_option("other")
        await page.get_by_label("Temperature").fill("0.25")
        command = await curl_body(page)
        await button(page, "Run again").click()
        await expect(replies(page)).to_have_text(["Two."])
        await expect(page.locator(".reply b")).to_have_text("other")
        for body in (command, bodies[-1]):
            assert (body["model"], body["temperature"], said(body)) == ("other", 0.25, [("user", "Cold?")])
            assert body["tools"] == [{"type": "function", "function": {"name": "weather"}}]


async def test_thinking_is_folded_and_calls_are_answered_or_passed_over():
    engine = calling_twice()
    async with playground(engine) as page:
        bodies, results = bodies_of(page), page.get_by_label("Result of")
        await page.get_by_label("Tools").fill('{"name": "weather"}')
        await page.get_by_label("Thinking").select_option("On")
        await answered(page, "Cold?")
        await expect(page.locator(".calls")).to_have_text(
            'weather({"city": "Oslo"})\nweather({"city": "Rome"})'
        )
        await expect(page.get_by_text("Hm.")).to_be_hidden()
        await page.locator("summary").click()
        await expect(page.get_by_text("Hm.")).to_be_visible()

        await results.first.fill("snow")
        await page.reload()
        await results.last.fill("sun")
        await page.keyboard.press("Enter")
        await expect(page.locator(".question")).to_have_text(["Cold?", "snow", "sun"])
        await expect(results.first).to_have_value("")
        _, asked, *answers = bodies[-1]["messages"]
        assert [(each["tool_call_id"], each["content"]) for each in answers] == [
            (asked["tool_calls"][0]["id"], "snow"),
            (asked["tool_calls"][1]["id"], "sun"),
        ]

        await answered(page, "Never mind")
        assert said(bodies[-1])[-2:] == [("assistant", ""), ("user", "Never mind")]
        assert "Never mind" in engine.card.tokenizer.decode(engine.requests[-1].prompt)


async def test_a_replica_that_dies_in_mid_reply_is_not_seen_and_a_service_that_fails_loses_nothing():
    engines = [saying("A whole reply."), saying("A whole reply.")]
    for engine in engines:
        engine.steps_left = 4
    async with (
        fake_dispatcher(*engines) as (dispatcher, replicas),
        serving(dispatcher) as api,
        opened(api.url) as page,
    ):
        alert = page.get_by_role("alert")
        await say(page, "Hi")
        await expect(replies(page)).to_have_text("A wh")
        dying, other = sorted(replicas, key=lambda replica: not replica.engine.running)
        other.engine.steps_left = 999
        dying.die()
        await expect(replies(page)).to_have_text("A whole reply.")
        await idle(page)
        await expect(alert).to_be_hidden()

        other.engine.say("Half", RuntimeError("the model overflowed"))
        await answered(page, "More")
        await expect(alert).to_be_visible()
        await page.route("**/chat/completions", lambda route: route.abort(), times=1)
        await button(page, "Run again").click()
        await expect(alert).to_contain_text("Check that gemma-serve is running")
        await expect(page.locator(".reply").last).to_contain_text("Half")
        other.engine.say("All of it.", EOS)
        await button(page, "Run again").click()
        await expect(replies(page)).to_have_text(["A whole reply.", "All of it."])


async def test_the_first_click_after_a_pasted_key_sends(monkeypatch):
    monkeypatch.setenv("GEMMA_SERVE_API_KEY", "sesame")
    async with playground(FakeEngine()) as page:
        await page.get_by_label("API key").fill("sésame")
        await box(page).fill("Hi")
        await expect(page.get_by_role("alert")).to_contain_text("Paste it again")
        await page.get_by_label("API key").fill("sesame\u200b")
        await button(page, "Send").click(delay=300)
        await expect(replies(page)).not_to_be_empty()


async def test_a_long_prompt_shows_how_much_is_read_and_the_time_left():
    engine = saying("Fine.")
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
        await expect(replies(page)).to_have_text("Fine.")
        await expect(hint).not_to_contain_text("reading")
