"""A tiny Qwen3.5 in each form, and a d3 decision model on it. tests/goldens/hybrid.json goes with them."""

import hashlib
import json
import re
from itertools import product
from string import ascii_uppercase

import gguf
import numpy as np

from tests.conversions import hf_tensors, write_gguf
from tests.goldens import load_golden
from tests.tiny_models import write_bf16_safetensors

KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, WIDTH = 2, 4, 32, 64, 96
TEXT_CONFIG = {
    "model_type": "qwen3_5_text",
    **{"vocab_size": 512, "hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 5},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "max_position_embeddings": 2048},
    "layer_types": [
        "linear_attention",
        "linear_attention",
        "full_attention",
        "linear_attention",
        "full_attention",
    ],
    **{"linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": KEY_SIZE, "linear_value_head_dim": VALUE_SIZE, "mtp_num_hidden_layers": 1},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **{"mrope_section": [6, 5, 5], "mrope_interleaved": True},
    },
    **{"tie_word_embeddings": True, "eos_token_id": 2, "rms_norm_eps": 1e-6},
}
MARKERS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
)
CODES = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))][:255]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A state, and questions as /v1/systemone takes them. Qwen2 and Qwen3.5 split the Hindi differently.
D3_STATE = {"ticket": "कि: my café order is late"}
D3_QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is it late?"},
    "angry": {"type": "noul", "instructions": "Angry?", "criteria": {"true": "Shouting"}},
    "team": {
        "type": "choice",
        "instructions": "Whose?",
        "criteria": {"post": "Parcels\nand letters", "bank": None},
    },
    "stars": {"type": "score", "instructions": "How bad?", "criteria": ["fine", "poor", "awful"]},
}


def write_hybrid(folder, template=None):
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
    }
    tensors = {f"model.language_model.{name}": each for name, each in _tensors().items()}
    guessing = {
        name.replace("layers.4", "mtp.layers.0"): each
        for name, each in _tensors().items()
        if "layers.4" in name
    }
    return _write(folder, config, tensors | guessing, template)


def write_d3(folder, template, **changes):
    tensors = {f"language_model.{name}": each for name, each in _tensors().items()} | {
        "visual.pos_embed.weight": np.ones((4, 8))
    }
    _write(folder, {"architectures": ["Qwen3_5Model"], "model_type": "qwen3_5"}, tensors, template)
    vocabulary = _tokenizer()["model"]["vocab"]
    settings = {
        "format_id": "d3-code-readout-v1",
        "attention_mode": "noncausal_full_attention",
        "max_length": None,
    }
    settings |= {
        "pooling": "last_token",
        "temperature": 1.5,
        "codes": CODES,
        "token_ids": [vocabulary[code] for code in CODES],
    }
    (folder / "decision_config.json").write_text(json.dumps(settings | changes))
    write_bf16_safetensors(
        folder / "readout.safetensors", {"weight": np.random.RandomState(1).normal(0, 0.15, (255, WIDTH))}
    )
    return folder


def _write(folder, config, tensors, template):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"text_config": TEXT_CONFIG}))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    (folder / "tokenizer_config.json").write_text(
        '{"eos_token": "<|im_end|>", "tokenizer_class": "TokenizersBackend"}'
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    write_bf16_safetensors(folder / "model.safetensors", tensors)
    return folder


def _tensors():
    random, values = np.random.RandomState(0), VALUE_HEADS * VALUE_SIZE
    channels = 2 * KEY_HEADS * KEY_SIZE + values
    mlp = {"mlp.gate_proj": (128, WIDTH), "mlp.up_proj": (128, WIDTH), "mlp.down_proj": (WIDTH, 128)}
    mlp |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    recurrent = {"in_proj_qkv": (channels, WIDTH), "in_proj_z": (values, WIDTH), "out_proj": (WIDTH, values)}
    recurrent |= {
        "in_proj_a": (VALUE_HEADS, WIDTH),
        "in_proj_b": (VALUE_HEADS, WIDTH),
        "conv1d": (channels, 1, 4),
    }
    full = {"q_proj": (512, WIDTH), "k_proj": (128, WIDTH), "v_proj": (128, WIDTH), "o_proj": (WIDTH, 256)}
    full |= {"q_norm": (128,), "k_norm": (128,)}
    tensors = {
        "embed_tokens.weight": random.normal(0, 0.2, (512, WIDTH)),
        "norm.weight": random.uniform(0.5, 1.5, WIDTH) * random.choice([-1, 1], WIDTH) - 1,
    }
    for layer, kind in enumerate(TEXT_CONFIG["layer_types"]):
        block, shapes = ("self_attn", full) if kind == "full_attention" else ("linear_attn", recurrent)
        for name, shape in (mlp | {f"{block}.{name}": shape for name, shape in shapes.items()}).items():
            noise = (
                random.normal(0, shape[-1] ** -0.5, shape) if shape[1:] else random.uniform(-0.5, 0.5, shape)
            )
            tensors[f"layers.{layer}.{name}.weight"] = noise
        if shapes is recurrent:
            tensors[f"layers.{layer}.{block}.A_log"] = np.array([-6, -1, -3, 0.5])  # long and short memories
            tensors[f"layers.{layer}.{block}.dt_bias"] = random.normal(0, 1, VALUE_HEADS)
            tensors[f"layers.{layer}.{block}.norm.weight"] = random.uniform(0.5, 1.5, VALUE_SIZE)
    return tensors


def _tokenizer():
    merges = [*map(list, CODES[26:]), ["ķ", "à"]]  # the last joins a Hindi letter to its vowel sign
    pieces = [
        *MARKERS,
        *map(chr, (*range(33, 127), *range(161, 173), *range(174, 324))),
        *map("".join, merges),
    ]
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    in_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": piece, "special": id < 3, **exact} for id, piece in enumerate(MARKERS)
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, in_bytes]},
        "decoder": in_bytes,
        "model": {"type": "BPE", "vocab": {piece: id for id, piece in enumerate(pieces)}, "merges": merges},
    }


def digest(values):
    return hashlib.sha256(repr(values.shape).encode() + values.astype(np.float16).tobytes()).hexdigest()[:8]


def write_hybrid_gguf(folder, path, change=lambda keys, tensors: None):
    """Each tensor must come out as llama.cpp's converter wrote it."""
    record, names = load_golden("hybrid")["gguf"], gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, 6)
    tensors = {}
    for name, values in hf_tensors(folder).items():
        name = name.replace("language_model.", "").replace("mtp.layers.0", "model.layers.5")
        if "linear_attn" in name and "attn.norm" not in name:
            values = _tiled(values.squeeze().T).T if "out_proj" in name else _tiled(values.squeeze())
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        stored = names.get_name(re.sub("dt_bias", "dt_proj.bias", name), try_suffixes=(".weight", ".bias"))
        kind, expected = record["tensors"].pop(stored)
        tensors[stored] = np.ascontiguousarray(-np.exp(values) if "A_log" in name else values), kind
        assert digest(tensors[stored][0]) == expected, stored
    assert not record["tensors"]
    change(record["keys"], tensors)
    write_gguf(path, record["keys"], tensors)
    return path


def _tiled(rows):
    """The value heads, which are its last rows, take the key heads in turn."""
    count = min(len(rows), VALUE_HEADS * VALUE_SIZE)
    heads = rows[-count:].reshape(KEY_HEADS, VALUE_HEADS // KEY_HEADS, -1).swapaxes(0, 1)
    return np.concatenate([rows[:-count], heads.reshape(rows[-count:].shape)])
