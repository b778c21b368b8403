"""Whatever the mix of features, load and faults, a reply is the one that its request gets alone.

The crowd meets two real engines with small steps, too few pages, prefix caching and speculation, through the
real router and API. One has a draft model, a pace to keep, and other kernels if the CPU has them. They share
a prefix store. Three keys take turns, the replicas are cut off in mid-stream, and some clients hang up. All
runs in virtual time, so a seed decides every step, and a failure comes again.
"""

import asyncio
import itertools
import os
import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from gemma_engine import Engine, kernels, speculation
from gemma_engine.core.budget import Pacer
from gemma_engine.core.loaded_model import load_model
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.types import Defaults, EngineOptions, Penalties, Sampling
from serve_app.cli import main
from tests.fake_engine import counted, fake_dispatcher, until
from tests.goldens import FOLDER
from tests.mixed_requests import RARE_REQUESTS, random_request
from tests.serve_app.api.client import serving
from tests.simulated_service import generation, simulated_service
from tests.tiny_adapters import write_tiny_adapter
from tests.tiny_hearing import HEARING_MODELS
from tests.tiny_models import ASSISTANT
from tests.virtual_time import InlineExecutor, in_virtual_time

SEEDS = int(os.environ.get("GEMMA_SERVE_TEST_SEEDS", 2))
REQUESTS = 24
TODAY = "2026-01-02"
KEYS = ("busy", "busy", "busy", "calm", "rare")  # that a request may have
DRAFTERS = {
    "gemma-27b-like": "gemma-27b-like",
    "gemma-e2b-like": ASSISTANT,
    "gemma-26b-like": "gemma-26b-like",
    "hybrid": None,
}
MODELS = (
    "gemma-27b-like",
    "gemma-e2b-like",
    pytest.param("gemma-26b-like", marks=pytest.mark.slow),
    pytest.param("hybrid", marks=pytest.mark.slow),
)
PRECISIONS = {"gemma-27b-like": "int8", "gemma-e2b-like": "q8", "gemma-26b-like": "bf16", "hybrid": "q8"}
# Room for the two sequences of the longest guided request, and for little more.
CACHE_BYTES = {
    "gemma-27b-like": 1_150_000,
    "gemma-e2b-like": 590_000,
    "gemma-26b-like": 860_000,
    "hybrid": 2_300_000,
}


async def answer(api, route, body, key=None):
    reply = await api.ok(route, body, key)
    if "done" in reply:  # the rest is times
        return {
            key: reply.get(key) for key in ("message", "eval_count", "prompt_eval_count", "dropped_turns")
        }
    if "file" in body:
        return reply["text"], reply["usage"]
    if "choices" not in reply:  # the rest has random ids, and says how much was cached
        items = [item | {"id": None} for item in reply.get("output", ())]
        return reply.get("answers") or (items, reply.get("content"), reply["usage"]["output_tokens"])
    reply["usage"].pop("prompt_tokens_details", None)  # how much was cached is all that may differ
    return reply["choices"], reply["usage"]


@pytest.fixture(autouse=True)
def crowded_conditions(monkeypatch):
    for module in ("core.preparation", "core.span_encoder", "cache.store.store"):
        monkeypatch.setattr(f"gemma_engine.{module}.ThreadPoolExecutor", InlineExecutor)
    # These prompts are too short for the store, and too quick to compute.
    monkeypatch.setattr("gemma_engine.cache.sections.SECTION_PAGES", 2)
    monkeypatch.setattr(Pacer, "seconds_to_read", lambda _, positions: len(positions))
    monkeypatch.setattr(speculation, "SPARE_ROWS", 64)  # or a crowd would leave no room for drafts
    monkeypatch.setattr("deployments.router.replica_set.RECONNECT_S", 0.01)
    monkeypatch.setattr("deployments.router.placement.TURN_TOKENS", 8)
    monkeypatch.setenv("CROWD_KEYS", "\n".join(KEYS))


