"""Whatever the mix of features, load and faults, a reply is the one that its request gets alone.

The crowd meets two real engines with small steps, too few pages, prefix caching and speculation, through the
real router and API. One has a draft model, a pace to keep, and other kernels if the CPU has them. They share
a prefix store. Three keys take turns, and try again when they reach their own limits or the router's. The
replicas are cut off in mid-stream, and some clients hang up. All runs in virtual time, so a seed decides
every step, and a failure comes again.
"""

import asyncio
import os
import random
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from pathlib import Path

import pytest

from deployments.router.accounts import Accounts
from deployments.settings import LEAST_ROUTER_BYTES
from gemma_engine import Engine, kernels, speculation
from gemma_engine.core.budget import Pacer
from gemma_engine.core.loaded_model import load_model
from gemma_engine.execution.runner import ModelRunner
from gemma_engine.types import Defaults, EngineOptions, Penalties, Sampling
from loadtest.drills.mix import endless_thought
from loadtest.drills.traffic import LIMITS
from serve_app.api.core.admission import Resources
from serve_app.cli import main
from tests import virtual_time
from tests.fake_engine import counted, fake_dispatcher, until
from tests.goldens import FOLDER
from tests.mixed_requests import RARE_REQUESTS, TOOLS, random_request
from tests.serve_app.api.client import serving
from tests.simulated_service import generation, simulated_service
from tests.tiny_adapters import write_tiny_adapter
from tests.tiny_encoders import PASSAGES, write_tiny_encoder
from tests.tiny_hearing import HEARING_MODELS
from tests.tiny_models import ASSISTANT
from tests.virtual_time import InlineExecutor, in_virtual_time

SEEDS = int(os.environ.get("GEMMA_SERVE_TEST_SEEDS", 2))
REQUESTS = 24
TODAY = "2026-01-02"
KEYS = ("busy", "busy", "busy", "calm", "rare")  # for the requests in turn
KEY_FILE = "busy name=busy max_requests=8\ncalm name=calm\nrare name=rare tokens_per_minute=100"
SHARED = {"today": TODAY, "api_key_env": "CROWD_KEYS", "max_queue": 2}
PROTOCOLS = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat"}
ONE_CALL = {
    "messages": [{"role": "user", "content": "Call."}],
    "tools": TOOLS,
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "seed": 0,
    "max_tokens": 100,
}
REQUEST_BYTES = "serve_app.api.core.admission.admission.REQUEST_BYTES"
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


async def answer(api, route, body, key=None, seen=None):
    """With `seen`, it tries again after a 429, and counts there which limit it met."""
    status, reply = await api.post(route, body, key)
    while status == 429 and seen is not None:
        seen.update(limit for limit in LIMITS if limit in str(reply))
        await asyncio.sleep(20 * virtual_time.TURN_S)
        status, reply = await api.post(route, body, key)
    assert status == 200, reply
    if "data" in reply:
        return reply["data"]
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
    monkeypatch.setenv("CROWD_KEYS", KEY_FILE)
    monkeypatch.setattr("deployments.router.fleet.Accounts", partial(Accounts, hurried_clock))
    monkeypatch.setattr(REQUEST_BYTES, 12 << 20)  # so that a crowd fills a router's memory


@pytest.fixture(autouse=True)
def all_memory_comes_back(monkeypatch):
    made = []

    def least_resources(_):
        made.append(Resources(LEAST_ROUTER_BYTES))
        return made[-1]

    monkeypatch.setattr("serve_app.api.intake.Resources", least_resources)
    yield
    assert {each.memory.total for each in made} == {0}


def hurried_clock():
    """A key's minute lasts sixty turns of an engine."""
    return asyncio.get_running_loop().time() / virtual_time.TURN_S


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

    retrained = write_tiny_adapter("per-layer", tmp_path_factory.mktemp("retrained"), Path(model), seed=1)
    with_retrained = common | {"adapters": adapters | {"retrained": retrained}}
    calm = load(**with_retrained, prefix_cache=False, speculation=False)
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
    return Engine(model, clock=count(step=0.001).__next__)


def crowd_for(chance, card, size):
    """Random requests, of which more are drawn until there is one of each kind that the model takes.

    If it can think, the last is a thought that only its budget can close.
    """
    lacking = PROTOCOLS | {"file_data", *card.adapters}
    lacking |= {"image_url"} if card.tower else set()
    lacking |= {"input_audio", "/v1/audio/transcriptions"} if card.audio_tower else set()
    requests = []
    while lacking or len(requests) < size:
        request = random_request(chance, card)
        kinds = {kind for kind in lacking if repr(kind) in repr(request)}
        if kinds or len(requests) + len(lacking) < size:
            requests.append(request)
            lacking -= kinds
    if card.tokenizer.thoughts:
        plain = {"model": "fake", "prompt": "Why?", "seed": 0, "max_tokens": 24}
        requests += ("/v1/chat/completions", ONE_CALL), endless_thought(plain, card.tokenizer)
    return [*RARE_REQUESTS, *requests]


