"""The screened head, on vocabularies large enough that it leaves most panels out."""

from dataclasses import replace

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.core import loaded_model
from gemma_engine.ops.native import RESCORED_PANELS
from gemma_engine.types import Request, Sampling
from loadtest.bench.screening import compare_heads
from tests.gemma_engine.running import GREEDY, answer, run
from tests.goldens import load_golden

VOCAB = 8 * 16 * RESCORED_PANELS
REQUESTS = [
    Request(str(seed), (2, *range(seed, 40)), 20, Sampling(1.0, 64, 0.95), seed, ignore_eos=True)
    for seed in range(12)
]


@pytest.fixture(scope="module")
def load(tiny_model):
    model = tiny_model("gemma-27b-like", vocab_size=VOCAB)
    return lambda **options: Engine.load(model, precision="q8", **options)


def test_it_gives_the_tokens_of_the_whole_head_alone_and_in_a_batch(load):
    whole, screened = load(screened_head=False), load()
    expected = [answer(reply) for reply in run(whole, *REQUESTS)]
    assert [answer(reply) for reply in run(screened, *REQUESTS)] == expected
    assert [answer(run(screened, request)[0]) for request in REQUESTS] == expected


def test_only_the_panels_that_the_screen_ranks_best_are_computed(load, monkeypatch):
    """A blank screen ranks every panel alike, and ties go to the first."""

    def blank_screen(*arguments):
        weights = load_weights(*arguments)
        return replace(weights, arrays=weights.arrays | {"screen": np.zeros_like(weights.arrays["screen"])})

    load_weights, request = loaded_model.load_weights, replace(REQUESTS[0], sampling=GREEDY)
    monkeypatch.setattr(loaded_model, "load_weights", blank_screen)
    (screened,), (whole,) = (run(load(screened_head=on), request) for on in (True, False))
    assert max(screened.tokens) < 16 * RESCORED_PANELS < max(whole.tokens)


def test_the_screened_head_gives_exact_logits_and_nearly_the_same_distribution(test_models):
    tokens = load_golden("gemma-3-270m")["tokens"][:256]
    report = compare_heads(str(test_models / "gemma-3-270m-q8_0.gguf"), tokens)
    assert report.mean_total_variation < 0.001
    assert report.same_best == 1
    assert np.isclose(report.recall, 1, atol=0.02)
