"""Gemma 4 from each format. test_accuracy.py compares the safetensors with transformers on all kernels."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine import Engine, ModelError
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.loading import load_weights, open_checkpoint, packed_bytes
from gemma_engine.models import PRESETS
from gemma_engine.ops.reference import ReferenceOps
from gemma_engine.types import Question, Request, Sampling
from tests.conversions import write_converted, write_orbax
from tests.gemma_engine.loading.writers import add_preset
from tests.gemma_engine.running import GREEDY, answer, greedy, prompt_errors, run
from tests.goldens import load_golden
from tests.goldens.bounds import GEMMA4_BOUNDS
from tests.tiny_models import BANNED, GEMMA4_MODELS

E2B, DENSE, EXPERTS = GEMMA4_MODELS


@pytest.mark.parametrize("name", GEMMA4_MODELS)
def test_all_three_formats_are_the_same_model(tiny_model, tmp_path, monkeypatch, name):
    original = open_checkpoint(str(tiny_model(name)))
    add_preset(monkeypatch, "tiny", original.config)
    for path in (
        write_converted(name, tiny_model(name), tmp_path / "m.gguf"),
        write_orbax(tiny_model(name), tmp_path / "orbax"),
    ):
        other = open_checkpoint(str(path))
        assert other.config == original.config
        assert other.stop_tokens == {1, 50, 106}
        assert other.tokenizer.encode("the <|turn> é") == original.tokenizer.encode("the <|turn> é")
        assert load_weights(other, "auto").digest == load_weights(original, "auto").digest


@pytest.mark.parametrize("name", GEMMA4_MODELS)
def test_a_converted_file_matches_transformers_past_the_window_and_after_a_prefix_hit(
    tiny_model, tmp_path, name
):
    engine = Engine.load(
        write_converted(name, tiny_model(name), tmp_path / "m.gguf"),
        step_tokens=48,
        max_batch=16,
        bf16_dots=False,
    )
    golden = load_golden(name)
    assert greedy(engine, golden) == golden["greedy"]
    errors = prompt_errors(engine, golden)
    assert errors.mean() < GEMMA4_BOUNDS[name].mean
    assert errors.max() < GEMMA4_BOUNDS[name].worst
    for length in (81, 140, 199):  # no row but the last goes through the layers that share keys and values
        bias = ((golden["tokens"][length], 100.0),)
        [reply] = run(engine, Request("a", tuple(golden["tokens"][:length]), 1, logprobs=0, logit_bias=bias))
        assert reply.cached_tokens == (length - 1) // 16 * 16
        error = abs(reply.logprobs[0].value - golden["logprobs"][length - 1])
        assert error == pytest.approx(errors[length - 1], abs=1e-5)  # the hit adds none


def test_a_long_reply_does_not_push_out_the_window_at_the_end_of_its_prompt(tiny_model):
    engine, prompt = (
        Engine.load(tiny_model(DENSE), step_tokens=16, prefix_cache_tokens=128),
        tuple(range(300, 400)),
    )
    run(engine, Request("thinking", prompt, 600, ignore_eos=True))
    [next_turn] = run(engine, Request("a", (*prompt[:-5], *range(110, 140)), 1))
    assert next_turn.cached_tokens == 80


def test_prompt_rows_stop_at_the_last_layer_that_writes_keys(tiny_model, monkeypatch):
    import jax

    seen, gated_linear = {}, ReferenceOps.gated_linear

    def counted(ops, x, weights, layer, rows, low_rank, **options):
        jax.debug.callback(lambda rows: seen.update({len(seen): int(rows)}), rows, ordered=True)
        return gated_linear(ops, x, weights, layer, rows, **options)

    monkeypatch.setattr(ReferenceOps, "gated_linear", counted)
    engine = Engine.load(tiny_model(E2B), ops="reference", step_tokens=16, max_batch=1, introspection=False)
    run(engine, Request("a", tuple(range(2, 14)), 1))
    assert list(seen.values()) == [12] * 4 + [1] * 5


def test_experts_whose_types_differ_by_layer_and_part(tiny_model, tmp_path):
    """llama.cpp also stores gate and up apart, and its quantiser mixes types."""

    def split_and_mix(tensors):
        for layer in range(4):
            both, _ = tensors.pop(f"blk.{layer}.ffn_gate_up_exps.weight")
            down, _ = tensors[f"blk.{layer}.ffn_down_exps.weight"]
            for turn, (part, values) in enumerate(
                {"gate": both[:, :32], "up": both[:, 32:], "down": down}.items()
            ):
                tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = values, ("Q8_0", "Q5_0")[(layer + turn) % 2]
        return tensors

    file = write_converted(EXPERTS, tiny_model(EXPERTS, is_soft=True), tmp_path / "m.gguf", split_and_mix)
    golden = load_golden(f"{EXPERTS}-soft")
    native, reference = (
        prompt_errors(Engine.load(file, ops=ops, step_tokens=16), golden) for ops in ("native", "reference")
    )
    assert np.median(native) < 0.05
    assert np.median(np.abs(native - reference)) < 0.02  # the rounding of activations


def test_a_banned_token_is_never_drawn_and_decisions_use_capped_logits(tiny_model):
    engine = Engine.load(tiny_model(DENSE), step_tokens=16, bf16_dots=False)
    assert engine._model.runner.config.banned_tokens == tuple(BANNED)
    [drawn] = run(
        engine, Request("a", (2, 300), 20, GREEDY, logit_bias=((BANNED[0], 100.0),), ignore_eos=True)
    )
    assert not set(drawn.tokens) & set(BANNED)

    codes, prompt = engine._model.code_head.tokens[:3], (2, 300, 301)
    [decided] = run(engine, Request("a", prompt, 0, question=Question(3)))
    scored = [
        run(engine, Request("a", (*prompt, code), 0, logprobs=0, prompt_logprobs=True))[0] for code in codes
    ]
    chances = np.exp([each.prompt_logprobs[-1].value for each in scored])
    assert decided.decision.probabilities == pytest.approx(chances / chances.sum(), abs=1e-4)


@pytest.mark.parametrize("name", [E2B, EXPERTS])
def test_a_reply_does_not_depend_on_its_neighbours(tiny_model, name):
    engine = Engine.load(tiny_model(name), precision="q4", step_tokens=40, prefix_cache=False)
    requests = [Request(str(n), tuple(range(n, 12 * n)), 20, Sampling(), n, logprobs=2) for n in range(2, 9)]
    assert list(map(answer, run(engine, *requests))) == [answer(run(engine, each)[0]) for each in requests]


@pytest.mark.parametrize("is_cached", [True, False])
def test_per_layer_embeddings_take_no_memory_until_they_are_read(tiny_model, monkeypatch, is_cached):
    def resident(array):
        for area in re.split(r"\n(?=\w+-)", Path("/proc/self/smaps").read_text()):
            if int(area.partition("-")[0], 16) == array.ctypes.data:
                return int(re.search(r"Rss: +(\d+)", area)[1]) << 10

    monkeypatch.setenv("GEMMA_SERVE_WEIGHT_CACHE_GIB", str(int(is_cached)))
    checkpoint = open_checkpoint(str(tiny_model(E2B, vocab_size=32_768)))
    for _ in ("packed", "found again"):
        weights = load_weights(checkpoint, "auto")
        table = weights.arrays[LAYER_TABLE]
        assert table.nbytes == 32_768 * 9 * 32 * 2 > packed_bytes(checkpoint, "auto")
        assert resident(table) < table.nbytes / 4
        assert table.any(axis=-1).all()
        assert resident(table) > table.nbytes * 0.9
        weights.release_rows()
        assert resident(table) < table.nbytes / 4


@pytest.mark.parametrize(
    ("size", "billions", "cache_gib"),
    [
        ("e2b", 4.63, 0.76),
        ("e4b", 7.46, 2.0),
        ("12b", 11.9, 4.3),
        ("26b-a4b", 25.2, 5.2),
        ("31b", 30.7, 20.8),
    ],
)
def test_the_presets_have_the_published_sizes(size, billions, cache_gib):
    checkpoint = open_checkpoint(f"random:gemma-4-{size}")
    config, stacks = checkpoint.config, checkpoint.architecture.stacks.values()
    shapes = [
        shape
        for weight, layers in stacks
        for role, shape in weight.parts.items()
        for _ in layers
        if role != "key_as_value"
    ]
    assert sum(np.prod(shape) for shape in shapes) / 1e9 == pytest.approx(billions, rel=0.003)
    cached = sum(
        4 * s.kv_heads * s.head_dim * (s.window or config.context) * n for s, n in config.cache_groups.items()
    )
    assert cached / 2**30 == pytest.approx(cache_gib, rel=0.02)


def test_the_old_names_still_mean_gemma_3():
    assert [PRESETS[name].config.family for name in ("12b", "gemma-4-12b")] == ["gemma3", "gemma4"]
    with pytest.raises(ModelError, match=r"no model 'random:gemma-4-7b'. Choose one of .*random:gemma-4-e2b"):
        open_checkpoint("random:gemma-4-7b")


@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        ({}, "layers.2.experts.gate_up_proj", "lacks the tensor layers.2.experts.gate_up_proj. Download"),
        ({}, "layers.0.router.per_expert_scale", "lacks the tensor layers.0.router.per_expert_scale"),
        ({"num_experts": 4}, None, r"router.proj.weight has the shape \(6, 96\)"),
        ({"moe_intermediate_size": 64}, None, r"experts.gate_up_proj has the shape \(6, 64, 96\)"),
        ({"top_k_experts": 7}, None, "it chooses 7 of 6 experts"),
        ({"top_k_experts": None}, None, "expert chosen is None"),
        ({"enable_moe_block": False}, None, "uses the tensor layers.0.experts.down_proj"),
        ({"num_kv_shared_layers": 3}, None, "shares keys and values that no layer of its kind computes"),
        ({"use_bidirectional_attention": "all"}, None, "uses bidirectional attention"),
        ({"layer_types": ["chunked_attention"] * 4}, None, "layers of the type 'chunked_attention'"),
        ({"model_type": "gemma4_diffusion"}, None, "the architecture 'gemma4_diffusion'"),
    ],
)
def test_a_bad_checkpoint_gets_one_message(tiny_model, tmp_path, settings, dropped, message):
    folder = shutil.copytree(tiny_model(EXPERTS), tmp_path / "bad")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if name != f"model.{dropped}"},
        folder / "model.safetensors",
    )
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(folder))


def test_one_missing_value_matrix_is_not_taken_for_keys_as_values(tiny_model, tmp_path):
    def drop(tensors):
        return {name: each for name, each in tensors.items() if name != "blk.2.attn_v.weight"}

    with pytest.raises(ModelError, match=r"lacks the tensor blk\.2\.attn_v\.weight"):
        open_checkpoint(str(write_converted(E2B, tiny_model(E2B), tmp_path / "m.gguf", drop)))
