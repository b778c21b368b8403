import math
from dataclasses import replace

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.lens.band import band, layers_to_edit, layers_to_watch
from gemma_engine.lens.card import LensCard
from gemma_engine.lens.words import single_token_forms
from gemma_engine.models import PRESETS
from gemma_engine.types import Request, Watch
from tests.gemma_engine.running import GREEDY, answer, run
from tests.goldens import load_golden

GOLDEN = load_golden("lens")
PROMPT = tuple(GOLDEN["tiny"]["tokens"])
LAYERS = tuple(range(13))


def watching(id, watch, max_tokens=6, **fields):
    return Request(id, PROMPT, max_tokens, GREEDY, ignore_eos=True, watch=watch, **fields)


def assert_same_top(top, expected, tolerance):
    assert top[0][0] == expected[0][0]
    assert [p for _, p in top] == pytest.approx([p for _, p in expected], rel=tolerance, abs=1e-6)


def test_the_logit_lens_matches_transformers_on_gemma(test_models):
    engine = Engine.load(test_models / "gemma-3-270m-hf", max_batch=1, max_context=64, bf16_dots=False)
    tokenizer, golden = engine.card.tokenizer, GOLDEN["gemma"]
    prompt = tokenizer.encode_prompt(golden["prompt"]).tokens
    watch = Watch(tuple(range(18)), len(prompt) - 3, pinned=(single_token_forms(tokenizer, "paris", ""),))
    [reply] = run(engine, Request("a", prompt, 0, watch=watch))
    for column, expected in zip(reply.columns, golden["last_columns"], strict=True):
        for cell, wanted in zip(column.cells, expected, strict=True):
            assert_same_top(cell.top, wanted["top"], 0.03)
            assert cell.ranks[0] == pytest.approx(wanted["rank"], rel=0.02, abs=1)
    assert reply.columns[-1].cells[-1].ranks == (0,)


@pytest.mark.parametrize("ops", ["native", "reference"])
def test_the_jacobian_lens_matches_transformers(model, lens_file, ops):
    engine = Engine.load(model, lens=str(lens_file), ops=ops, max_context=64, step_tokens=16, bf16_dots=False)
    [reply] = run(engine, watching("a", Watch((4, 10, 11), len(PROMPT) - 1, jacobian=True), max_tokens=1))
    for cell, expected in zip(reply.columns[0].cells, GOLDEN["tiny"]["jacobian_column"], strict=True):
        assert_same_top(cell.top, expected, 0.03)


@pytest.mark.parametrize("jacobian", [False, True])
def test_the_last_layer_is_the_models_own_output(tiny, jacobian):
    watch = Watch((12,), 0, jacobian, top_k=3)
    [reply] = run(tiny, watching("a", watch, logprobs=3, prompt_logprobs=True))
    assert [(c.position, c.token) for c in reply.columns] == list(enumerate([*PROMPT, *reply.tokens[:-1]]))
    for column, logprob in zip(reply.columns, reply.prompt_logprobs + reply.logprobs, strict=True):
        assert column.cells[0].top == tuple(
            (t, pytest.approx(math.exp(v), rel=1e-12)) for t, v in logprob.top
        )


def test_watching_changes_nothing_else(tiny):
    plain, watched = run(tiny, watching("a", None, logprobs=2), watching("b", Watch(LAYERS, 0), logprobs=2))
    assert answer(plain) == answer(replace(watched, columns=[]))


def test_ranks_and_words_only_keep_the_whole_vocabulary(tiny):
    everything = Watch((7,), len(PROMPT) - 1, top_k=512)
    words = replace(everything, top_k=4, words_only=True, pinned=((5,), (5, 300, 41)))
    tiny._model.lens._words = np.arange(400, 512)  # its own words all have two letters
    whole, filtered = (
        r.columns[0].cells[0] for r in run(tiny, watching("a", everything), watching("b", words))
    )
    del tiny._model.lens._words
    order = [token for token, _ in whole.top]
    assert sum(p for _, p in whole.top) == pytest.approx(1)
    assert filtered.top == tuple(entry for entry in whole.top if entry[0] >= 400)[:4]
    assert filtered.ranks == (order.index(5), min(map(order.index, (5, 300, 41))))


def test_cells_count_against_the_steps_budget(model, tiny):
    request = watching("a", Watch(LAYERS, 0))
    [expected] = run(tiny, request)
    for step_tokens, positions_in_a_step in ((56, 4), (5, 1)):
        engine = Engine.load(model, step_tokens=step_tokens, max_context=64)
        engine.add(request)
        steps = 1
        while not (events := engine.step()):
            steps += 1
        assert steps == len(PROMPT) // positions_in_a_step
        assert events[0].columns == expected.columns[: len(PROMPT)]


def test_a_prefix_hit_stops_short_of_the_first_column(tiny):
    run(tiny, watching("warm", None))
    [reply] = run(tiny, watching("a", Watch((3,), 20)))
    assert (reply.cached_tokens, reply.columns[0].position) == (16, 20)


@pytest.mark.parametrize(("size", "edges"), [("270m", (10, 16)), ("1b", (11, 24)), ("27b", (23, 56))])
def test_the_default_layers_include_the_ends_and_the_bands_edges(size, edges):
    config = PRESETS[size].config
    layers = layers_to_watch(LensCard(len(config.layers), band(config)), jacobian=False)
    assert band(config) == edges
    assert len(layers) == 12
    assert {0, *edges, len(config.layers) - 1} <= set(layers)


def test_edits_default_to_what_a_lens_covers():
    assert layers_to_edit(LensCard(30, (19, 26), (25, 26, 27, 29)), jacobian=True) == (25, 26)
    assert layers_to_edit(LensCard(30, (19, 26), (27, 28, 29)), jacobian=True) == (27, 28)
