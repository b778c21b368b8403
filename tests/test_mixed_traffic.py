"""Whatever the mix of features, load and faults, a reply is the one that its request gets alone.

The crowd meets two real engines with small steps, too few pages, prefix caching and speculation, through the
real router and API. One has a draft model, a pace to keep, and other kernels if the CPU has them. Their
replicas are cut off in mid-stream, and some clients hang up.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from gemma_engine import Engine, kernels, speculation
from gemma_engine.types import Defaults, Penalties, Sampling
from serve_app.cli import main
from tests.fake_engine import fake_dispatcher, until
from tests.goldens import FOLDER
from tests.pictures import blobs, user
from tests.serve_app.api.client import serving
from tests.tiny_adapters import write_tiny_adapter
from tests.tiny_models import ASSISTANT

SEEDS = int(os.environ.get("GEMMA_SERVE_TEST_SEEDS", 2))
REQUESTS = 24
DRAFTERS = {
    "gemma-27b-like": "gemma-27b-like",
    "gemma-e2b-like": ASSISTANT,
    "gemma-26b-like": "gemma-26b-like",
    "hybrid": None,
}
CACHE_BYTES = {
    "gemma-27b-like": 850_000,
    "gemma-e2b-like": 340_000,
    "gemma-26b-like": 420_000,
    "hybrid": 2_300_000,
}
PICTURES = blobs(0, 40, 30), blobs(1, 40, 30), blobs(2, 8, 200)
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"n": {"enum": [1, "x"]}}}}}]
PREFIXES = ("", "Once upon a time, and a very good time it was, ", "ab ab ab ab " * 8)
SCHEMA = {"properties": {"n": {"type": "integer"}, "tags": {"items": {"enum": ["x", "y"]}, "minItems": 4}}}
GRAMMARS = (
    {"structured_outputs": {"regex": "([a-f]{3}, ){9}end"}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"type": "object"}}}},
)
EDITS = (
    {"kind": "steer", "target": "q", "alpha": 0.3},
    {"kind": "ablate", "source": "a", "lens": "logit"},
    {"kind": "swap", "source": "a", "target": "z", "layers": [1, 3], "lens": "logit"},
)


def agents_request(chance, text, body):
    tool, limit = TOOLS[0]["function"], chance.randint(1, 40)
    if chance.random() < 0.5:
        tools = [{"type": "function", **tool}]
        return "/v1/responses", {"model": "fake"} | body | {
            "input": text,
            "tools": tools,
            "tool_choice": "required",
            "max_output_tokens": limit,
        }
    messages = [{"role": "user", "content": text}]
    return "/v1/messages", body | {
        "messages": messages,
        "max_tokens": limit,
        "thinking": {"type": "adaptive"},
    }


def random_request(chance, card):
    def maybe(share, fields):
        return fields if chance.random() < share else {}

    text = chance.choice(PREFIXES) + "".join(chance.choices("abcdefgh ", k=chance.randint(1, 30)))
    model = maybe(0.5, {"model": chance.choice(list(card.adapters))})
    if chance.random() < 0.1:
        return "/v1/decisions", model | {
            "input": text,
            "questions": [{"type": "predicate", "instructions": "So?"}],
        }
    if chance.random() < 0.2:
        return agents_request(chance, text, model | {"seed": chance.randrange(100)})
    body = model | {
        "seed": chance.randrange(100),
        "max_tokens": chance.randint(1, 40),
        "n": chance.choice([1, 1, 2, 3]),
    }
    body |= chance.choice([{}, {"temperature": 0}, {"top_k": 0, "top_p": 0.9}, {"presence_penalty": 1}])
    body |= maybe(0.2, {"today": "2026-03-04"})
    body |= maybe(0.2, {"min_p": 0.05, "repetition_penalty": 1.2})
    body |= maybe(0.3, chance.choice(GRAMMARS)) or chance.choice(
        [{}, {"stop": ["e", " a"]}, {"min_tokens": 1, "stop_token_ids": [300]}]
    )
    if chance.random() < 0.25:  # a reply that repeats itself, so that drafts are made, and most are right
        body |= {"logit_bias": {"400": 8}, "temperature": 0.7}
    body |= maybe(0.4, chance.choice([{"guidance_scale": 1.5}, {"workspace_off": "medium"}])) | maybe(
        0.2, {"service_tier": "flex"}
    )
    body |= maybe(0.3, {"interventions": chance.sample(EDITS, chance.randint(1, 2))})
    lens = {
        "type": chance.choice(["logit", "jacobian"] if card.lens.jacobian_layers else ["logit"]),
        "prompt_positions": chance.choice(["last", "all", 20]),
    }
    body |= maybe(0.3, {"lens": lens | {"pinned": ["a"], "top_k": 2}})
    if chance.random() < 0.5:
        body |= maybe(0.4, {"logprobs": 2}) | maybe(0.4, {"echo": True})
        return "/v1/completions", body | {"prompt": text, "negative_prompt": chance.choice(PREFIXES) or "-"}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    if card.tower and chance.random() < 0.6:
        messages[1] = user(chance.choice(PICTURES), text[-30:], detail="low")
        if card.tower.two_way != "none":  # which must read an image in one step
            body.pop("workspace_off", None)
            body.get("lens", {})["prompt_positions"] = "last"
    body |= maybe(0.4, {"logprobs": True, "top_logprobs": 2})
    if card.tokenizer.thoughts:  # with a liking for the markers of thoughts and calls
        body |= maybe(
            0.5,
            {
                "reasoning_effort": "low",
                "logit_bias": dict(
                    zip(
                        map(
                            card.tokenizer.special_id,
                            (card.tokenizer.thoughts.open, card.tokenizer.thoughts.close),
                        ),
                        (6, 4),
                        strict=True,
                    )
                ),
            },
        )
        # Tools make a prompt so long that workspace off, which needs it twice, would read it for each token.
        if not body.keys() & {"min_tokens", "workspace_off"}:
            body |= maybe(0.4, {"tools": TOOLS, "tool_choice": chance.choice(["auto", "required"])})
    return "/v1/chat/completions", body | {"messages": messages, "show_schema": False}


async def answer(api, route, body):
    reply = await api.ok(route, body)
    if "choices" not in reply:  # the rest has random ids, and says how much was cached
        items = [item | {"id": None} for item in reply.get("output", ())]
        return reply.get("answers") or (items, reply.get("content"), reply["usage"]["output_tokens"])
    reply["usage"].pop("prompt_tokens_details", None)  # how much was cached is all that may differ
    return reply["choices"], reply["usage"]


@pytest.fixture(scope="module", params=DRAFTERS)
def engines(request, seeing_model, hybrid_model, tiny_model, tmp_path_factory):
    model = str(hybrid_model if request.param == "hybrid" else seeing_model(request.param))
    draft, lens = DRAFTERS[request.param], None
    draft = tiny_model(draft) if draft == ASSISTANT else draft and model
    if request.param == "gemma-27b-like":
        lens = str(tmp_path_factory.mktemp("lens") / "lens")
        main(["lens", "import", str(FOLDER / "lens.pt"), "--model", model, "-o", lens])
    adapters = {
        name: write_tiny_adapter(name, tmp_path_factory.mktemp(name), Path(model))
        for name in ("per-layer", "patterns")
    }
    # One adapter has settings of its own, as a Modelfile gives them.
    own = Defaults(Sampling(top_k=40), Penalties(presence=0.5, repetition=1.3, window=8), stop=("q",))
    context = 384 if draft else 1536  # Qwen3.5's template says much about tools
    common = {"precision": "q8", "lens": lens, "max_context": context, "adapters": adapters}
    calm = Engine.load(model, **common, prefix_cache=False, speculation=False)
    busy = common | {"cache_bytes": CACHE_BYTES[request.param], "max_batch": 8}
    first = Engine.load(model, **busy, step_tokens=19, prefix_cache_tokens=64)
    with pytest.MonkeyPatch.context() as patch:
        # A lens is bf16, in which AMX has bits of its own.
        same = kernels.arithmetic(calm.card.kernels, bf16=True)
        others = [each for each in kernels.runnable_variants() if kernels.arithmetic(each, bf16=True) == same]
        patch.setenv(kernels.VARIANT_VARIABLE, others[-1])
        second = Engine.load(model, **busy, step_tokens=48, token_gap_ms=1, draft_model=draft)
    for engine in (calm, first, second):
        engine.card.adapters["patterns"] = replace(engine.card.adapters["patterns"], defaults=own)
    return calm, [first, second]


async def in_a_crowd(engines, requests, chance, seen):
    async with fake_dispatcher(*engines, max_batch=8) as (dispatcher, replicas), serving(dispatcher) as api:

        def count(name):
            return (
                next(family for family in dispatcher.meter.collect() if family.name == name).samples[0].value
            )

        async def kill(replica, after_tokens):
            await until(lambda: answers.done() or count("vllm:generation_tokens") > after_tokens)
            replica.die()
            await until(lambda: not replica.open_streams)
            replica.revive()

        async def hang_up(request):
            with suppress(TimeoutError):
                await asyncio.wait_for(api.post(*request), chance.uniform(0, 0.5))

        answers = asyncio.gather(*(answer(api, *request) for request in requests))
        kills = (kill(replica, chance.randrange(300)) for replica in replicas)
        await asyncio.gather(answers, *kills, *map(hang_up, requests[:4]))
        await until(lambda: all(not e.busy and e.stats.free_pages == e.stats.pages for e in engines))
        seen.update(resumes=count("gemma:resumes"), hits=count("vllm:prefix_cache_hits"))
        return answers.result()


async def test_each_reply_is_the_one_given_alone_and_all_pages_come_back(engines, monkeypatch):
    (calm, busy), seen, step = engines, Counter(), Engine.step

    def step_and_count(engine):
        events = step(engine)
        seen.update(accepted_drafts=sum(len(event.tokens[1:]) for event in events))
        return events

    monkeypatch.setattr(Engine, "step", step_and_count)
    monkeypatch.setattr(speculation, "SPARE_ROWS", 64)  # or a crowd would leave no room for drafts
    monkeypatch.setattr("deployments.router.replica_set.RECONNECT_S", 0.01)
    wanted = {"hits", "preemptions", "resumes"}
    wanted |= {"accepted_drafts", "images"} if calm.card.tower else set()
    wanted |= {"reasoning_content", "tool_calls"} if calm.card.tokenizer.thoughts else set()
    for seed in range(SEEDS + 20):  # what a crowd meets depends on timing, so more come until all is seen
        chance = random.Random(seed)
        requests = [random_request(chance, calm.card) for _ in range(REQUESTS)]
        async with fake_dispatcher(calm) as (dispatcher, _), serving(dispatcher) as api:
            alone = [await answer(api, *request) for request in requests]
        for request, ours, expected in zip(
            requests, await in_a_crowd(busy, requests, chance, seen), alone, strict=True
        ):
            assert ours == expected, (seed, request)
        seen.update(part for part in ("reasoning_content", "tool_calls") if f"'{part}':" in str(alone))
        seen["preemptions"] = sum(engine.stats.preemptions for engine in busy)
        seen["images"] = min(engine.stats.encoded_views for engine in busy)
        if seed + 1 >= SEEDS and set(+seen) == wanted:
            break
    assert set(+seen) == wanted
