import pytest

from deployments.settings import ModelSettings
from deployments.sizing import with_memory
from gemma_engine import ModelError
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.system.memory import GIB
from gemma_engine.types import EngineOptions


def plan(size, gib, **options):
    return plan_memory(open_checkpoint(f"random:{size}"), EngineOptions(**options), int(gib * GIB))


@pytest.mark.parametrize(("size", "gib"), [("270m", 0.10), ("4b", 2.63), ("27b", 10.57)])
def test_local_layers_hold_only_their_window(size, gib):
    assert plan(size, 256, max_batch=1, step_tokens=1, images=False).cache_bytes / GIB == pytest.approx(
        gib, abs=0.01
    )


def test_a_cache_larger_than_the_batch_needs_holds_more_long_prompts():
    """By default 27B's takes 37 GiB, of which 10 hold two such prompts. A token then costs 80 + 52 KiB."""
    default, large = plan("27b", 256).layout, plan("27b", 256, cache_bytes=64 * GIB).layout
    assert (default.sequences_of(60_000), large.sequences_of(60_000)) == (2, 5)
    assert large.sequences_of(1024) >= EngineOptions().max_batch


def test_the_context_shrinks_to_fit_unless_it_was_asked_for():
    fitted = plan("27b", 22, precision="q4")
    assert 2048 < fitted.context < 131072
    assert fitted.total_bytes < 22 * GIB
    with pytest.raises(ModelError, match=r"Too little memory.*22\.0 GiB are available.*--max-context"):
        plan("27b", 22, precision="q4", max_context=131072)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_context": 40000}, "context is 32768"),
        ({"max_context": 4096, "cache_bytes": 10**6}, "cannot hold one sequence of 4096"),
        ({"cache_bytes": 100 * GIB}, "Too little memory"),
    ],
)
def test_what_cannot_fit_is_refused(options, message):
    with pytest.raises(ModelError, match=message):
        plan("270m", 8, **options)


def test_a_preset_is_planned_with_its_real_tokenizer_and_a_random_model_without():
    def planned(name):
        return with_memory(ModelSettings(model=name, precision="q8"))[1]

    assert planned("gemma-4-e2b") - planned("random:gemma-4-e2b") == pytest.approx(GIB / 4, rel=0.05)