@pytest.fixture(scope="module", params=MODELS)
def models(request, seeing_model, hearing_model, hybrid_model, tiny_model, tmp_path_factory):
    write = hearing_model if request.param in HEARING_MODELS else seeing_model
    model = str(hybrid_model if request.param == "hybrid" else write(request.param))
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
    common = {
        "precision": PRECISIONS[request.param],
        "lens": lens,
        "max_context": context,
        "adapters": adapters,
    }

    def load(**options):
        return load_model(model, EngineOptions(**options))

    calm = load(**common, prefix_cache=False, speculation=False)
    busy = common | {"cache_bytes": CACHE_BYTES[request.param], "max_batch": 8}
    first = load(**busy, step_tokens=19, prefix_cache_tokens=64)
    with pytest.MonkeyPatch.context() as patch:
        # With bf16 dots, AMX has bits of its own.
        same = kernels.arithmetic(calm.card.kernels, True)
        others = [each for each in kernels.runnable_variants() if kernels.arithmetic(each, True) == same]
        patch.setenv(kernels.VARIANT_VARIABLE, others[-1])
        second = load(**busy, step_tokens=48, token_gap_ms=1, draft_model=draft)
    for each in (calm, first, second):
        each.card.adapters["patterns"] = replace(each.card.adapters["patterns"], defaults=own)
    return calm, [first, second]


def new_engine(model, store=None):
    """With an empty cache, and a clock that moves by a millisecond each time that it is read."""
    model = replace(model, options=model.options.replace(prefix_store=store))
    return Engine(model, clock=itertools.count(step=0.001).__next__)


async def alone(model, requests):
    async with fake_dispatcher(new_engine(model)) as (dispatcher, _), serving(dispatcher, today=TODAY) as api:
        return [await answer(api, *request) for request in requests]


async def in_a_crowd(engines, requests, chance, seen):
    async with (
        fake_dispatcher(*engines, max_batch=8) as (dispatcher, replicas),
        serving(dispatcher, today=TODAY, api_key_env="CROWD_KEYS") as api,
    ):
        count = partial(counted, dispatcher)

        async def kill(replica, after_tokens):
            await until(lambda: answers.done() or count("vllm:generation_tokens") > after_tokens)
            replica.die()
            await until(lambda: not replica.open_streams)
            replica.revive()

        async def hang_up(request):
            with suppress(TimeoutError):
                await asyncio.wait_for(api.post(*request, KEYS[0]), chance.uniform(0, 0.2))

        answers = asyncio.gather(*(answer(api, *request, chance.choice(KEYS)) for request in requests))
        kills = (kill(replica, chance.randrange(300)) for replica in replicas)
        await asyncio.gather(answers, *kills, *map(hang_up, requests[:4]))
        await until(lambda: all(not e.busy and e.stats.free_pages == e.stats.pages for e in engines))
        seen.update(resumes=count("gemma:resumes"), hits=count("vllm:prefix_cache_hits"))
        return answers.result()


@in_virtual_time
async def test_each_reply_is_the_one_given_alone_and_all_pages_come_back(models, monkeypatch, tmp_path):
    calm, busy = models
    engines = [new_engine(model, tmp_path) for model in busy]
    seen = Counter()
    step = Engine.step

    def step_and_count(engine):
        events = step(engine)
        seen.update(accepted_drafts=sum(len(event.tokens[1:]) for event in events))
        return events

    monkeypatch.setattr(Engine, "step", step_and_count)
    wanted = {"hits", "loaded", "preemptions", "resumes", "ended_by", "dropped_turns", "file_data"}
    wanted |= {"accepted_drafts", "images"} if calm.card.tower else set()
    wanted |= {"input_audio", "transcriptions"} if calm.card.audio_tower else set()
    wanted |= {"reasoning_content", "tool_calls"} if calm.card.tokenizer.thoughts else set()
    for seed in range(SEEDS + 20):  # more crowds come until each of those has happened
        chance = random.Random(seed)
        requests = [random_request(chance, calm.card) for _ in range(REQUESTS)]
        requests += RARE_REQUESTS
        expected = await alone(calm, requests)
        replies = await in_a_crowd(engines, requests, chance, seen)
        for request, reply, own in zip(requests, replies, expected, strict=True):
            assert reply == own, (seed, request)
        parts = "reasoning_content", "tool_calls", "ended_by", "dropped_turns"
        seen.update(part for part in parts if re.search(f"'{part}': (?!None)", str(expected)))
        seen.update(part for part in ("input_audio", "file_data", "transcriptions") if part in str(requests))
        seen["preemptions"] = sum(engine.stats.preemptions for engine in engines)
        seen["loaded"] = min(engine.stats.loaded_tokens for engine in engines)
        seen["store_faults"] = sum(engine.stats.store_faults for engine in engines)
        seen["images"] = min(engine.stats.encoded_spans for engine in engines)
        if seed + 1 >= SEEDS and set(+seen) == wanted:
            break
    assert set(+seen) == wanted


