import random
from dataclasses import replace

import pytest

from gemma_engine import Engine
from gemma_engine.types import Guidance, Request, Sampling
from tests.fake_engine import fake_dispatcher
from tests.gemma_engine.running import GREEDY, answer, run
from tests.goldens import load_golden
from tests.serve_app.api.client import serving

PROMPT, NEGATIVE = tuple(range(100, 170)), (2, 7, 8)
PLAIN = Request("a", PROMPT, 20, GREEDY, ignore_eos=True)


def guided(scale, negative=NEGATIVE, **fields):
    return replace(PLAIN, guidance=Guidance(scale, negative), **fields)


def tokens(engine, request):
    return run(engine, request)[0].tokens


def test_the_limiting_cases(tiny):
    plain = tokens(tiny, PLAIN)
    assert tokens(tiny, guided(3, PROMPT)) == plain != tokens(tiny, guided(3))
    assert tokens(tiny, guided(0)) == tokens(tiny, replace(PLAIN, prompt=NEGATIVE)) != plain


def test_both_halves_are_rows_of_one_step_and_an_abort_frees_both(tiny):
    tiny.add(guided(2))
    assert [len(tiny.step()[0].tokens) for _ in range(5)] == [1] * 5
    assert tiny.stats.running == 1
    tiny.abort("a")
    assert (tiny.stats.running, tiny.stats.free_pages) == (0, tiny.stats.pages)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_batch": 1, "cache_bytes": 1 << 22},
        {"max_batch": 3, "step_tokens": 16, "prefix_cache": False},
        {"cache_bytes": 750_000, "max_context": 160, "step_tokens": 32},
    ],
    ids=str,
)
def test_the_same_answer_however_little_room_there_is(tiny, tiny_model, options):
    rng = random.Random(0)
    requests = [
        guided(
            1.5,
            PROMPT[: rng.choice([3, 32, 64])],
            id=str(number),
            prompt=PROMPT[: rng.choice([16, 48, 70])],
            max_tokens=8,
            sampling=Sampling(1, 64, 0.95),
            seed=number,
            logprobs=1,
            prompt_logprobs=number % 3 == 0,
            priority=number % 2,
        )
        for number in range(7)
    ] + [replace(PLAIN, id="plain")]
    alone = [answer(run(tiny, request)[0]) for request in requests]
    engine = Engine.load(tiny_model("gemma-27b-like"), precision="q8", **options)
    assert [answer(reply) for reply in run(engine, *requests)] == alone


async def test_two_sequences_that_cannot_fit_together_are_refused(tiny_model):
    engine = Engine.load(tiny_model("llama3"), max_batch=1, max_context=160)  # ten pages
    body = {"prompt": [5] * 69, "negative_prompt": [6] * 39, "ignore_eos": True, "guidance_scale": 2}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "workspace_off": "light"}
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        status, refusal = await api.post("/v1/completions", body | {"max_tokens": 25})
        longest = await api.ok("/v1/completions", body | {"max_tokens": 24})  # six pages and four
        unlimited = await api.ok("/v1/chat/completions", chat)
    assert (status, refusal["error"]["param"]) == (400, "guidance_scale")
    assert "set max_tokens to 24 or less" in refusal["error"]["message"]
    assert longest["usage"]["completion_tokens"] == 24
    assert unlimited["usage"]["total_tokens"] == 80  # half of the cache


def test_a_guided_and_constrained_reply_resumes(tiny):
    request = guided(2, sampling=Sampling(), ignore_eos=False, grammar="start: /[a-z]{30}/", max_tokens=40)
    whole = tokens(tiny, request)
    assert tiny.card.tokenizer.decode(whole[:-1]).isalpha()
    assert tokens(tiny, replace(request, generated=tuple(whole[:7]))) == whole[7:]


async def test_over_http(api, tiny, monkeypatch):
    added, add = [], tiny.add
    monkeypatch.setattr(tiny, "add", lambda request: add(added.append(request) or request))
    user = {"role": "user", "content": "Hi"}
    body = {"messages": [{"role": "system", "content": "Be terse."}, user], "seed": 1, "max_tokens": 9}

    async def text(**fields):
        return (await api.ok("/v1/chat/completions", body | fields))["choices"][0]["message"]["content"]

    plain = await text(guidance_scale=1, negative_messages=[user])
    assert added[0].guidance is None
    by_default = await text(guidance_scale=4)
    assert plain != by_default == await text(guidance_scale=4, negative_messages=[user])
    chunks = (await api.events("/v1/chat/completions", body | {"guidance_scale": 4}))[:-1]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == by_default


@pytest.mark.parametrize("negative", [[512], [5] * 1024])
async def test_a_bad_negative_prompt_is_named(api, negative):
    body = {"prompt": "a", "guidance_scale": 2, "negative_prompt": negative, "max_tokens": 9}
    status, reply = await api.post("/v1/completions", body)
    assert (status, reply["error"]["param"]) == (400, "negative_prompt")


async def test_real_gemma_equals_transformers(gemma_api):
    golden = load_golden("readouts")
    assert len(set(golden["guided"].values())) == 3
    for scale, expected in golden["guided"].items():
        body = {
            "prompt": golden["prompt"],
            "negative_prompt": golden["negative"],
            "guidance_scale": float(scale),
        }
        reply = await gemma_api.ok("/v1/completions", body | {"temperature": 0, "max_tokens": 24})
        assert reply["choices"][0]["text"] == expected
