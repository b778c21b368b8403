"""The blocks that the layers of decoders and towers are made of, and the Flax modules that run such layers.

A block is a function of a `LayerContext`, with a twin that declares its weights. Only the Flax modules
import JAX, so a family can be read, and its memory planned, in a process that has none.
"""

from gemma_engine.layers.architecture import Architecture
from gemma_engine.layers.attention import (
    attention,
    attention_bias_weights,
    attention_weights,
    head_norm_weights,
)
from gemma_engine.layers.context import AudioContext, DecoderContext, LayerContext, TowerContext, outputs_only
from gemma_engine.layers.delta_net import delta_net, delta_net_weights
from gemma_engine.layers.experts import expert_weights, mixture_of_experts
from gemma_engine.layers.linear import biased_linear, gated_mlp, gated_mlp_weights, joined, linear
from gemma_engine.layers.norm import add_residual, layer_norm, norm_weights, rms_norm
from gemma_engine.layers.per_layer_embedding import per_layer_embedding, per_layer_embedding_weights
from gemma_engine.layers.weight import Axis, Stack, Weight, biased_weights, padded_weights
from gemma_engine.ops import Lazy, PagedCache

__all__ = [
    "Architecture",
    "AudioContext",
    "Axis",
    "DecoderContext",
    "LayerContext",
    "Lazy",
    "PagedCache",
    "Stack",
    "TowerContext",
    "Weight",
    "add_residual",
    "attention",
    "attention_bias_weights",
    "attention_weights",
    "biased_linear",
    "biased_weights",
    "delta_net",
    "delta_net_weights",
    "expert_weights",
    "gated_mlp",
    "gated_mlp_weights",
    "head_norm_weights",
    "joined",
    "layer_norm",
    "linear",
    "mixture_of_experts",
    "norm_weights",
    "outputs_only",
    "padded_weights",
    "per_layer_embedding",
    "per_layer_embedding_weights",
    "rms_norm",
]
