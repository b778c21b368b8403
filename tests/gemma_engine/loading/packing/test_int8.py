"""Which matrices `--precision int8` takes, and that what it packs keeps the kernels' limits."""

from dataclasses import replace

import numpy as np
import pytest

from gemma_engine.kernels.layout import type_of
from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.loading.packing.panels import pack_matrix
from gemma_engine.models import PRESETS
from gemma_engine.ops.unpacking import unpack
from tests.gemma_engine.loading.writers import add_preset, write_hf


def longest_run(panels):
    """In steps. The bytes are [block of 32][step][row][which run][column of the pair]."""
    values = panels[..., :2048].reshape(-1, 4, 8, 16, 2, 2) - 128.0
    return np.sqrt(np.square(values).sum(axis=(2, 5))).max()


def test_tables_and_narrow_matrices_stay_q8_and_it_is_never_chosen_unasked(tmp_path):
    checkpoint = open_checkpoint(str(write_hf(tmp_path)))  # 64 wide, with 128 of heads and an MLP of 256
    names = "embedding", "qkv", "attention_out", "gate_up", "down"
    asked, unasked = (load_weights(checkpoint, precision).arrays for precision in ("int8", "auto"))
    assert [type_of(asked[name]) for name in names] == ["q8", "q8", "int8", "q8", "int8"]
    assert {type_of(unasked[name]) for name in names} == {"bf16"}


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_no_run_is_too_long_for_sixteen_bits(size):
    matrix = np.random.default_rng(0).standard_cauchy((256, 1024)).astype(np.float32) * np.float32(size)
    matrix[0] = 0
    panels = pack_matrix(matrix, "int8")
    assert 188 < longest_run(panels) <= 192
    misses = np.linalg.norm((unpack(panels).reshape(matrix.shape) - matrix) / size, axis=1)
    assert (misses <= 0.012 * np.linalg.norm(matrix / size, axis=1)).all()


def test_a_random_model_keeps_the_limit_and_the_variance(monkeypatch):
    config = PRESETS["270m"].config
    add_preset(monkeypatch, "small", replace(config, vocab_size=512, layers=config.layers[:1]))
    down = load_weights(open_checkpoint("random:small"), "int8").arrays["down"][0]
    assert longest_run(down) <= 192
    assert np.std(unpack(down)) == pytest.approx(2048**-0.5, rel=0.02)
