"""Dense Qwen3.5, for text: three gated DeltaNets to each layer of attention, whose heads have gates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemma_engine.layers import (
    DecoderContext,
    Lazy,
    PagedCache,
    Weight,
    attention,
    delta_net,
    delta_net_weights,
    gated_mlp_weights,
    linear,
    norm_weights,
)
from gemma_engine.models.common import GgufHeader, HfSettings, TensorNames, UnsupportedError
from gemma_engine.models.qwen3 import Qwen3
from gemma_engine.text.markup import CallSyntax
from gemma_engine.types import LayerSpec, ModelConfig, Recurrence

RECURRENT = "linear_attention"
FULL = "full_attention"
CALLS = CallSyntax(
    "<tool_call>",
    "\n<function=",
    ">\n",
    "</function>\n",
    "</tool_call>",
    "\n",
    after_text="\n\n",
    has_tags=True,
)


def _in_layer(hf: str, gguf: str) -> TensorNames:
    return TensorNames(f"layers.{{}}.{hf}", f"blk.{{}}.{gguf}")


class Qwen35(Qwen3):
    name = "qwen35"
    title = "dense Qwen3.5"
    hf_model_types = ("qwen3_5", "qwen3_5_text")
    hf_defaults: Mapping[str, Any] = {
        **Qwen3.hf_defaults,
        "vocab_size": 248_320,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    tensor_names: Mapping[str, TensorNames] = {
        **Qwen3.tensor_names,
        "query": _in_layer("self_attn.q_proj.weight[0 of each head]", "attn_q.weight[0 of each head]"),
        "head_gate": _in_layer("self_attn.q_proj.weight[1 of each head]", "attn_q.weight[1 of each head]"),
        "ffn_norm": _in_layer("post_attention_layernorm.weight", "post_attention_norm.weight"),
        "delta_qkv": _in_layer("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"),
        "delta_gate": _in_layer("linear_attn.in_proj_z.weight", "attn_gate.weight"),
        "delta_decay": _in_layer("linear_attn.in_proj_a.weight", "ssm_alpha.weight"),
        "delta_write": _in_layer("linear_attn.in_proj_b.weight", "ssm_beta.weight"),
        "delta_out": _in_layer("linear_attn.out_proj.weight", "ssm_out.weight"),
        "delta_convolution": _in_layer("linear_attn.conv1d.weight", "ssm_conv1d.weight"),
        "delta_rate": _in_layer("linear_attn.A_log", "ssm_a"),
        "delta_rate_bias": _in_layer("linear_attn.dt_bias", "ssm_dt.bias|blk.{}.ssm_dt"),
        "delta_norm": _in_layer("linear_attn.norm.weight", "ssm_norm.weight"),
    }
    gain_offset = 1.0
    # In float64, so that every CPU rounds it to the same float32.
    hf_conversions: Mapping[str, Any] = {"delta_rate": lambda logs: -np.exp(logs.astype(np.float64))}
    markup = replace(Qwen3.markup, calls=CALLS)

    def layer_weights(self, width: int, spec: LayerSpec) -> dict[str, Weight]:
        if spec.recurrence:
            norms = norm_weights(width, "attention_norm", "ffn_norm")
            return delta_net_weights(width, spec.recurrence) | gated_mlp_weights(width, spec) | norms
        gate = Weight({"head_gate": (spec.heads * spec.head_dim, width)})
        return super().layer_weights(width, spec) | {"head_gate": gate}

    def mix(self, ctx: DecoderContext, x: Lazy, cache: PagedCache) -> tuple[Lazy, PagedCache]:
        if ctx.spec.recurrence:
            return delta_net(ctx, x, cache)
        return attention(ctx, x, cache, norms=("query_norm", "key_norm"), gates=linear(ctx, x, "head_gate"))

    def config_from_hf(self, settings: HfSettings) -> ModelConfig:
        rope = {"partial_rotary_factor": settings["partial_rotary_factor"]} | (
            settings.get("rope_parameters") or {}
        )
        share = rope.pop("partial_rotary_factor")
        plain = HfSettings(settings, partial_rotary_factor=1, rope_parameters=rope).config(self.name)
        kinds = settings.get("layer_types")
        if others := set(kinds or ()) - {RECURRENT, FULL}:
            raise UnsupportedError(f"layers of the type {min(others)!r}")
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        return _hybrid(
            plain,
            Recurrence(*(settings[f"linear_{size}"] for size in sizes)),
            [kind == RECURRENT for kind in kinds] if kinds else settings["full_attention_interval"],
            int(share * plain.layers[0].head_dim),
        )

    def config_from_gguf(self, header: GgufHeader) -> ModelConfig:
        settings = dict(header.settings)
        # Ollama gives a count for each layer, which is 0 for a recurrent one.
        if np.ndim(kv_heads := settings["attention.head_count_kv"]):
            settings["attention.head_count_kv"] = int(max(kv_heads))
            settings["attention.recurrent_layers"] = [count == 0 for count in kv_heads]
        turning = settings.pop("rope.dimension_count")
        heads = settings["ssm.time_step_rank"]
        recurrence = Recurrence(
            key_heads=settings["ssm.group_count"],
            value_heads=heads,
            key_dim=settings["ssm.state_size"],
            value_dim=settings["ssm.inner_size"] // heads,
            taps=settings["ssm.conv_kernel"],
            is_tiled=heads != settings["ssm.group_count"] and settings.get("ssm.v_head_reordered", True),
        )
        pattern = settings.get("attention.recurrent_layers", settings.get("full_attention_interval", 4))
        return _hybrid(replace(header, settings=settings).config(self.name), recurrence, pattern, turning)


def _hybrid(
    plain: ModelConfig, recurrence: Recurrence, pattern: Sequence[bool] | int, turning: int
) -> ModelConfig:
    """`pattern` says which layers are recurrent, or how often one is not. RoPE turns `turning` values."""
    full = replace(plain.layers[0], rope=replace(plain.layers[0].rope, width=turning))
    recurrent = replace(full, recurrence=recurrence)
    depth = range(len(plain.layers))
    kinds = [(index + 1) % pattern > 0 for index in depth] if isinstance(pattern, int) else pattern
    return replace(plain, layers=tuple(recurrent if kinds[index] else full for index in depth))


FAMILY = Qwen35()
