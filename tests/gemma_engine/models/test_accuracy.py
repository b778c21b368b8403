"""The engine against float32 transformers. tests/e2e repeats the real models' bounds over HTTP."""

import pytest

from gemma_engine import Engine
from gemma_engine.kernels import VARIANT_VARIABLE
from tests.gemma_engine.running import greedy, prompt_errors
from tests.goldens import load_golden
from tests.goldens.bounds import GEMMA4_BOUNDS, USUAL_BOUNDS
from tests.tiny_models import TINY_MODELS


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize("ops", ["native", "portable", pytest.param("reference", marks=pytest.mark.slow)])
def test_tiny_models(tiny_model, monkeypatch, name, ops):
    if ops == "portable":
        monkeypatch.setenv(VARIANT_VARIABLE, "portable")
    engine = Engine.load(
        tiny_model(name), ops=ops.replace("portable", "native"), step_tokens=48, max_batch=2, bf16_dots=False
    )
    golden = load_golden(name)
    errors = prompt_errors(engine, golden)
    bounds = GEMMA4_BOUNDS.get(name, USUAL_BOUNDS)
    assert errors.mean() < bounds.mean
    assert errors.max() < bounds.worst
    assert greedy(engine, golden) == golden["greedy"]


@pytest.mark.parametrize(("precision", "differs"), [("bf16", True), ("q8", False)])
def test_bf16_dots_are_in_the_fingerprint_only_where_they_change_the_bits(tiny_model, precision, differs):
    """At q8, this model's one bf16 matrix is its router, which is always multiplied in float32."""
    golden = load_golden(name := "gemma-26b-like")
    on, off = (
        Engine.load(tiny_model(name), precision=precision, bf16_dots=dots, max_batch=1, introspection=False)
        for dots in (True, False)
    )
    assert (prompt_errors(on, golden) != prompt_errors(off, golden)).any() == differs
    assert (on.card.fingerprint != off.card.fingerprint) == differs


@pytest.mark.slow
def test_real_gemma_matches_at_every_position_of_three_windows(test_models):
    engine = Engine.load(test_models / "gemma-3-270m-hf", max_batch=1, bf16_dots=False)
    golden = load_golden("gemma-3-270m")
    errors = prompt_errors(engine, golden)
    assert len(errors) > 3 * 512
    assert errors.mean() < 0.0006
    assert errors.max() < 0.015
    assert greedy(engine, golden) == golden["greedy"]


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.01), ("int8", 0.06)])
@pytest.mark.slow
def test_real_gemma_with_rounded_activations(test_models, precision, bound):
    engine = Engine.load(test_models / "gemma-3-270m-hf", precision=precision, max_batch=1)
    assert engine.card.precision == precision
    assert bound / 3 < prompt_errors(engine, load_golden("gemma-3-270m")).mean() < bound


@pytest.mark.parametrize(("kind", "precision"), [("q4_0", "q4"), ("q4_k_m", "q5_0")])
@pytest.mark.slow
def test_quantised_files_lose_only_the_rounding_to_eight_bits(test_models, kind, precision):
    engine = Engine.load(test_models / f"gemma-3-270m-{kind}.gguf", max_batch=1)
    assert engine.card.precision == precision
    golden = load_golden(f"gemma-3-270m-{kind}")
    golden = {"tokens": golden["tokens"][:601], "logprobs": golden["logprobs"][:600]}
    assert prompt_errors(engine, golden).mean() < 0.08
