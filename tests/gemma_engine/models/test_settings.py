"""What is read from a model's settings: its shape, its sampling defaults and its stop tokens."""

import json

import pytest

from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.formats.hf_config import read_config
from gemma_engine.models import FAMILIES, PRESETS
from gemma_engine.models.common import GgufHeader
from gemma_engine.types import Defaults, Penalties, Rope, Sampling
from tests.gemma_engine.loading.writers import (
    LLAMA3_DIVISORS,
    LLAMA3_ROPE,
    VOCAB,
    hf_settings,
    write_gguf,
    write_hf,
)

LOCAL, GLOBAL = (16, Rope(300.0)), (None, Rope(500_000.0, (8.0,)))
TWO_LOCAL_THEN_GLOBAL = [LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL, LOCAL]


def config_of(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return read_config(folder)


def test_class_defaults_complete_the_config_of_4b(tmp_path):
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    }
    assert config_of(tmp_path, {"model_type": "gemma3", "text_config": text}) == PRESETS["4b"].config


def test_a_gguf_header_of_27b():
    settings = {
        "block_count": 62,
        "embedding_length": 5376,
        "feed_forward_length": 21504,
        "context_length": 131072,
        "attention.head_count": 32,
        "attention.head_count_kv": 16,
        "attention.key_length": 128,
        "attention.sliding_window": 1024,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.scaling.factor": 8.0,
    }
    header = GgufHeader(settings, embedding_rows=262_208, has_head=False)
    assert FAMILIES["gemma3"].config_from_gguf(header) == PRESETS["27b"].config


def test_both_spellings_of_a_gemma_config(tmp_path):
    base = hf_settings("gemma3") | {"query_pre_attn_scalar": 16}
    older = base | {"rope_local_base_freq": 300.0, "sliding_window_pattern": 3}
    newer = {key: value for key, value in base.items() if not key.startswith("rope")}
    newer["layer_types"] = [
        "full_attention" if layer in (2, 5) else "sliding_attention" for layer in range(7)
    ]
    newer["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500_000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    }
    config = config_of(tmp_path, older)
    assert config == config_of(tmp_path, newer)
    assert [(spec.window, spec.rope) for spec in config.layers] == TWO_LOCAL_THEN_GLOBAL
    assert {spec.query_scale for spec in config.layers} == {0.25}


@pytest.mark.parametrize("pattern", [3, [True, True, False, True, True, False, True]])
def test_a_gguf_may_give_its_own_local_layers(tmp_path, pattern):
    keys = {"gemma3.attention.sliding_window_pattern": pattern, "gemma3.rope.freq_base_swa": 300.0}
    config = open_checkpoint(str(write_gguf(tmp_path / "m.gguf", keys=keys))).config
    assert [(spec.window, spec.rope) for spec in config.layers] == TWO_LOCAL_THEN_GLOBAL


def test_both_spellings_of_llama_3_scaling(tmp_path):
    newer = {"model_type": "llama", "head_dim": 32, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500_000}}
    for settings in (hf_settings("llama"), newer):
        rope = config_of(tmp_path, settings).layers[0].rope
        assert (rope.base, rope.divisors) == (500_000, pytest.approx(LLAMA3_DIVISORS, rel=1e-6))


@pytest.mark.parametrize(
    ("family", "generation", "sampling", "stop_tokens"),
    [
        ("gemma3", {}, Sampling(1.0, 64, 0.95), {1, 106}),
        ("gemma3", {"top_k": None, "top_p": 0.5, "eos_token_id": 7}, Sampling(1.0, 64, 0.5), {1, 7, 106}),
        ("llama", {"do_sample": False, "top_k": -1}, Sampling(0.0), {1}),
        ("qwen3", {"temperature": 0.6, "top_k": 20, "eos_token_id": [5, 9999]}, Sampling(0.6, 20), {1, 5}),
    ],
)
def test_generation_config(tmp_path, family, generation, sampling, stop_tokens):
    (write_hf(tmp_path, family) / "generation_config.json").write_text(json.dumps(generation))
    checkpoint = open_checkpoint(str(tmp_path))
    assert (checkpoint.defaults.sampling, checkpoint.stop_tokens) == (sampling, stop_tokens)


def test_penalties_and_stop_strings_of_a_generation_config(tmp_path):
    generation = {"repetition_penalty": 1.05, "min_p": 0.1, "stop_strings": "END", "max_new_tokens": 9}
    (write_hf(tmp_path, "qwen3") / "generation_config.json").write_text(json.dumps(generation))
    expected = Defaults(Sampling(min_p=0.1), Penalties(repetition=1.05), stop=("END",))
    assert open_checkpoint(str(tmp_path)).defaults == expected


def test_a_folder_stops_at_the_end_of_a_turn_that_its_configs_omit(tmp_path):
    added = [{"id": 200 + i, "content": piece} for i, piece in enumerate(["<|eot_id|>", "<think>", "<done>"])]
    (write_hf(tmp_path, "llama") / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<done>"}}))
    assert open_checkpoint(str(tmp_path)).stop_tokens == {1, 200, 202}


def test_stop_tokens_and_sampling_of_a_gguf(tmp_path):
    keys = {
        "tokenizer.ggml.tokens": [str(token) for token in range(VOCAB - 2)] + ["<|im_start|>", "<|im_end|>"],
        "tokenizer.ggml.eot_token_id": 9,
        "general.sampling.temp": 0.6,
        "general.sampling.top_p": 0.95,
        "general.sampling.penalty_repeat": 1.25,
    }
    checkpoint = open_checkpoint(str(write_gguf(tmp_path / "m.gguf", "qwen3", keys=keys)))
    assert checkpoint.defaults.penalties == Penalties(repetition=1.25, window=64)
    assert (checkpoint.stop_tokens, checkpoint.defaults.sampling) == ({1, 9, 202}, Sampling(0.6, 0, 0.95))
