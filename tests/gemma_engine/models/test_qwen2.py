"""Qwen2.5 from a GGUF file, and under load. test_accuracy.py holds its safetensors to transformers."""

import gguf
import numpy as np
from safetensors.numpy import load_file

from gemma_engine import Engine
from gemma_engine.diagnosis import diagnose
from gemma_engine.types import EngineOptions, Request
from tests.gemma_engine.running import answer, greedy, prompt_errors, run
from tests.goldens import load_golden


def write_gguf(folder, path):
    """With the keys that llama.cpp's converter writes, and its names for the tensors."""
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_block_count(3)
    writer.add_context_length(1024)
    writer.add_embedding_length(224)
    writer.add_feed_forward_length(288)
    writer.add_head_count(7)
    writer.add_head_count_kv(1)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{token}" for token in range(512)])
    writer.add_token_scores([0.0] * 512)
    writer.add_token_types([gguf.TokenType.NORMAL] * 512)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 3)
    for name, tensor in load_file(folder / "model.safetensors").items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_matches_transformers(tiny_model, tmp_path):
    engine = Engine.load(write_gguf(tiny_model("qwen2.5"), tmp_path / "m.gguf"), max_batch=1, bf16_dots=False)
    golden = load_golden("qwen2.5")
    assert prompt_errors(engine, golden).mean() < 0.0015
    assert greedy(engine, golden) == golden["greedy"]


def test_the_biases_give_the_same_bits_in_any_batch(tiny_model):
    engine = Engine.load(tiny_model("qwen2.5"), precision="q8", prefix_cache=False, step_tokens=37)
    requests = [
        Request(str(n), tuple(range(3, 9 * n)), 8, logprobs=2, prompt_logprobs=True) for n in range(1, 9)
    ]
    alone = [answer(run(engine, request)[0]) for request in requests]
    assert [answer(reply) for reply in run(engine, *requests)] == alone


def test_diagnose_follows_it(tiny_model):
    assert diagnose(str(tiny_model("qwen2.5")), EngineOptions(), "Some text. " * 9).first_off is None
