"""Workspace off, against hooks in transformers."""

import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.lens.reader import LensReader
from gemma_engine.lens.workspace import AblatingTap
from gemma_engine.types import Cell, Column, Intervention, Request, Watch, WorkspaceOff
from serve_app.cli import main
from tests.fake_engine import fake_dispatcher
from tests.gemma_engine.running import answer, drain, prompt_errors, run
from tests.goldens import FOLDER, load_golden
from tests.serve_app.api.client import serving

GOLDEN, LAYERS = load_golden("workspace"), (4, 10)
PROMPT = tuple(GOLDEN["logit"]["tokens"])


@pytest.fixture(scope="module")
def load(tiny_model, tmp_path_factory):
    model, lens = str(tiny_model("gemma-27b-like")), str(tmp_path_factory.mktemp("lens") / "lens")
    main(["lens", "import", str(FOLDER / "lens.pt"), "--model", model, "-o", lens])
    return lambda **options: Engine.load(model, lens=lens, bf16_dots=False, **options)


@pytest.fixture(scope="module")
def engine(load):
    return load(max_batch=4)


def ask(off, id="a", prompt=PROMPT, **fields):
    return Request(
        id, prompt, 6, ignore_eos=True, logprobs=10, prompt_logprobs=True, workspace_off=off, **fields
    )


@pytest.mark.parametrize("lens", GOLDEN)
def test_it_removes_what_transformers_does_and_nothing_of_that_is_left(engine, lens, monkeypatch):
    golden, off = GOLDEN[lens], WorkspaceOff(LAYERS, lens == "jacobian")
    assert prompt_errors(engine, golden, workspace_off=off).max() < 0.01
    assert prompt_errors(engine, golden).max() > 0.1

    captured, read = [], LensReader.read
    monkeypatch.setattr(
        LensReader, "read", lambda self, *given: (captured.append(given[1].copy()), read(self, *given))
    )
    engine.add(Request("a", tuple(golden["tokens"]), 0, workspace_off=off, watch=Watch(LAYERS, 0)))
    while "a" not in engine._replies:  # it is prepared on another thread
        engine.step()
    tap = engine._replies["a"]._ablating
    drain(engine)
    removed = list(map(tap.removed_at, range(tap.frontier)))
    assert [list(map(set, each)) for each in removed] == [list(map(set, each)) for each in golden["removed"]]
    for states, by_layer in zip(captured[-1].reshape(len(removed), len(LAYERS), -1), removed, strict=True):
        for layer, h, tokens in zip(LAYERS, states, by_layer, strict=True):
            directions = np.array(
                [engine._model.editor.direction(token, layer, off.jacobian) for token in tokens]
            )
            assert np.abs(directions @ h).max() < 1e-5 * np.linalg.norm(h)


def test_a_position_keeps_little_more_than_four_bytes_for_each_token_to_remove(engine):
    layers, positions = tuple(range(30)), 100
    tap = AblatingTap(None, (), 0, WorkspaceOff(layers), engine._model.editor)
    column = Column(0, 0, (Cell(tuple((token, 0.1) for token in range(10)), ()),) * len(layers))
    tracemalloc.start()
    for _ in range(positions):
        tap.choose(column, spared=())
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 8 * 10 * len(layers) * positions


def test_removing_no_tokens_changes_no_bit(engine):
    plain, none = run(engine, ask(None), ask(WorkspaceOff(LAYERS, strongest=0), "b"))
    assert answer(plain) == answer(none)


def test_what_the_clean_model_would_say_is_spared(engine):
    """At the last layer the lens's best tokens are the model's own, so all are spared."""
    plain, spared, not_spared = run(
        engine, ask(None), ask(WorkspaceOff((12,)), "b"), ask(WorkspaceOff((12,), spared=0), "c")
    )
    assert answer(plain) == answer(spared) != answer(not_spared)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch": 1, "step_tokens": 5, "cache_bytes": 1 << 21},
        {"max_batch": 3, "step_tokens": 16, "prefix_cache": False},
    ],
)
def test_a_crowd_and_a_resumed_attempt_change_nothing(engine, load, options):
    off, steer = WorkspaceOff(LAYERS, jacobian=True), Intervention("steer", (300,), (4,), 0.2)
    requests = [
        ask(off, watch=Watch((4, 12), 9)),
        ask(None, "b"),
        ask(off, "c", PROMPT * 3, interventions=(steer,)),
    ]
    alone, crowded = [run(engine, each)[0] for each in requests], load(**options)
    assert list(map(answer, run(crowded, *requests))) == list(map(answer, alone))
    (resumed,) = run(crowded, replace(requests[0], generated=tuple(alone[0].tokens[:2])))
    assert (resumed.logprobs, resumed.columns) == (alone[0].logprobs[2:], alone[0].columns[-4:])


async def test_the_levels_take_more_and_more_layers(engine):
    body = {"prompt": "Hello", "max_tokens": 0, "lens": {"type": "logit", "layers": list(range(13))}}
    async with fake_dispatcher(engine) as (dispatcher, _), serving(dispatcher) as api:
        replies = [
            await api.ok("/v1/completions", body | {"workspace_off": each})
            for each in (None, "light", "medium", "heavy")
        ]
        status, _ = await api.post("/v1/completions", body | {"workspace_off": "light", "guidance_scale": 2})
    assert status == 400 and [each.get("workspace_off") for each in replies] == [
        None,
        "light",
        "medium",
        "heavy",
    ]
    cells = [each["choices"][0]["lens"][0]["layers"] for each in replies]
    first_changes = [[a == b for a, b in zip(*pair, strict=True)].index(False) for pair in pairwise(cells)]
    assert first_changes == [5, 8, 10]  # of the band, which is 5 to 11
