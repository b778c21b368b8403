"""A reply is shown as Markdown, and nothing in it runs or is fetched."""

from playwright.async_api import expect

from tests.fake_engine import EOS, FakeEngine
from tests.serve_app.playground.browser import answered, box, button, needs_chromium, playground, replies

pytestmark = needs_chromium

BUTTON = '<button type="button">Copy code</button>'
CODE = f"<figure><figcaption>{{}}{BUTTON}</figcaption><pre><code>{{}}</code></pre></figure>"
CASES = {
    "One\ntwo\n\nThree": "<p>One\ntwo</p><p>Three</p>",
    "**a *b***, _c_": "<p><strong>a <em>b</em></strong>, <em>c</em></p>",
    "~~d~~, `e*f*`": "<p><del>d</del>, <code>e*f*</code></p>",
    r"2*3*4, a * b * c, my_old_name, __init__, \*x\*": "<p>2*3*4, a * b * c, my_old_name, __init__, *x*</p>",
    "## Title\nText\n\n---\n> Said": "<h4>Title</h4><p>Text</p><hr><blockquote><p>Said</p></blockquote>",
    "Do:\n*   a\n    * b\n\n*   c": (
        "<p>Do:</p><ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>"
    ),
    "9. a\n\n10. b\n\n1984 came": (
        '<ol><li value="9"><p>a</p></li><li value="10"><p>b</p></li></ol><p>1984 came</p>'
    ),
    "1. Run\n   ```sh\n   ls\n   ```": f'<ol><li value="1"><p>Run</p>{CODE.format("sh", "ls")}</li></ol>',
    "````\n```\n\n# *a*\n````\nb": CODE.format("", "```\n\n# *a*") + "<p>b</p>",
    "```c\ncut off": CODE.format("c", "cut off"),
    "So:\n| a | b |\n|:--|--:|\n| 1 \\| 2 | *3* |": (
        "<p>So:</p><table><tr><th>a</th><th>b</th></tr><tr><td>1 | 2</td><td><em>3</em></td></tr></table>"
    ),
    "![a](http://b.example/c)": '<p><span>a<span class="address"> (http://b.example/c)</span></span></p>',
}

RENDER = """async ([text, step]) => {
  const view = new (await import("./playground/markdown.js")).Markdown();
  for (let end = step; end < text.length; end += step) view.show(text.slice(0, end));
  view.show(text);
  return view.node.innerHTML;
}"""


async def test_a_text_looks_the_same_however_it_arrives():
    async with playground(FakeEngine()) as page:
        assert {text: await page.evaluate(RENDER, [text, len(text)]) for text in CASES} == CASES
        closed = {text: html for text, html in CASES.items() if "cut off" not in text}
        for step in (1, 3, 7):
            assert await page.evaluate(RENDER, ["\n\n".join(closed), step]) == "".join(closed.values())


async def test_a_model_that_is_stuck_on_one_mark_is_shown_too():
    async with playground(FakeEngine()) as page:
        for mark in ("> ", "- a", "1. ", "[", "[a](", "`", "**a ", "_a ", "|", "| \n", " "):
            assert "end" in await page.evaluate(RENDER, [mark * 20_000 + "end", 10**6])


async def test_code_is_copied_and_markup_stays_text():
    markup = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
    engine = FakeEngine(context=1024)
    engine.say(f"{markup} [a](javascript:ran=1) ![b](http://c.example/d)\n```py\nif a:\n\tb()\n```", EOS)
    async with playground(engine) as page:
        await page.get_by_label("Max tokens").fill("200")
        await answered(page, markup)
        await expect(replies(page)).to_contain_text(markup)
        await expect(page.locator(".question")).to_have_text(markup)
        await expect(page.locator("#transcript :is(script, img, a)")).to_have_count(0)
        assert await page.evaluate("window.ran") is None
        await button(page, "Copy code").click()
        await box(page).press("Control+V")
        await expect(box(page)).to_have_value("if a:\n\tb()")
