"""The JSON files of a Hugging Face folder, by the conventions of transformers."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gemma_engine import variants
from gemma_engine.checkpoints.checkpoint import END_PIECES, unsupported
from gemma_engine.errors import ModelError
from gemma_engine.spec import ModelConfig, Rope, Sampling

Settings = dict[str, Any]

# A config may omit whatever equals the default of its class.
_LLAMA: Settings = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
_QWEN3 = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "eos_token_id": None,
}
_GEMMA3: Settings = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "rope_theta": variants.GEMMA_GLOBAL_ROPE.base,
    "rope_local_base_freq": variants.GEMMA_LOCAL_ROPE.base,
    "sliding_window": 4096,
    "sliding_window_pattern": variants.GEMMA_PATTERN,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_DEFAULTS = {"llama": _LLAMA, "qwen3": _QWEN3, "gemma3": _GEMMA3}
_REFUSED = {
    "attention_bias": "biases",
    "mlp_bias": "biases",
    "attn_logit_softcapping": "soft-capped logits",
    "final_logit_softcapping": "soft-capped logits",
    "use_bidirectional_attention": "bidirectional attention",
    "use_sliding_window": "Qwen's sliding window",
}


def read_json(path: Path, *, optional: bool = False) -> Settings:
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Repair it or download it again.") from error


def read_config(folder: Path) -> ModelConfig:
    settings = _settings(folder)
    family, width, heads = settings["model_type"], settings["hidden_size"], settings["num_attention_heads"]
    head_dim = settings.get("head_dim") or width // heads
    activation = settings["hidden_activation" if family == "gemma3" else "hidden_act"]
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise unsupported(folder, f"the activation {activation!r}")
    config = ModelConfig(
        family=family,
        vocab_size=settings["vocab_size"],
        layers=settings["num_hidden_layers"],
        width=width,
        ffn_width=settings["intermediate_size"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        context=settings["max_position_embeddings"],
        query_scale=head_dim**-0.5,
        rope=_rope(folder, settings, "full_attention", head_dim),
        norm_eps=float(settings["rms_norm_eps"]),
        activation="silu" if activation == "silu" else "gelu",
        tied_head=bool(settings["tie_word_embeddings"]),
        qk_norm=family != "llama",
    )
    if family != "gemma3":
        return config
    if kinds := settings.get("layer_types"):
        local_layers = tuple(layer for layer in range(config.layers) if kinds[layer] == "sliding_attention")
    else:
        local_layers = variants.local_layers(config.layers, settings["sliding_window_pattern"])
    return replace(
        config,
        vocab_size=variants.gemma_vocab(config.vocab_size),
        query_scale=settings["query_pre_attn_scalar"] ** -0.5,
        embedding_scale=width**0.5,
        post_norms=True,
        local_layers=local_layers,
        window=settings["sliding_window"],
        local_rope=_rope(folder, settings, "sliding_attention", head_dim),
    )


def read_sampling(folder: Path, config: ModelConfig) -> Sampling:
    generation = read_json(folder / "generation_config.json", optional=True)
    given = {
        key: generation[key] for key in ("temperature", "top_k", "top_p") if generation.get(key) is not None
    }
    if generation.get("do_sample") is False:
        given["temperature"] = 0.0
    if "top_k" in given:
        given["top_k"] = max(0, int(given["top_k"]))
    return replace(variants.GEMMA_SAMPLING if config.family == "gemma3" else Sampling(), **given)


def read_stop_tokens(folder: Path, config: ModelConfig) -> frozenset[int]:
    tokens = set()
    for settings in (_settings(folder), read_json(folder / "generation_config.json", optional=True)):
        declared = settings.get("eos_token_id")
        tokens |= set(declared) if isinstance(declared, list) else {declared}
    if config.family == "gemma3":
        tokens |= variants.GEMMA_STOP_TOKENS
    else:
        tokens |= _named_ends(folder)
    return frozenset(token for token in tokens if token is not None and 0 <= token < config.vocab_size)


def _settings(folder: Path) -> Settings:
    """The text model's part of config.json, with defaults filled in."""
    outer = read_json(folder / "config.json")
    model_type = outer.get("model_type")
    family = "gemma3" if model_type == "gemma3_text" else model_type
    if family not in _DEFAULTS:
        raise unsupported(folder, f"the architecture {model_type!r}")
    settings = _DEFAULTS[family] | outer | (outer.get("text_config") or {}) | {"model_type": family}
    if settings.get("quantization_config"):
        raise ModelError(
            f"{folder} holds quantised safetensors, which are not supported. "
            "Use the unquantised model with --precision, or a GGUF file."
        )
    for key, feature in _REFUSED.items():
        if settings.get(key):
            raise unsupported(folder, f"{feature} ({key})")
    return settings


def _rope(folder: Path, settings: Settings, layer_type: str, head_dim: int) -> Rope:
    if layer_type == "sliding_attention":
        rope = {"rope_theta": settings["rope_local_base_freq"]}
    else:
        rope = {"rope_theta": settings["rope_theta"]} | (settings.get("rope_scaling") or {})
    newer = settings.get("rope_parameters") or {}
    rope |= (newer.get(layer_type) or {}) if settings["model_type"] == "gemma3" else newer

    base, kind = float(rope["rope_theta"]), rope.get("rope_type", rope.get("type", "default"))
    if (settings | rope).get("partial_rotary_factor") not in (None, 1):
        raise unsupported(folder, "RoPE on part of a head")
    if kind == "default":
        return Rope(base)
    if kind == "linear":
        return Rope(base, (float(rope["factor"]),))
    if kind != "llama3":
        raise unsupported(folder, f"{kind} RoPE scaling")
    # Pairs that turn often within the original context keep their speed; slow ones are divided by the factor.
    turns = (
        rope["original_max_position_embeddings"] * base ** (-np.arange(0, head_dim, 2) / head_dim) / 2 / np.pi
    )
    speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return Rope(base, tuple((1 / speeds).astype(np.float32).tolist()))


def _named_ends(folder: Path) -> set[int]:
    """The tokenizer's own end token, and the ends of a turn that are known by name."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    end = settings.get("eos_token")
    pieces = END_PIECES | {end["content"] if isinstance(end, dict) else end}
    added = read_json(folder / "tokenizer.json", optional=True).get("added_tokens", [])
    return {token["id"] for token in added if token["content"] in pieces}
