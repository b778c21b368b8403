"""Each fault gives a `ModelError` that names it, from the headers alone where they can tell."""

import os
import random

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant
from gguf import GGUFEndian

from gemma_engine.errors import ModelError
from gemma_engine.loading import load_weights, open_checkpoint
from tests.gemma_engine.loading.writers import (
    FFN,
    WIDTH,
    add_preset,
    hf_settings,
    tiny_weights,
    write_gguf,
    write_hf,
    write_orbax,
)


def assert_refused(path, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(path))


def test_paths_without_one_model(tmp_path):
    assert_refused(tmp_path / "absent.gguf", "absent.gguf does not exist")
    assert_refused(tmp_path, "holds no model")
    write_gguf(tmp_path / "a.gguf")
    write_gguf(tmp_path / "b.gguf")
    assert_refused(tmp_path, "several models.*a.gguf, b.gguf")
    assert_refused(write_hf(tmp_path / "hf") / "model.safetensors", "Give its folder")
    assert_refused("random:3b", "random:270m")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is not a"),
        (b"<html>Please log in</html>", "is not a"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_foreign_files(tmp_path, contents, message):
    (write_hf(tmp_path) / "model.safetensors").write_bytes(contents)
    assert_refused(tmp_path, message)
    (tmp_path / "m.gguf").write_bytes(contents)
    assert_refused(tmp_path / "m.gguf", message)


def test_files_truncated_anywhere(tmp_path):
    file, folder = write_gguf(tmp_path / "m.gguf"), write_hf(tmp_path / "hf")
    for model, path in ((file, file), (folder, folder / "model.safetensors")):
        for size in (path.stat().st_size - 1, 100_000, *range(4000, 9, -97)):
            os.truncate(path, size)
            assert_refused(model, f"{path.name} is truncated")


def test_damaged_gguf_headers_raise_nothing_but_model_errors(tmp_path):
    file = write_gguf(tmp_path / "m.gguf")
    intact, rng, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(intact)
        damaged[rng.randrange(1000)] = rng.randrange(256)
        file.write_bytes(damaged)
        try:
            open_checkpoint(str(file))
        except ModelError:
            refused += 1
    assert refused > 200


def test_missing_parts(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=50)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert_refused(tmp_path / "m-00001-of-00002.gguf", "m-00002-of-00002.gguf does not exist")
    assert_refused((tmp_path / "m-00001-of-00002.gguf").rename(tmp_path / "m.gguf"), "one of 2 parts")

    folder = write_hf(tmp_path / "hf", shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert_refused(folder, "model-00002-of-00002.safetensors does not exist")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../m.gguf"}}')
    assert_refused(folder, "outside its folder")
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, "neither model.safetensors nor")
    (folder / "config.json").write_text("{")
    assert_refused(folder, "config.json is not a JSON object")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "qwen3_moe"}, "architecture 'qwen3_moe'"),
        ({"model_type": "gemma2"}, "architecture 'gemma2'"),
        ({"attention_bias": True}, "biases"),
        ({"final_logit_softcapping": 30.0}, "soft-capped"),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"is_causal": False}, "bidirectional"),
        ({"attention_chunk_size": 8}, "chunked attention"),
        ({"layer_types": ["linear_attention"] * 7}, "linear_attention"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn RoPE"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"hidden_activation": "relu"}, "activation 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised safetensors"),
        ({"head_dim": 80}, "head_dim of 80"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \(256, 64\)"),
        ({"vocab_size": 204}, "embed_tokens.weight has the shape"),
        ({"num_hidden_layers": 8}, "lacks the tensor layers.7"),
        ({"num_hidden_layers": 6}, "uses the tensor layers.6"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"sliding_window": None}, "window is None"),
        ({"hidden_size": "wide"}, "malformed"),
    ],
)
def test_unusable_configs(tmp_path, settings, message):
    assert_refused(write_hf(tmp_path, settings=hf_settings("gemma3") | settings), message)


