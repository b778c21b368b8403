"""Weights that were trained on a 4-bit grid come back exactly, from bfloat16 and from W4A16."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from gemma_engine import ModelError
from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.loading.packing.quantising import quantise_q4, quantise_q8
from tests.gemma_engine.loading.unpacking import precision_of, unpack
from tests.gemma_engine.loading.writers import LAYERS, hf_settings, tiny_weights, write_hf

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
W4A16 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}


def grid(shape, seed=0, group=32):
    """Integers and steps. Many blocks do not reach the grid's end, where Q4_0's rule looks for the step."""
    random, groups = np.random.default_rng(seed), (shape[0], shape[1] // group, 1)
    values = random.normal(0, random.uniform(1, 4, groups), (*groups[:2], group)).round().clip(-8, 7)
    return values, random.uniform(0.002, 0.05, groups).astype(bfloat16).astype(np.float32)


def in_words(values):
    nibbles = (values.reshape(len(values), -1, 8) + 8).astype(np.uint32)
    return (nibbles << 4 * np.arange(8, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32).view(np.int32)


def test_words_are_packed_here_as_compressed_tensors_packs_them():
    """By `pack_to_int32`, of its version 0.21.0."""
    values = np.array([[-5, 0, 5, -6, -1, 4, -7, -2, 3, -8, -3, 2, 7, -4, 1, 6]])
    assert in_words(values).tolist() == [[1640443267, -380656373]]


def write_trained(folder, as_w4a16, group=32, **changes):
    """Gives each layer's down matrix."""
    tensors, exact = {name: each.astype(bfloat16) for name, each in tiny_weights("gemma3").items()}, {}
    for seed, name in enumerate([name for name in tensors if name.endswith("_proj.weight")]):
        values, steps = grid(shape := tensors.pop(name).shape, seed, group)
        exact[name] = (values * steps).reshape(shape)
        if as_w4a16:
            tensors[f"{name}_packed"], tensors[f"{name}_shape"] = in_words(values), np.array(shape)
            tensors[f"{name}_scale"] = steps[..., 0].astype(bfloat16)
        else:
            tensors[name] = exact[name].astype(bfloat16)
    groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS | {"group_size": group} | changes}}
    quantisation = {"quantization_config": W4A16 | {"config_groups": groups}} if as_w4a16 else {}
    write_hf(folder, settings=hf_settings("gemma3") | quantisation)
    save_file(tensors, folder / "model.safetensors")
    return [exact[f"model.layers.{layer}.mlp.down_proj.weight"] for layer in range(LAYERS)]


def down_matrices(folder, precision):
    stack = load_weights(open_checkpoint(str(folder)), precision).arrays["down"]
    assert precision_of(stack) == "q4"
    return np.array([unpack(layer) for layer in stack])


@pytest.mark.parametrize("group", [32, 64])
def test_w4a16_is_read_at_four_bits(tmp_path, group):
    exact = write_trained(tmp_path, as_w4a16=True, group=group)
    np.testing.assert_array_equal(down_matrices(tmp_path, "auto"), exact)


def test_q4_finds_the_grid_in_bfloat16(tmp_path):
    saved = np.array(write_trained(tmp_path, as_w4a16=False)).astype(bfloat16)
    np.testing.assert_array_equal(down_matrices(tmp_path, "q4").astype(bfloat16), saved)


@pytest.mark.parametrize("quantise", [quantise_q4, quantise_q8])
def test_nearly_every_step_is_the_trained_one(quantise):
    """Where it is not, two steps give the same bfloat16 weights."""
    values, steps = grid((256, 2048))
    exact = (values * steps).reshape(256, -1)
    found = quantise(exact.astype(bfloat16)).dequantise()
    np.testing.assert_array_equal(found.astype(bfloat16), exact.astype(bfloat16))
    assert (found == exact).mean() > 0.97


def test_a_block_with_one_large_weight_is_no_grid():
    block = np.full((1, 32), 0.3, bfloat16)
    block[0, 0] = 1
    np.testing.assert_allclose(quantise_q8(block).dequantise(), block.astype(np.float32), atol=0.004)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"symmetric": False}, "zero points"),
        ({"num_bits": 8}, "8-bit int"),
        ({"group_size": 16}, "groups of 16"),
    ],
)
def test_other_schemes_are_refused(tmp_path, change, cause):
    write_trained(tmp_path, as_w4a16=True, **change)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(str(tmp_path))


def test_the_per_layer_projections_stay_at_q8(tiny_model):
    arrays = load_weights(open_checkpoint(str(tiny_model("gemma-e2b-like"))), "q4").arrays
    names = ("embedding_in", "embedding_gate", "embedding_out", "down")
    assert [precision_of(arrays[name]) for name in names] == ["q8", "q8", "q8", "q4"]
