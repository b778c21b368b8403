import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine import Engine, ModelError
from gemma_engine.speculation.draft_model import DraftModel
from gemma_engine.types import Penalties, Request, Sampling
from tests.gemma_engine.running import GREEDY, answer, run

OPTIONS = {"precision": "q8", "max_batch": 8, "step_tokens": 32}
REQUEST = Request("a", tuple(range(300, 380)), 100, GREEDY, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("gemma-27b-like")


@pytest.fixture(scope="module")
def plain(model):
    return Engine.load(model, speculation=False, **OPTIONS)


@pytest.fixture(scope="module")
def drafted(model):
    """It drafts for itself, so it guesses right whatever it can foresee."""
    engine = Engine.load(model, draft_model=model, **OPTIONS)
    engine._model.draft._cost = 0.001  # as if it were tiny
    return engine


@pytest.fixture
def steps(monkeypatch):
    """How many each model has taken."""
    counts = {Engine: 0, DraftModel: 0}
    for owner, name in ((Engine, "step"), (DraftModel, "_step")):

        def counted(*arguments, owner=owner, step=getattr(owner, name)):  # noqa: B008
            counts[owner] += 1
            return step(*arguments)

        monkeypatch.setattr(owner, name, counted)
    return counts


@pytest.mark.parametrize(
    "fields",
    [{}, {"sampling": Sampling(0.7, 20), "logprobs": 2}, {"penalties": Penalties(presence=2)}],
    ids=["greedy", "sampled", "penalised"],
)
def test_the_same_reply_takes_fewer_steps(plain, drafted, steps, fields):
    request = replace(REQUEST, **fields)
    [reply] = run(drafted, request)
    assert steps[Engine] < 70  # of 103 without guesses
    assert answer(reply) == answer(run(plain, request)[0])
    assert drafted._model.draft.cache.free_pages == drafted._model.draft.cache.pages
    assert drafted.card.fingerprint == plain.card.fingerprint


@pytest.mark.parametrize(("streams", "is_drafted"), [(3, True), (5, False)])
def test_a_small_batch_is_drafted_for_together_and_a_large_one_not(
    plain, drafted, steps, streams, is_drafted
):
    requests = [replace(REQUEST, id=str(i), prompt=(2, 300 + i), max_tokens=30) for i in range(streams)]
    replies = run(drafted, *requests)
    assert (steps[Engine] < 25, 0 < steps[DraftModel] <= steps[Engine]) == (is_drafted, is_drafted)
    assert list(map(answer, replies)) == list(map(answer, run(plain, *requests)))


def test_a_model_that_guesses_wrong_is_mostly_left_out(model, plain, steps, tmp_path):
    wrong = shutil.copytree(model, tmp_path / "wrong")
    weights = load_file(wrong / "model.safetensors")
    name = "language_model.model.norm.weight"
    save_file(weights | {name: np.roll(weights[name], 1)}, wrong / "model.safetensors")
    request = replace(REQUEST, max_tokens=200, penalties=Penalties(presence=100))
    [reply] = run(Engine.load(model, draft_model=wrong, **OPTIONS), request)
    assert 0 < steps[DraftModel] < 30
    assert answer(reply) == answer(run(plain, request)[0])


def test_a_draft_with_another_tokenizer_is_refused(model, tiny_model):
    with pytest.raises(ModelError, match="their tokenizers differ in"):
        Engine.load(model, draft_model=tiny_model("qwen3"))
    with pytest.raises(ModelError, match="speculation switched off"):
        Engine.load(model, draft_model=model, speculation=False)
