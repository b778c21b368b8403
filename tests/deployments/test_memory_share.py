"""With no flags, earlier prompts may fill a replica's share of the machine, but no more than is free."""

import pytest

from deployments.settings import ModelSettings, Settings
from deployments.sizing import known_shape, pinned, plan_replica, with_memory, with_memory_share
from gemma_engine import Engine
from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.scheduler import Scheduler
from gemma_engine.core.sequence import Sequence, SequenceGroup
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.system.memory import GIB
from gemma_engine.types import Request, SequenceId
from serve_app.cli.preparation import Memory, prepare
from tests.gemma_engine.running import run


def cached_tokens(scheduler, prompt):
    """Reads the prompt with no model, and gives where that began."""
    scheduler.add(SequenceGroup((Sequence(SequenceId("a"), prompt, len(prompt) - 1),)))
    starts = []
    while plan := scheduler.schedule():
        starts.append(plan[0].start)
        scheduler.update(plan, {})
    scheduler.remove("a")
    return starts[0]


@pytest.mark.parametrize("chats", [2, 12])
def test_long_chats_that_take_turns_stay_cached_with_default_flags(chats):
    model = prepare(
        Settings(models=[{"model": "random:gemma-4-e2b"}]), Memory(20 * GIB, GIB), fills_machine=True
    ).settings.models[0]
    options = (
        model.engine_options.replace(memory_share=12 * GIB) if model.replicas > 1 else model.engine_options
    )
    layout = plan_memory(open_checkpoint(model.model), options, 20 * GIB).layout
    cache = CacheManager(layout, options)
    cache.allow_spare_pages(True)
    scheduler = Scheduler(cache, options.max_batch, options.step_size)
    assert [cached_tokens(scheduler, [chat] * 60_000) for chat in range(chats)] == [0] * chats
    assert [cached_tokens(scheduler, [chat] * 60_050) for chat in range(chats)] == [60_000] * chats


def planned(gib=128, cores=32, **settings):
    model, checkpoint = known_shape(ModelSettings(model="gemma-4-26b-a4b", precision="q8", **settings))
    model = with_memory_share(model, gib * GIB, cores)
    return model, checkpoint, plan_replica(model, checkpoint, gib * GIB)


@pytest.mark.parametrize(
    ("threads", "share"), [(32, 118.6), (16, 59.3)]
)  # of 0.95 * 128, less Ray and a router
def test_a_replica_has_as_much_of_the_memory_as_of_the_cores(threads, share):
    *_, plan = planned(threads=threads)
    left = share * GIB - (plan.total_bytes - plan.cache_bytes)
    assert plan.cache_bytes + plan.layout.spare_bytes == pytest.approx(0.9 * left, rel=0.01)


@pytest.mark.parametrize("settings", [{"cache_bytes": "20GiB"}, {"prefix_cache": False}, {"threads": 4}])
def test_no_spare_room_is_planned_where_none_is_wanted_or_left(settings):
    assert planned(**settings)[-1].layout.spare_bytes == 0


def test_a_number_of_tokens_still_bounds_the_growth():
    layout = planned(prefix_cache_tokens=32_768)[-1].layout
    assert max(group.spare_pages for group in layout.groups) == 32_768 // 16


def test_a_replacement_starts_on_a_machine_that_has_filled_up_since():
    model, checkpoint, plan = planned()
    later = plan_memory(checkpoint, pinned(model, plan).engine_options, plan.total_bytes + GIB)
    assert (later.context, later.cache_bytes) == (plan.context, plan.cache_bytes)


def test_a_deployed_replica_is_left_to_find_its_own_share():
    model, _ = with_memory(ModelSettings(model="1b", threads=8))
    assert with_memory_share(model, 60 * GIB, 32).memory_share == 13.5 * GIB


@pytest.mark.parametrize(("is_free", "cached"), [(True, 496), (False, 0)])
def test_spare_pages_are_taken_only_while_the_machine_has_memory(tiny_model, monkeypatch, is_free, cached):
    monkeypatch.setattr("gemma_engine.core.engine.has_memory_to_spare", lambda: is_free)
    engine = Engine.load(tiny_model("qwen3"), max_batch=1, max_context=512, memory_share=GIB)
    replies = [run(engine, Request("a", (token,) * 500, 1))[0] for token in (1, 2, 3, 1)]
    assert replies[-1].cached_tokens == cached