def has_thought_and_answer(reply):
    (choice,), _ = reply
    return choice["message"]["reasoning_content"] and choice["message"]["content"]


async def alone(model, requests, name="fake"):
    async with (
        fake_dispatcher(new_engine(model), name=name) as (dispatcher, _),
        serving(dispatcher, today=TODAY) as api,
    ):
        return [await answer(api, *request) for request in requests]


async def in_a_crowd(engines, requests, chance, seen):
    async with (
        fake_dispatcher(*engines, max_batch=8, **SHARED) as (dispatcher, replicas),
        serving(dispatcher, **SHARED) as api,
    ):
        total = partial(counted, dispatcher)

        async def kill(replica, after_tokens):
            await until(lambda: answers.done() or total("vllm:generation_tokens") > after_tokens)
            replica.die()
            await until(lambda: not replica.open_streams)
            replica.revive()

        async def hang_up(request):
            try:
                await asyncio.wait_for(api.post(*request, "calm"), chance.uniform(0.01, 0.05))
            except TimeoutError:
                seen.update(["hang-ups"])

        leaving = asyncio.gather(*map(hang_up, requests[-4:]))
        await asyncio.sleep(0.005)  # or the crowd would leave them no room
        answers = asyncio.gather(*(answer(api, *each, key, seen) for each, key in zip(requests, cycle(KEYS))))
        await asyncio.gather(answers, leaving, *(kill(each, chance.randrange(300)) for each in replicas))
        await until(lambda: all(not e.busy and e.stats.free_pages == e.stats.pages for e in engines))
        seen.update(resumes=total("gemma:resumes"), hits=total("vllm:prefix_cache_hits"))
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
    wanted = {"hits", "loaded", "preemptions", "resumes", "hang-ups", "ended_by", "dropped_turns", *LIMITS}
    wanted |= {"accepted_drafts", "images"} if calm.card.tower else set()
    wanted |= {"reasoning_content", "tool_calls"} if calm.card.tokenizer.thoughts else set()
    for seed in range(SEEDS + 20):  # more crowds come until each of those has happened
        chance = random.Random(seed)
        requests = crowd_for(chance, busy[0].card, REQUESTS)
        expected = await alone(calm, requests)
        assert not calm.card.tokenizer.thoughts or has_thought_and_answer(expected[-1])
        replies = await in_a_crowd(engines, requests, chance, seen)
        for request, reply, own in zip(requests, replies, expected, strict=True):
            assert reply == own, (seed, request)
        parts = "reasoning_content", "tool_calls", "ended_by", "dropped_turns"
        seen.update(part for part in parts if re.search(f"'{part}': (?!None)", str(expected)))
        seen["preemptions"] = sum(engine.stats.preemptions for engine in engines)
        seen["loaded"] = min(engine.stats.loaded_tokens for engine in engines)
        seen["store_faults"] = sum(engine.stats.store_faults for engine in engines)
        seen["images"] = min(engine.stats.encoded_spans for engine in engines)
        if seed + 1 >= SEEDS and set(+seen) == wanted:
            break
    assert set(+seen) == wanted


