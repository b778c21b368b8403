"""Gemma 3 270M in five forms, from the folder named by GEMMA_SERVE_TEST_MODELS."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.models import PRESETS
from gemma_engine.types import Sampling
from tests.gemma_engine.loading.unpacking import unpack

FOLDER = os.environ.get("GEMMA_SERVE_TEST_MODELS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="GEMMA_SERVE_TEST_MODELS is not set")

# ru_maxrss would include the peak of the test process that the child was forked from.
MEASURE = """
import re, sys
from gemma_engine.loading import load_weights, open_checkpoint
def kib(key): return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
checkpoint = open_checkpoint(sys.argv[1])
before = kib("VmRSS")
arrays = load_weights(checkpoint, "q4").arrays.values()
print((kib("VmHWM") - before) * 1024 / sum(array.nbytes for array in arrays))
"""


@pytest.fixture(autouse=True)
def uncached(monkeypatch, weight_cache):
    monkeypatch.setenv("GEMMA_SERVE_WEIGHT_CACHE_GIB", "0")


def open_form(form):
    return open_checkpoint(f"{FOLDER}/gemma-3-270m-{form}")


@pytest.mark.parametrize("form", ["hf", "orbax", "q8_0.gguf", "q4_0.gguf", "q4_k_m.gguf"])
def test_every_form_describes_the_same_model(form):
    checkpoint = open_form(form)
    assert checkpoint.config == PRESETS["270m"].config
    assert (checkpoint.stop_tokens, checkpoint.defaults.sampling) == ({1, 106}, Sampling(1.0, 64, 0.95))
    assert checkpoint.tokenizer.token_id("<end_of_turn>") == 106


@pytest.mark.slow
def test_every_form_holds_the_same_weights():
    def load(form, precision="auto"):
        return load_weights(open_form(form), precision)

    exact, q8, q4 = load("hf"), load("q8_0.gguf"), load("q4_0.gguf")
    assert (exact.precision, q8.precision, q4.precision) == ("bf16", "q8", "q4")
    assert load("orbax").digest == exact.digest
    assert load("q4_k_m.gguf", "q8").digest == q8.digest  # the gguf package made the Q8_0 file from it
    for rounded, tolerance in ((q8, 0.01), (q4, 0.12)):
        for name, stack in exact.arrays.items():
            ours, theirs = rounded.arrays[name][-1], stack[-1]
            if stack.dtype == np.uint8:
                ours, theirs = unpack(ours[:256]), unpack(theirs[:256])
            assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs), name


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_loading_needs_little_more_memory_than_the_result():
    command = [sys.executable, "-c", MEASURE, f"{FOLDER}/gemma-3-270m-hf"]
    assert float(subprocess.check_output(command, cwd=Path(__file__).parents[4])) < 1.15
