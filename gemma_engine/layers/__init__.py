"""The blocks that a family's layer is made of, and the scanned Flax `decoder` that runs such layers.

A block is a function of a `LayerContext`, with a twin that declares its weights. Only the Flax modules
import JAX, so a family can be read, and its memory planned, in a process that has none.
"""

from gemma_engine.layers.architecture import Architecture
from gemma_engine.layers.attention import attention, attention_weights, head_norm_weights
from gemma_engine.layers.context import LayerContext
from gemma_engine.layers.delta_net import delta_net, delta_net_weights
from gemma_engine.layers.experts import expert_weights, mixture_of_experts
from gemma_engine.layers.layer_embedding import layer_embedding, layer_embedding_weights
from gemma_engine.layers.linear import gated_mlp, gated_mlp_weights, linear
from gemma_engine.layers.norm import add_residual, norm_weights, rms_norm
from gemma_engine.layers.weight import Weight

__all__ = [
    "Architecture",
    "LayerContext",
    "Weight",
    "add_residual",
    "attention",
    "attention_weights",
    "delta_net",
    "delta_net_weights",
    "expert_weights",
    "gated_mlp",
    "gated_mlp_weights",
    "head_norm_weights",
    "layer_embedding",
    "layer_embedding_weights",
    "linear",
    "mixture_of_experts",
    "norm_weights",
    "rms_norm",
]