@pytest.mark.parametrize("models", ["gemma-e2b-like"], indirect=True)  # which sees, hears and thinks
@in_virtual_time
async def test_each_reply_is_the_one_given_alone_while_the_service_changes(models, monkeypatch, tmp_path):
    """A model on demand, beside a BERT, has its adapters changed, is cut off, sleeps, and is replaced."""
    calm, (crowded, _) = models
    bert = load_model(str(write_tiny_encoder("bert", tmp_path / "bert")), EngineOptions(max_batch=2))
    loaded = {"fake-0": crowded, "fake-1": calm, "bert": bert}
    for model in (crowded, calm):  # a change of adapters replaces them
        monkeypatch.setattr(model.runner, "programs", model.runner.programs)
    programs = {id: model.runner.programs for id, model in loaded.items()}
    monkeypatch.setattr(virtual_time, "TURN_S", 0.02)

    chance = random.Random(0)
    chats = crowd_for(chance, crowded.card, REQUESTS // 2)
    texts = [("/v1/embeddings", {"model": "bert", "input": PASSAGES[start:5]}) for start in range(3)]
    requests = [*texts, *chats]
    long = {"model": "per-layer", "prompt": "a", "max_tokens": 300, "ignore_eos": True, "seed": 0}
    [old_long] = await alone(calm, [("/v1/completions", long)])
    old = [*await alone(bert, texts, name="bert"), *await alone(calm, chats)]
    new = list(old)
    for number, (route, body) in enumerate(requests):
        if body.get("model") == "per-layer":
            [new[number]] = await alone(calm, [(route, body | {"model": "retrained"})])
    assert new != old and has_thought_and_answer(old[-1])

    first_adapters = {"patterns": "patterns", "per-layer": "per-layer"}  # their keys, by name
    later_adapters = {"patterns": "patterns", "per-layer": "retrained", "added": "retrained"}
    seen = Counter()
    engines = []

    def lineup(id, adapter_keys):
        places = {name: calm.options.adapters[key] for name, key in adapter_keys.items()}
        each = generation(id, adapters=places, max_batch=8, on_demand=True, idle_s=0.5)
        return each.model_copy(update={"adapter_keys": adapter_keys}), generation("bert", max_batch=2)

    def load(generation):
        model = loaded[generation.id]
        model.runner.programs = programs[generation.id]
        engines.append(new_engine(model, tmp_path / "store" if model is crowded else None))
        return engines[-1]

    def crowd(api):
        return asyncio.gather(*(answer(api, *each, key, seen) for each, key in zip(requests, cycle(KEYS))))

    def is_busy():
        return any(service.engine(id).busy for id in service.running() if id != "bert")

    def is_asleep():
        return list(service.running()) == ["bert"]

    def is_routed(name):
        routed = (fleet.roster.routed["fake"] for fleet in service.fleets)
        return all(name in dispatcher.entry.generation.adapter_keys for dispatcher in routed)

    async def change_the_adapters_and_cut_the_replica_off():
        across = asyncio.create_task(answer(service.apis[1], "/v1/completions", long, "calm"))
        await service.until(is_busy)
        answers = crowd(service.api)
        service.deploy(*lineup("fake-0", later_adapters))
        await service.until(partial(is_routed, "added"))
        assert not across.done() and not answers.done()
        (replica,) = service.replicas["fake-0"].values()
        replica.die()
        await until(lambda: not replica.open_streams)
        replica.revive()
        assert await across == old_long
        assert all(reply in either for reply, *either in zip(await answers, old, new, strict=True))
        assert sum(counted(fleet.roster.routed["fake"], "gemma:resumes") for fleet in service.fleets) > 1
        number = next(number for number, reply in enumerate(new) if reply != old[number])
        route, body = requests[number]
        assert await answer(service.api, route, body | {"model": "added"}, "calm") == new[number]

    async def cancel_a_request_and_replace_the_model():
        other = asyncio.create_task(service.api.post("/v1/completions", long, "calm"))
        await service.until(is_busy)
        (id,) = service.fleets[0].requests
        answers = crowd(service.apis[1])
        assert await service.fleets[1].cancel(id)
        await service.until(lambda: engines[-1].stats.loaded_tokens)
        await service.change(*lineup("fake-1", later_adapters))
        assert (await other)[0] == 410 and is_busy()
        assert await answers == new

    first = lineup("fake-0", first_adapters)
    async with simulated_service(*first, load=load, load_s=0.5, routers=2, **SHARED) as service:
        await change_the_adapters_and_cut_the_replica_off()
        await service.until(is_asleep)
        monkeypatch.setattr(REQUEST_BYTES, 32 << 20)  # now the memory is full before the queue is
        await cancel_a_request_and_replace_the_model()
    assert service.started[:4] == ["bert", "fake-0", "fake-0", "fake-1"]  # for those that tried again
    assert set(seen) == set(LIMITS)
    assert not any(engine.stats.store_faults for engine in engines)


@pytest.mark.parametrize("models", ["gemma-e2b-like"], indirect=True)  # whose drafter remembers nothing
def test_a_seed_decides_every_step(models, monkeypatch, tmp_path_factory):
    _, busy = models
    run = ModelRunner.run

    @in_virtual_time
    async def steps_of(seed):
        steps = []

        def record_and_run(runner, plan):
            steps.append((id(runner), [(chunk.start, chunk.tokens) for chunk in plan]))
            return run(runner, plan)

        monkeypatch.setattr(ModelRunner, "run", record_and_run)
        chance = random.Random(seed)
        requests = [random_request(chance, busy[0].card) for _ in range(REQUESTS // 2)]
        store = tmp_path_factory.mktemp("store")
        await in_a_crowd([new_engine(model, store) for model in busy], requests, chance, Counter())
        return steps

    assert steps_of(0) == steps_of(0) != steps_of(1)
