from dataclasses import replace

import jax
import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.types import Intervention, Request, Watch
from tests.gemma_engine.running import GREEDY, answer, run
from tests.goldens import load_golden

GOLDEN = load_golden("lens")["tiny"]
PLAIN = Request("plain", tuple(GOLDEN["tokens"]), 20, GREEDY, ignore_eos=True, logprobs=2)
STEER = Intervention("steer", (300,), (4, 10), 0.5, jacobian=True)


def edited(*interventions, **fields):
    return replace(PLAIN, **{"id": "edited", "interventions": interventions} | fields)


@pytest.mark.parametrize("ops", ["native", "reference"])
def test_edits_match_hooks_in_transformers(model, lens_file, ops):
    engine = Engine.load(
        model, lens=str(lens_file), ops=ops, max_context=64, step_tokens=16, max_batch=8, bf16_dots=False
    )
    requests = []
    for index, case in enumerate(GOLDEN["edits"]):
        kind, tokens, alpha = case["edit"]
        edit = Intervention(kind, tuple(tokens), (4, 10), alpha, case["jacobian"])
        requests.append(edited(edit, id=str(index), max_tokens=0, prompt_logprobs=True))
    unedited = load_golden("gemma-27b-like")["logprobs"][:47]
    for reply, case in zip(run(engine, *requests), GOLDEN["edits"], strict=True):
        assert [each.value for each in reply.prompt_logprobs] == pytest.approx(case["logprobs"], abs=0.03)
        assert unedited != pytest.approx(case["logprobs"], abs=0.1)


@pytest.mark.parametrize(("kind", "tokens"), [("steer", (300,)), ("ablate", (300,)), ("swap", (300, 41))])
def test_an_alpha_of_zero_changes_nothing(tiny, kind, tokens):
    plain, zero = run(tiny, PLAIN, edited(Intervention(kind, tokens, (4, 10, 12), 0, jacobian=True)))
    assert answer(zero) == answer(plain)


def test_nothing_is_left_along_an_ablated_direction(tiny, monkeypatch):
    states, read = [], tiny._model.lens.read
    monkeypatch.setattr(tiny._model.lens, "read", lambda seen, rows: states.extend(rows) or read(seen, rows))
    direction = tiny._model.editor.direction(300, 10, True)

    def cosines(alpha):
        states.clear()
        run(tiny, edited(Intervention("ablate", (300,), (10,), alpha, jacobian=True), watch=Watch((10,), 0)))
        return np.abs(np.array(states) @ direction) / np.linalg.norm(states, axis=1)

    assert cosines(0).max() > 0.1
    assert cosines(1).max() < 1e-6


def test_a_plain_request_is_the_same_beside_and_after_an_edited_one(model, lens_file):
    [alone] = run(Engine.load(model, introspection=False), PLAIN)
    engine = Engine.load(model, lens=str(lens_file))
    [first] = run(engine, edited(STEER))
    steered, beside = run(engine, edited(STEER), PLAIN)
    [last], [after] = run(engine, edited(STEER)), run(engine, PLAIN)
    assert answer(beside) == answer(after) == answer(alone)
    assert answer(first) == answer(steered) == answer(last)
    assert steered.tokens != alone.tokens
    assert [reply.cached_tokens for reply in (beside, last, after)] == [0, 0, 32]


def test_an_edit_that_overflows_harms_nobody_else(model):
    engine = Engine.load(model, max_batch=2, max_context=80, prefix_cache=False)
    [alone] = run(engine, PLAIN)
    wild = Intervention("ablate", (300,), tuple(range(13)), 100)
    failed, beside = run(engine, edited(wild, wild, wild, wild), PLAIN)
    assert "not finite" in failed.error
    assert {repr(answer(r)) for r in (beside, *run(engine, PLAIN, replace(PLAIN, id="b")))} == {
        repr(answer(alone))
    }


def test_nothing_is_compiled(model, lens_file):
    engine, compilations = Engine.load(model, lens=str(lens_file)), []

    def listen(event, *_, **__):
        compilations.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(engine, edited(STEER, watch=Watch((4, 12), 0, True)), edited(id="b", watch=Watch((1, 2, 3), 40)))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compilations