@pytest.mark.parametrize("models", ["gemma-27b-like"], indirect=True)
@in_virtual_time
async def test_each_reply_is_the_one_given_alone_while_the_service_changes(models, tmp_path):
    """The model is on demand, gains an adapter, and is replaced. An operator cancels others."""
    calm, (crowded, _) = models
    busy = crowded, calm  # the two generations
    places = calm.options.adapters
    chance = random.Random(0)
    requests = [*(random_request(chance, calm.card) for _ in range(REQUESTS)), *RARE_REQUESTS]
    expected = await alone(calm, requests)
    spare = str(write_tiny_adapter("plain", tmp_path / "spare", Path(calm.adapters.base.source)))
    programs = [model.runner.programs for model in busy]

    def version(number, **more):
        each = generation(f"fake-{number}", adapters=places | more, max_batch=8, on_demand=True, idle_s=0.5)
        return each.model_copy(update={"adapter_keys": {name: name for name in each.model.adapters}})

    def load(generation):
        number = int(generation.id[-1])
        busy[number].runner.programs = programs[number]
        return new_engine(busy[number], None if number else tmp_path / "store")

    async def crowd(during):
        answers = asyncio.gather(*(answer(chance.choice(service.apis), *request) for request in requests))
        await service.until(is_busy)
        await during()
        assert await answers == expected

    def is_busy():
        return any(service.engine(id).busy for id in service.running())

    async def add_an_adapter():
        await service.change(version(0, spare=spare))
        assert is_busy() and "spare" in service.engine("fake-0").card.adapters

    async def replace_the_model_and_cancel_a_request():
        other = service.api.post(
            "/v1/completions", {"prompt": "a", "max_tokens": 300, "ignore_eos": True}, None
        )
        async with asyncio.TaskGroup() as group:
            before = set(service.fleets[0].requests)
            reply = group.create_task(other)
            await until(lambda: service.fleets[0].requests.keys() - before)
            await service.fleets[1].cancel(*service.fleets[0].requests.keys() - before)
        await service.change(version(1))
        assert reply.result()[0] == 410 and is_busy()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tests.virtual_time.TURN_S", 0.02)
            async with simulated_service(
                version(0), load=load, load_s=0.5, routers=2, today=TODAY
            ) as service:
                for during in (
                    add_an_adapter,
                    replace_the_model_and_cancel_a_request,
                    partial(asyncio.sleep, 0),
                ):
                    await crowd(during)
                    await service.until(lambda: not service.running())
            assert service.started == ["fake-0", "fake-0", "fake-1"]
    finally:
        for model, own in zip(busy, programs, strict=True):
            model.runner.programs = own


@pytest.mark.parametrize("models", ["gemma-e2b-like"], indirect=True)  # whose drafter remembers nothing
def test_a_seed_decides_every_step(models, monkeypatch, tmp_path_factory):
    calm, busy = models
    run = ModelRunner.run

    @in_virtual_time
    async def steps_of(seed):
        steps = []

        def record_and_run(runner, plan):
            steps.append((id(runner), [(chunk.start, chunk.tokens) for chunk in plan]))
            return run(runner, plan)

        monkeypatch.setattr(ModelRunner, "run", record_and_run)
        chance = random.Random(seed)
        requests = [random_request(chance, calm.card) for _ in range(REQUESTS)]
        store = tmp_path_factory.mktemp("store")
        await in_a_crowd([new_engine(model, store) for model in busy], requests, chance, Counter())
        return steps

    assert steps_of(0) == steps_of(0) != steps_of(1)
