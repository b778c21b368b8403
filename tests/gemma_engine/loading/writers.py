"""One tiny model of each family, written in every format by that format's own library."""

import json
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from gemma_engine.models import PRESETS

VOCAB, LAYERS, WIDTH, FFN, HEADS, KV_HEADS, HEAD = 203, 7, 64, 256, 4, 2, 32
MATRICES = {
    "self_attn.q_proj": (HEADS * HEAD, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD),
    "mlp.gate_proj": (FFN, WIDTH),
    "mlp.up_proj": (FFN, WIDTH),
    "mlp.down_proj": (WIDTH, FFN),
}
ORBAX_NORMS = {
    "input_layernorm": "pre_attention_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_norm": "attn/_query_norm",
    "self_attn.k_norm": "attn/_key_norm",
    "pre_feedforward_layernorm": "pre_ffw_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
NORM_COUNTS = {"llama": 2, "qwen3": 4, "gemma3": 6}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA3_DIVISORS = [1.0] * 8 + [3.2922626] + [32.0] * 7  # from transformers' inv_freq, at base 500,000


def tiny_weights(family, vocab=VOCAB, seed=0):
    """By Hugging Face's names, in float32 that bfloat16 holds exactly. Only Llama's head is untied."""
    shapes = {"model.embed_tokens": (vocab, WIDTH), "model.norm": (WIDTH,)}
    if family == "llama":
        shapes["lm_head"] = (vocab, WIDTH)
    for layer in range(LAYERS):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in MATRICES.items()}
        for name in list(ORBAX_NORMS)[: NORM_COUNTS[family]]:
            shapes[f"model.layers.{layer}.{name}"] = (HEAD if "self_attn" in name else WIDTH,)
    rng = np.random.default_rng(seed)
    return {
        f"{name}.weight": rng.standard_normal(shape, np.float32).astype(bfloat16).astype(np.float32)
        for name, shape in shapes.items()
    }


def hf_settings(family):
    common = {
        "vocab_size": VOCAB,
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "max_position_embeddings": 512,
        "rope_theta": 500_000.0,
        "eos_token_id": 1,
    }
    gemma = {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": HEAD,
        "sliding_window": 16,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    llama = {"model_type": "llama", "rope_scaling": LLAMA3_ROPE}
    qwen = {"model_type": "qwen3", "tie_word_embeddings": True}
    return common | {"gemma3": gemma, "llama": llama, "qwen3": qwen}[family]


def write_hf(folder, family="gemma3", weights=None, settings=None, shards=1, dtype=bfloat16):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings or hf_settings(family)))
    weights = {name: array.astype(dtype) for name, array in (weights or tiny_weights(family)).items()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    places = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_gguf(path, family="gemma3", weights=None, types=None, keys=None, raw=None, **writer_options):
    """`types` maps part of a name to a type ("" for the rest); `raw` maps a name to its data and type."""
    tensors = {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], LAYERS)
    for hf_name, array in (weights or tiny_weights(family)).items():
        name = names.get_name(hf_name, try_suffixes=[".weight"])
        if array.ndim == 1:
            tensors[name] = (array + 1 if family == "gemma3" else array), Quant.F32
            continue
        if family == "llama" and ("q_proj" in hf_name or "k_proj" in hf_name):
            heads = range(0, len(array), HEAD)
            array = array[[head + i + half for head in heads for i in range(16) for half in (0, 16)]]
        kind = next((kind for part, kind in (types or {}).items() if part in name), Quant.BF16)
        tensors[name] = gguf.quants.quantize(array, kind), kind
    settings = {
        "block_count": LAYERS,
        "embedding_length": WIDTH,
        "feed_forward_length": FFN,
        "context_length": 512,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 500_000.0,
    }
    if family == "gemma3":
        settings |= {
            "attention.sliding_window": 16,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        }
    if family == "llama":
        tensors["rope_freqs.weight"] = np.array(LLAMA3_DIVISORS, np.float32), Quant.F32
    metadata = {f"{family}.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": family, "tokenizer.ggml.eos_token_id": 1} | (keys or {})

    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **writer_options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, kind) in (tensors | (raw or {})).items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_orbax(folder, nested=False, more=None, **handler_options):
    import orbax.checkpoint as ocp

    weights = {name.removesuffix(".weight"): array for name, array in tiny_weights("gemma3").items()}
    modules = {
        "embedder": {"input_embedding": weights["model.embed_tokens"]},
        "embedder/mm_input_projection": {"w": np.ones((3, WIDTH))},
        "final_norm": {"scale": weights["model.norm"]},
        "vision_encoder/embedding": {"kernel": np.ones((3, 3))},
    }
    modules |= more or {}
    for layer in range(LAYERS):
        q, k, v, out, gate, up, down = (weights[f"model.layers.{layer}.{name}"] for name in MATRICES)
        matrices = {
            "attn/q_einsum": np.einsum("nhd->ndh", q.reshape(HEADS, HEAD, WIDTH)),
            "attn/kv_einsum": np.einsum("ckhd->ckdh", np.reshape([k, v], (2, KV_HEADS, HEAD, WIDTH))),
            "attn/attn_vec_einsum": np.einsum("dnh->nhd", out.reshape(WIDTH, HEADS, HEAD)),
            "mlp/gating_einsum": np.stack([gate, up]),
            "mlp/linear": down.T,
        }
        modules |= {f"layer_{layer}/{name}": {"w": array} for name, array in matrices.items()}
        for hf_name, name in ORBAX_NORMS.items():
            modules[f"layer_{layer}/{name}"] = {"scale": weights[f"model.layers.{layer}.{hf_name}"]}

    tree = {}
    for name, leaves in modules.items():
        leaves = {leaf: np.ascontiguousarray(array, bfloat16) for leaf, array in leaves.items()}
        if not nested:
            tree[f"transformer/{name}"] = leaves
            continue
        node, (*parents, last) = tree, name.split("/")
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaves["w"] if "mlp" in parents else leaves
    if nested:
        tree = {"params": tree, "opt_state": {"mu": {"final_norm": {"scale": np.ones(WIDTH)}}}, "step": 3}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handler_options)).save(folder, tree)
    return folder


def add_preset(monkeypatch, name, config):
    monkeypatch.setitem(PRESETS, name, replace(PRESETS["270m"], config=config))
