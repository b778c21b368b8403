"""The same model, as other programs than transformers and llama.cpp save it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gemma_engine.loading import load_weights, open_checkpoint
from gemma_engine.loading.formats.peft_config import read_peft_config
from gemma_engine.loading.packing.weights import load_tower
from tests.conversions import write_converted
from tests.gemma_engine.loading.writers import write_gguf
from tests.tiny_embedders import write_tiny_embedder
from tests.tiny_hybrid import write_hybrid_gguf
from tests.tiny_towers import TOWERS, write_seeing_model


def identity(path):
    checkpoint = open_checkpoint(str(path))
    return checkpoint.config, load_weights(checkpoint, "auto").digest


def test_ollamas_qwen3_5(hybrid_model, tmp_path):
    def as_ollama_has_it(keys, tensors):
        keys.pop("qwen35.attention.recurrent_layers", None)
        depth = keys["qwen35.block_count"][1] - keys.pop("qwen35.nextn_predict_layers")[1]
        heads = keys["qwen35.attention.head_count_kv"][1]
        keys["qwen35.block_count"][1] = depth
        keys["qwen35.attention.head_count_kv"] = (
            ["ARRAY", "UINT32"],
            [heads if f"blk.{layer}.attn_q.weight" in tensors else 0 for layer in range(depth)],
        )
        for name in list(tensors):
            renamed = name.replace("ssm_dt.bias", "ssm_dt").replace(f"blk.{depth}.", "mtp.layers.0.")
            tensors[renamed] = tensors.pop(name)

    ollamas = write_hybrid_gguf(hybrid_model, tmp_path / "a.gguf", as_ollama_has_it)
    assert identity(ollamas) == identity(write_hybrid_gguf(hybrid_model, tmp_path / "b.gguf"))


def test_ollamas_gemma_4_with_experts(tiny_model, tmp_path):
    def renamed(tensors):
        tensors["model.vision_tower.std_bias"] = np.ones(8, np.float32), "F32"
        names = (name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale") for name in tensors)
        return dict(zip(names, tensors.values(), strict=True))

    folder = tiny_model(name := "gemma-26b-like")
    ollamas = write_converted(name, folder, tmp_path / "a.gguf", renamed)
    assert identity(ollamas) == identity(write_converted(name, folder, tmp_path / "b.gguf"))


def test_mlx_keeps_a_patchs_channels_last(tmp_path, monkeypatch):
    monkeypatch.setitem(TOWERS["gemma-27b-like"], "patch_size", 6)  # with 3, both orders have one shape
    original = write_seeing_model("gemma-27b-like", tmp_path / "m")
    folder = shutil.copytree(original, tmp_path / "mlx")
    tensors = load_file(folder / "model.safetensors")
    [name] = [name for name in tensors if name.endswith("patch_embedding.weight")]
    tensors[name] = np.ascontiguousarray(tensors[name].transpose(0, 2, 3, 1))
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    ours, theirs = (
        load_tower(open_checkpoint(str(each)).open_tower("images"), "auto") for each in (original, folder)
    )
    assert theirs.digest == ours.digest


def test_transformers_4_57_saves_embedding_gemmas_window_halved(tmp_path):
    folder = write_tiny_embedder("embedding-gemma", tmp_path / "m")
    original, settings = identity(folder), json.loads((folder / "config.json").read_text())
    settings["sliding_window"] = settings["sliding_window"] // 2 + 1
    (folder / "config.json").write_text(json.dumps(settings))
    assert identity(folder) == original


def test_a_gemma_3_that_pools_its_last_token_is_causal(tmp_path):
    embedder = open_checkpoint(str(write_gguf(tmp_path / "a.gguf", keys={"gemma3.pooling_type": 3})))
    assert embedder.embedder.pooling == "last"
    assert embedder.config == open_checkpoint(str(write_gguf(tmp_path / "b.gguf"))).config


@pytest.mark.parametrize("ending", ["", "-bnb-4bit", "-unsloth-bnb-4bit"])
def test_unsloths_qlora_adapters_mean_the_unquantised_base(tiny_adapter, ending):
    folder = tiny_adapter("llama", base_model_name_or_path=f"unsloth/gemma-3-4b-it{ending}")
    assert read_peft_config(folder).base == "unsloth/gemma-3-4b-it"
