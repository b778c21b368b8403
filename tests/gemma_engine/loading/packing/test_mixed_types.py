"""A file that mixes K-quants keeps each tensor as it is, and computes what its float32 twin does."""

import numpy as np
import pytest

from gemma_engine import Engine
from gemma_engine.diagnosis import diagnose
from gemma_engine.kernels.layout import type_of
from gemma_engine.loading import open_checkpoint, packed_bytes
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.types import EngineOptions, Request
from tests.gemma_engine.running import run
from tests.k_quants import KINDS, write_mixed_gguf


def logprobs(engine):
    prompt = tuple(np.random.default_rng(0).integers(5, 512, 60).tolist())
    [reply] = run(engine, Request("a", prompt, 0, logprobs=0, prompt_logprobs=True))
    return np.array([logprob.value for logprob in reply.prompt_logprobs])


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    twin = write_mixed_gguf(tmp_path_factory.mktemp("twin") / "m.gguf", expanded=True)
    return logprobs(Engine.load(twin, max_batch=1))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 0.06),
        pytest.param({"ops": "reference"}, 0.03, marks=pytest.mark.slow),
        ({"precision": "q8"}, 0.08),
    ],
    ids=str,
)
def test_it_computes_what_its_twin_does(k_quant_model, expected, options, error):
    """The twin's weights are rounded to bf16, and the kernels' activations to int8."""
    assert expected.std() > 1
    assert np.abs(logprobs(Engine.load(k_quant_model, max_batch=1, **options)) - expected).mean() < error


def test_it_takes_its_own_size_unless_it_is_expanded(k_quant_model):
    checkpoint = open_checkpoint(str(k_quant_model))

    def types_at(precision):
        return {
            type_of(slot) for _, slot in plan_layout(checkpoint, precision).slots if slot.dtype == "uint8"
        }

    assert packed_bytes(checkpoint, "auto") == pytest.approx(k_quant_model.stat().st_size, rel=0.02)
    assert types_at("auto") == {kind.name.lower() for kind in KINDS} | {"q8", "q4"}
    assert types_at("q8") == {"q8", "q4"}  # the second is the head's screen


def test_no_step_copies_weights(k_quant_model):
    for program in Engine.load(k_quant_model, max_batch=1)._model.runner.programs.by_bucket.values():
        assert not [line for line in program.as_text().splitlines() if "= u8[" in line and " copy(" in line]


def test_diagnose_finds_it_right(k_quant_model):
    assert diagnose(str(k_quant_model), EngineOptions(), "Some text. " * 9).first_off is None
