"""Gemma 4's config from each format. Its layers differ, so each is read as a model of that layer alone."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemma_engine.models.common import GgufHeader, HfSettings, UnsupportedError
from gemma_engine.models.common.config import check_depth
from gemma_engine.models.gemma4.tensor_names import TENSOR_NAMES
from gemma_engine.types import Experts, ModelConfig
from gemma_engine.types.model import KvSource

NAME = "gemma4"
LOCAL = "sliding_attention"
GLOBAL = "full_attention"
ROPE_PARAMETERS = {
    LOCAL: {"rope_type": "default", "rope_theta": 10_000.0},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
STILL = 1e29  # a GGUF holds a pair still with a divisor above this
HF_DEFAULTS: Mapping[str, Any] = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": None,  # it is given by the kind of layer
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}


def config_from_hf(settings: HfSettings) -> ModelConfig:
    is_unified = "unified" in settings["model_type"]  # another class, with defaults of its own
    defaults = (1024, 262_144, 0) if is_unified else (512, 131_072, 256)
    keys = "sliding_window", "max_position_embeddings", "hidden_size_per_layer_input"
    own: dict[str, Any] = dict(zip(keys, defaults, strict=True)) | settings
    own["rope_parameters"] = own.get("rope_parameters") or ROPE_PARAMETERS
    cap = own.pop("final_logit_softcapping", None)
    if own.get("use_bidirectional_attention") == "vision":  # text stays causal
        del own["use_bidirectional_attention"]

    depth = check_depth(own["num_hidden_layers"])
    kinds = own.get("layer_types") or [LOCAL if (index + 1) % 6 else GLOBAL for index in range(depth)]
    configs = [_hf_layer(own, index, kinds[index] if index < depth - 1 else GLOBAL) for index in range(depth)]
    return _joined(configs, cap)


def config_from_gguf(header: GgufHeader) -> ModelConfig:
    depth = check_depth(header.settings["block_count"])
    is_local = header.settings["attention.sliding_window_pattern"]
    # No key says that keys are values. One missing tensor is damage, not that.
    values = (TENSOR_NAMES["value"].gguf.format(index) for index in range(depth) if not is_local[index])
    is_tied = not any(name in header.tensors for name in values)
    configs = [_gguf_layer(header, index, is_local[index], is_tied) for index in range(depth)]
    return _joined(configs, header.settings.get("final_logit_softcapping"))


def is_edge_size(config: ModelConfig) -> bool:
    """Whether it is E2B or E4B. No setting says so, but only they have per-layer embeddings."""
    return config.layers[0].per_layer_width is not None


def _hf_layer(settings: dict[str, Any], index: int, kind: str) -> ModelConfig:
    if kind not in (LOCAL, GLOBAL):
        raise UnsupportedError(f"layers of the type {kind!r}")
    is_tied = kind == GLOBAL and settings.get("attention_k_eq_v")
    is_shared = index >= settings["num_hidden_layers"] - (settings.get("num_kv_shared_layers") or 0)
    own = HfSettings(settings)
    if "per_layer_config" in settings:  # what saving a model turns the keys below into
        own |= {int(key): each for key, each in (settings["per_layer_config"] or {}).items()}.get(index, {})
    elif kind == GLOBAL:
        own["head_dim"] = settings["global_head_dim"]
        if is_tied and (kv_heads := settings.get("num_global_key_value_heads")):
            own["num_key_value_heads"] = kv_heads
    if is_shared and own.get("use_double_wide_mlp"):
        own["intermediate_size"] *= 2
    if kind == LOCAL and not own["sliding_window"]:
        raise ValueError(f"window is {own['sliding_window']!r}")
    config = own.config(NAME, "hidden_activation", kind)
    expert_keys = "num_experts", "top_k_experts", "moe_intermediate_size"
    spec = replace(
        config.layers[0],
        window=own["sliding_window"] if kind == LOCAL else None,
        kv=_kv_source(is_shared, bool(is_tied)),
        experts=Experts(*(own[key] for key in expert_keys)) if own.get("enable_moe_block") else None,
        per_layer_width=own["hidden_size_per_layer_input"] or None,
    )
    return replace(config, layers=(spec,))


def _gguf_layer(header: GgufHeader, index: int, is_local: bool, is_tied: bool) -> ModelConfig:
    own: dict[str, Any] = {**header.settings, "final_logit_softcapping": None}
    for key in ("feed_forward_length", "attention.head_count", "attention.head_count_kv"):
        own[key] = int(own[key][index]) if np.ndim(own[key]) else own[key]
    if is_local:
        own |= {"rope.freq_base": ROPE_PARAMETERS[LOCAL]["rope_theta"]}
        own |= {key.removesuffix("_swa"): value for key, value in own.items() if key.endswith("_swa")}
    count = own.pop("expert_count", 0)
    divisors = None if is_local else header.rope_divisors
    if divisors is not None:
        divisors = np.where(divisors > STILL, np.inf, divisors)
    config = replace(header, settings=own, rope_divisors=divisors).config(NAME)
    is_shared = index >= own["block_count"] - own.get("attention.shared_kv_layers", 0)
    experts = Experts(count, own["expert_used_count"], own["expert_feed_forward_length"]) if count else None
    spec = replace(
        config.layers[0],
        window=own["attention.sliding_window"] if is_local else None,
        kv=_kv_source(is_shared, is_tied and not is_local),
        experts=experts,
        per_layer_width=own.get("embedding_length_per_layer_input") or None,
    )
    return replace(config, layers=(spec,), activation="gelu")


def _kv_source(is_shared: bool, is_tied: bool) -> KvSource:
    if is_shared:
        return "shared"
    return "tied" if is_tied else "own"


def _joined(by_layer: list[ModelConfig], cap: float | None) -> ModelConfig:
    return replace(
        by_layer[0],
        layers=tuple(replace(each.layers[0], query_scale=1.0) for each in by_layer),
        embedding_scale=by_layer[0].width ** 0.5,
        logit_cap=float(cap) if cap else None,
    )
