"""Layers of different shapes in one model, and programs that do not grow with its depth."""

import shutil
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine import Engine
from gemma_engine.cache.layout import layout_for
from gemma_engine.diagnosis import diagnose
from gemma_engine.kernels.layout import STATE_TABLE
from gemma_engine.layers.decoder import Decoder, decoder_variables, run_ends
from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.loading.packing.layout import plan_layout
from gemma_engine.models import PRESETS
from gemma_engine.models.llama import Llama
from gemma_engine.ops import Batch
from gemma_engine.ops.native import NativeOps
from gemma_engine.types import EngineOptions, Rope
from tests.gemma_engine.loading.writers import add_preset
from tests.gemma_engine.running import greedy, prompt_errors
from tests.goldens import load_golden


def widen(weights, layer):
    """Give a layer of the tiny Llama heads of 64, no shared keys, and a wider MLP, all to no effect."""

    def heads(matrix, copies=1):
        halves = matrix.reshape(-1, 2, 16, matrix.shape[1]).repeat(copies, axis=0)
        return np.concatenate([halves, np.zeros_like(halves)], axis=2).reshape(-1, matrix.shape[1])

    def wider(matrix):
        return np.concatenate([matrix, np.zeros_like(matrix[:64])])

    for name, change in {
        "self_attn.q_proj": heads,
        "self_attn.k_proj": partial(heads, copies=3),
        "self_attn.v_proj": partial(heads, copies=3),
        "self_attn.o_proj": lambda matrix: heads(matrix.T).T,
        "mlp.gate_proj": wider,
        "mlp.up_proj": wider,
        "mlp.down_proj": lambda matrix: wider(matrix.T).T,
    }.items():
        key = f"model.layers.{layer}.{name}.weight"
        weights[key] = np.ascontiguousarray(change(weights[key]))


def empty_step(config):
    groups = layout_for(config, context=16, step_tokens=4, sequences=1).groups
    batch = Batch.of_columns(np.zeros((3, 4), np.int32), num_rows=0, num_outputs=0)
    page_tables = tuple(np.zeros((1, STATE_TABLE), np.int32) for _ in groups)
    return batch, page_tables, tuple(np.zeros(group.shape, group.dtype) for group in groups)


@pytest.fixture
def mixed_model(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model("llama3"), tmp_path / "mixed")
    weights = load_file(folder / "model.safetensors")
    widen(weights, 1)
    save_file(weights, folder / "model.safetensors")

    def config_from_hf(self, settings):
        config = settings.config(self.name)
        first, second, third = config.layers
        rope = Rope(
            second.rope.base**2, second.rope.divisors + (1.0,) * 16
        )  # the first 16 pairs turn as before
        second = replace(second, kv_heads=6, head_dim=64, ffn_width=320, rope=rope)
        return replace(config, layers=(first, second, third))

    monkeypatch.setattr(Llama, "config_from_hf", config_from_hf)
    return folder


@pytest.mark.parametrize("ops", ["native", pytest.param("reference", marks=pytest.mark.slow)])
def test_layers_of_two_shapes_match_transformers(mixed_model, ops):
    engine = Engine.load(mixed_model, ops=ops, step_tokens=48, max_batch=2, bf16_dots=False)
    golden = load_golden("llama3")
    model = engine._model
    assert [(group.spec.head_dim, group.num_layers) for group in model.layout.groups] == [(32, 2), (64, 1)]
    assert [len(model.weights.arrays[name]) for name in ("qkv", "qkv.1")] == [2, 1]
    assert prompt_errors(engine, golden).mean() < 0.0015
    assert greedy(engine, golden) == golden["greedy"]


def test_diagnose_follows_each_layers_shape(mixed_model):
    assert diagnose(str(mixed_model), EngineOptions(precision="q8"), "Some text. " * 9).first_off is None


@pytest.mark.parametrize("name", ["llama3", "gemma-e2b-like", "gemma-26b-like", "k-quants", "hybrid"])
def test_init_gives_the_tree_that_is_loaded(request, tiny_model, name):
    fixtures = {"k-quants": "k_quant_model", "hybrid": "hybrid_model"}
    checkpoint = open_checkpoint(
        str(request.getfixturevalue(fixtures[name]) if name in fixtures else tiny_model(name))
    )
    decoder = Decoder(checkpoint.architecture, NativeOps("portable"), plan_layout(checkpoint, "auto").storage)

    declared = jax.eval_shape(decoder.init, jax.random.key(0), *empty_step(checkpoint.config))

    loaded = decoder_variables(checkpoint.architecture, load_weights(checkpoint, "auto").arrays)
    assert declared == jax.eval_shape(lambda variables: variables, loaded)


@pytest.mark.parametrize(("name", "length"), [("llama3", 3), ("gemma-27b-like", 3)])
def test_the_scan_goes_over_equal_layers_or_else_over_the_repeats_of_their_pattern(tiny_model, name, length):
    checkpoint = open_checkpoint(str(tiny_model(name)))
    assert len(checkpoint.config.layers) == (3 if name == "llama3" else 13)
    decoder = Decoder(checkpoint.architecture, NativeOps("portable"), plan_layout(checkpoint, "auto").storage)
    step = empty_step(checkpoint.config)
    program = jax.make_jaxpr(decoder.apply)(jax.eval_shape(decoder.init, jax.random.key(0), *step), *step)
    assert [each.params["length"] for each in program.eqns if each.primitive.name == "scan"] == [length]


def test_runs_of_equal_layers_are_grouped_into_repeats():
    assert run_ends(PRESETS["1b"].config) == [[5, 6], [11, 12], [17, 18], [23, 24], [26, 26]]


def test_a_deeper_model_compiles_to_no_larger_a_program(tiny_model, monkeypatch):
    config = open_checkpoint(str(tiny_model("gemma-27b-like"))).config

    def instructions(layers):
        add_preset(monkeypatch, "deep", replace(config, layers=(config.layers[:6] * 11)[:layers]))
        programs = Engine.load("random:deep", max_batch=1)._model.runner.programs.by_bucket
        return [programs[bucket].as_text().count(" = ") for bucket in sorted(programs)]

    assert instructions(62) == instructions(14)
