"""What `load_weights` gives: the arrays, their precisions, and their sameness across formats."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant

from gemma_engine.loading import fetch, load_weights, open_checkpoint, packed_bytes
from gemma_engine.loading.packing import panels
from gemma_engine.models import PRESETS
from tests.gemma_engine.loading.unpacking import precision_of, unpack
from tests.gemma_engine.loading.writers import (
    FFN,
    LAYERS,
    MATRICES,
    VOCAB,
    WIDTH,
    add_preset,
    hf_settings,
    tiny_weights,
    write_gguf,
    write_hf,
    write_orbax,
)

FAMILIES = ["gemma3", "llama", "qwen3"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that tiny matrices take several chunks, which cut through heads."""
    monkeypatch.setattr(panels, "_CHUNK_WEIGHTS", 48 * WIDTH)


def load(path, precision="auto"):
    return load_weights(open_checkpoint(str(path)), precision)


def assert_same_model(path, other, precision="auto"):
    first, second = open_checkpoint(str(path)), open_checkpoint(str(other))
    assert replace(first.config, layers=second.config.layers) == second.config
    for ours, theirs in zip(first.config.layers, second.config.layers, strict=True):
        assert ours.rope.divisors == pytest.approx(theirs.rope.divisors, rel=1e-6)
        assert replace(ours, rope=replace(theirs.rope, base=ours.rope.base)) == theirs
    assert (first.defaults.sampling, first.stop_tokens) == (second.defaults.sampling, second.stop_tokens)
    first, second = load_weights(first, precision), load_weights(second, precision)
    np.testing.assert_equal(first.arrays, second.arrays)
    assert first.digest == second.digest


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_lands_in_its_place(tmp_path, family):
    source = {name.removesuffix(".weight"): array for name, array in tiny_weights(family).items()}
    arrays = dict(load(write_hf(tmp_path, family)).arrays)
    equal = np.testing.assert_array_equal

    equal(unpack(arrays.pop("embedding")[0]), np.pad(source["model.embed_tokens"], ((0, 5), (0, 0))))
    if family == "llama":
        equal(unpack(arrays.pop("head")[0]), np.pad(source["lm_head"], ((0, 5), (0, 0))))
    stacks = [arrays.pop(name) for name in ("qkv", "attention_out", "gate_up", "down")]
    for layer in range(LAYERS):
        q, k, v, out, gate, up, down = (source[f"model.layers.{layer}.{name}"] for name in MATRICES)
        gate_up = np.vstack([half[row : row + 16] for row in range(0, FFN, 16) for half in (gate, up)])
        for stack, expected in zip(stacks, [np.vstack([q, k, v]), out, gate_up, down], strict=True):
            equal(unpack(stack[layer]), expected)

    one = family == "gemma3"
    equal(arrays.pop("final_norm"), [source["model.norm"] + one])
    norms = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    if family != "llama":
        norms |= {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
    if family == "gemma3":
        norms["post_attention_norm"] = "post_attention_layernorm"
        norms |= {"ffn_norm": "pre_feedforward_layernorm", "post_ffn_norm": "post_feedforward_layernorm"}
    assert arrays.keys() == norms.keys()
    for name, stored in norms.items():
        equal(arrays[name], [source[f"model.layers.{layer}.{stored}"] + one for layer in range(LAYERS)])


@pytest.mark.parametrize("precision", ["bf16", "q8", "q4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gguf_equals_safetensors(tmp_path, family, precision):
    assert_same_model(write_hf(tmp_path / "hf", family), write_gguf(tmp_path / "m.gguf", family), precision)


@pytest.mark.parametrize(("kind", "precision"), [(Quant.Q8_0, "q8"), (Quant.Q4_0, "q4")])
@pytest.mark.parametrize("family", FAMILIES)
def test_our_quantisation_equals_a_quantised_file(tmp_path, family, kind, precision):
    file = write_gguf(tmp_path / "m.gguf", family, types={"blk": kind, "": Quant.Q8_0})
    assert_same_model(write_hf(tmp_path / "hf", family), file, precision)


def test_split_and_realigned_gguf_files(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf")
    (tmp_path / "parts").mkdir()
    write_gguf(tmp_path / "parts" / "m.gguf", split_max_tensors=40)
    assert_same_model(whole, tmp_path / "parts" / "m-00002-of-00003.gguf")
    assert_same_model(whole, tmp_path / "parts")
    assert_same_model(whole, write_gguf(tmp_path / "aligned.gguf", keys={"general.alignment": 4096}))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_sharded_multimodal_safetensors(tmp_path, prefix):
    weights = {name.replace("model.", prefix): array for name, array in tiny_weights("gemma3").items()}
    weights |= {"vision_tower.patch.bias": np.ones(3), "model.multi_modal_projector.norm.weight": np.ones(3)}
    settings = {"model_type": "gemma3", "text_config": hf_settings("gemma3"), "eos_token_id": [1, 106]}
    folder = write_hf(tmp_path / "both", weights=weights, settings=settings, shards=3, dtype=np.float32)
    assert_same_model(write_hf(tmp_path / "text"), folder)


@pytest.mark.parametrize(
    "options", [{}, {"nested": True, "use_zarr3": True}, {"nested": True, "use_ocdbt": False}]
)
def test_orbax_equals_safetensors(tmp_path, monkeypatch, options):
    folder = write_hf(tmp_path / "hf")
    add_preset(monkeypatch, "tiny", open_checkpoint(str(folder)).config)
    assert_same_model(folder, write_orbax(tmp_path / "kaggle" / "tiny", **options))
    assert_same_model(folder, tmp_path / "kaggle", "q4")


def test_the_spare_rows_of_a_multimodal_embedding_are_cut(tmp_path):
    weights = tiny_weights("gemma3", vocab=262_208)
    settings = hf_settings("gemma3")
    del settings["vocab_size"]
    checkpoint = open_checkpoint(str(write_hf(tmp_path, weights=weights, settings=settings)))
    embedding = load_weights(checkpoint, "auto").arrays["embedding"][0]
    assert checkpoint.config.vocab_size == 16 * len(embedding) == 262_144
    np.testing.assert_array_equal(unpack(embedding[-1:]), weights["model.embed_tokens.weight"][-80:-64])


@pytest.mark.filterwarnings("ignore::RuntimeWarning:gguf")
@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_that_gguf_dequantises(tmp_path, kind):
    """Random blocks, since most types have no quantiser in Python. Q8_0's include -128."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 256, (4096, FFN // block_weights * block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        blocks = rows.reshape(-1, block_bytes)
        blocks = blocks[np.abs(gguf.quants.dequantize(blocks, kind)).max(axis=1) < 1e5]
    rows = blocks[: WIDTH * FFN // block_weights].reshape(WIDTH, -1)
    file = write_gguf(tmp_path / "m.gguf", raw={"blk.3.ffn_down.weight": (rows, kind)})

    expected, precision = gguf.quants.dequantize(rows, kind), "auto" if kind == Quant.BF16 else "q8"
    if kind not in (Quant.BF16, Quant.Q8_0, Quant.Q4_0):
        expected = gguf.quants.dequantize(gguf.quants.quantize(expected, Quant.Q8_0), Quant.Q8_0)
    np.testing.assert_array_equal(unpack(load(file, precision).arrays["down"][3]), expected)


@pytest.mark.parametrize(
    ("types", "asked", "layers", "down", "embedding"),
    [
        ({"": Quant.F32}, "auto", "bf16", "bf16", "bf16"),
        ({"": Quant.F16}, "auto", "bf16", "bf16", "bf16"),
        ({"": Quant.F16}, "q4", "q4", "q4", "q8"),
        ({"": Quant.Q5_1}, "q8", "q8", "q8", "q8"),
        ({"": Quant.Q8_0}, "bf16", "bf16", "bf16", "bf16"),
        ({"": Quant.Q8_0}, "q4", "q4", "q4", "q8"),
        ({"": Quant.Q4_0}, "auto", "q4", "q4", "q4"),
        ({"": Quant.Q4_0}, "q4", "q4", "q4", "q4"),
        ({"": Quant.Q4_0}, "q8", "q8", "q8", "q8"),
        ({"blk": Quant.Q4_0, "": Quant.F16}, "auto", "q4", "q4", "q8"),
        ({"blk": Quant.Q4_0, "": Quant.BF16}, "auto", "q4", "q4", "bf16"),
        ({"ffn_down": Quant.Q8_0, "": Quant.Q4_0}, "auto", "q4", "q8", "q4"),
    ],
)
def test_precision_is_chosen_per_stack(tmp_path, types, asked, layers, down, embedding):
    checkpoint = open_checkpoint(str(write_gguf(tmp_path / "m.gguf", types=types)))
    weights = load_weights(checkpoint, asked)
    arrays = weights.arrays
    assert weights.precision == precision_of(arrays["qkv"]) == layers
    assert (precision_of(arrays["down"]), precision_of(arrays["embedding"])) == (down, embedding)
    assert ("screen" in arrays) == (embedding == "q8")
    assert packed_bytes(checkpoint, asked) == sum(array.nbytes for array in arrays.values())
    assert all(array.flags.c_contiguous and array.ctypes.data % 64 == 0 for array in arrays.values())
    assert np.corrcoef(unpack(arrays["down"][1]).flat, tiny_down(1).flat)[0, 1] > 0.99


def tiny_down(layer):
    return tiny_weights("gemma3")[f"model.layers.{layer}.mlp.down_proj.weight"]


def assert_is_4_bit_copy(screen, head):
    assert precision_of(screen) == "q4"
    assert np.linalg.norm(unpack(screen) - unpack(head)) < 0.085 * np.linalg.norm(unpack(head))


def test_the_screen_copies_an_untied_head(tmp_path):
    arrays = load(write_hf(tmp_path, "llama"), "q8").arrays
    assert_is_4_bit_copy(arrays["screen"][0], arrays["head"][0])
    assert not unpack(arrays["screen"][0])[VOCAB:].any()


@pytest.mark.parametrize(
    ("size", "parameters", "global_layers", "query_scalar", "divisor"),
    [
        ("270m", 268_098_176, 3, 256, 1),
        ("1b", 999_885_952, 4, 256, 1),
        ("4b", 3_880_099_328, 5, 256, 8),
        ("12b", 11_765_788_416, 8, 256, 8),
        ("27b", 27_009_002_240, 10, 168, 8),
    ],
)
def test_the_published_sizes(size, parameters, global_layers, query_scalar, divisor):
    architecture = open_checkpoint(fetch(f"random:{size}")).architecture
    assert (
        sum(len(layers) * math.prod(weight.shape) for weight, layers in architecture.stacks.values())
        == parameters
    )
    specs = architecture.config.layers
    assert [spec.rope.divisors for spec in specs if not spec.window] == [(divisor,)] * global_layers
    assert {spec.query_scale for spec in specs} == {query_scalar**-0.5}


@pytest.mark.parametrize(("asked", "precision"), [("auto", "q8"), ("bf16", "bf16"), ("q4", "q4")])
def test_random_models(monkeypatch, weight_cache, asked, precision):
    config = PRESETS["270m"].config
    small = replace(config, vocab_size=512, layers=config.layers[4:6])
    add_preset(monkeypatch, "small", small)
    weights = load("random:small", asked)
    assert weights.precision == precision
    assert weights.digest == load("random:small", asked).digest
    assert not weight_cache.exists()
    for name in ("qkv", "attention_out", "gate_up", "down", "embedding"):
        matrix = unpack(weights.arrays[name][-1])
        assert 0.7 < matrix.std() * matrix.shape[1] ** 0.5 < 1.42
        assert abs(matrix.mean()) < 0.01 * matrix.std()
    assert not np.array_equal(*weights.arrays["down"])
    if precision != "bf16":
        assert_is_4_bit_copy(weights.arrays["screen"][0], weights.arrays["embedding"][0])


def test_importing_needs_no_jax():
    code = "import sys, gemma_engine.loading.memory_plan; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[4])