def test_integer_safetensors(tmp_path):
    assert_refused(write_hf(tmp_path, dtype=np.int8), "stored as I8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": {"general.architecture": "mamba"}}, "architecture 'mamba'"),
        ({"keys": {"llama.expert_count": 8}}, "mixture of experts"),
        ({"keys": {"llama.rope.scaling.type": "yarn"}}, "yarn RoPE"),
        ({"keys": {"llama.rope.dimension_count": 16}}, "part of a head"),
        ({"keys": {"llama.final_logit_softcapping": 30.0}}, "soft-capped"),
        ({"keys": {"llama.block_count": 2**31 - 1}}, "claims 2147483647 layers"),
        ({"keys": {"llama.block_count": None}}, "'block_count' is missing"),
        (
            {"raw": {"blk.0.attn_q.bias": (np.ones(128, np.float32), Quant.F32)}},
            "uses the tensor blk.0.attn_q.bias",
        ),
        ({"raw": {"rope_freqs.weight": (np.ones(8, np.float32), Quant.F32)}}, "8 values for 16 pairs"),
        (
            {"raw": {"blk.0.ffn_down.weight": (np.ones((WIDTH, FFN), np.int8), Quant.I8)}},
            r"cannot be read \(I8\)",
        ),
        ({"endianess": GGUFEndian.BIG}, "not little-endian"),
    ],
)
def test_unusable_gguf_files(tmp_path, options, message):
    assert_refused(write_gguf(tmp_path / "m.gguf", "llama", **options), message)


def test_unusable_orbax_folders(tmp_path, monkeypatch):
    folder = write_orbax(tmp_path / "orbax")
    assert_refused(folder, "not of Gemma 3 270m")
    add_preset(monkeypatch, "tiny", open_checkpoint(str(write_hf(tmp_path / "hf"))).config)
    with pytest.raises(ModelError, match="has no tokenizer"):
        _ = open_checkpoint(str(folder)).tokenizer

    data = max(folder.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    for damage in (
        lambda: data.write_bytes(bytes(data.stat().st_size)),
        lambda: os.truncate(data, 100),
        data.unlink,
    ):
        damage()
        with pytest.raises(ModelError, match="is damaged"):
            load_weights(open_checkpoint(str(folder)), "auto")
    (folder / "manifest.ocdbt").write_bytes(b"nonsense")
    assert_refused(folder, "its index is damaged")
    (folder / "manifest.ocdbt").unlink()
    assert_refused(folder, "its index is damaged")


def test_a_missing_orbax_chunk_is_not_taken_for_zeros(tmp_path, monkeypatch):
    folder = write_orbax(tmp_path / "orbax", nested=True, use_ocdbt=False)
    add_preset(monkeypatch, "tiny", open_checkpoint(str(write_hf(tmp_path / "hf"))).config)
    (folder / "params.layer_2.mlp.linear" / "0.0").unlink()
    with pytest.raises(ModelError, match="layer_2/mlp/linear is damaged"):
        load_weights(open_checkpoint(str(folder)), "auto")


@pytest.mark.parametrize("precision", ["bf16", "q8", "int8", "q4"])
@pytest.mark.parametrize("name", ["model.layers.2.mlp.down_proj.weight", "model.norm.weight"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_weights_that_are_not_finite(tmp_path, weight_cache, name, value, precision):
    weights = tiny_weights("gemma3")
    weights[name].flat[40] = value
    with pytest.raises(ModelError, match=f"{name} holds weights that are NaN"):
        load_weights(open_checkpoint(str(write_hf(tmp_path, weights=weights))), precision)
    assert not list(weight_cache.glob("*.pa*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: os.utime(file, (0, 0)), "changed while"),
        (lambda file: os.truncate(file, 10_000), "is truncated"),
        (os.unlink, "Cannot read"),
    ],
)
def test_a_file_that_changes_after_it_was_opened(tmp_path, change, message):
    checkpoint = open_checkpoint(str(write_gguf(tmp_path / "m.gguf")))
    change(tmp_path / "m.gguf")
    with pytest.raises(ModelError, match=message):
        load_weights(checkpoint, "auto")


def test_an_unknown_precision():
    with pytest.raises(ModelError, match="no precision 'int4'"):
        load_weights(open_checkpoint("random:270m"), "int4")
