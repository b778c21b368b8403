"""What each format calls Gemma 4's tensors."""

from gemma_engine.models.common import TensorNames
from gemma_engine.models.gemma3 import Gemma3


def _in_layer(hf: str, gguf: str, orbax: str) -> TensorNames:
    def each(prefix: str, names: str) -> str:
        return "|".join(prefix + name for name in names.split("|"))

    return TensorNames(each("layers.{}.", hf), each("blk.{}.", gguf), each("layer_{}/", orbax))


def _weight(hf: str, gguf: str, orbax: str) -> TensorNames:
    return _in_layer(f"{hf}.weight", f"{gguf}.weight", orbax)


def _expert_half(half: int, gguf: str) -> TensorNames:
    gguf = f"ffn_gate_up_exps.weight[{half}]|{gguf}.weight"
    return _in_layer(f"experts.gate_up_proj[{half}]", gguf, f"mlp/gating_einsum[{half}]")


# In Orbax, a layer with experts calls them "mlp", and its dense MLP "mlp2".
TENSOR_NAMES = {
    **Gemma3.tensor_names,
    "key": _weight("self_attn.k_proj", "attn_k", "attn/kv_einsum[0]|attn/k_einsum"),
    "key_as_value": _weight("self_attn.k_proj", "attn_k", "attn/k_einsum"),
    "query_norm": _weight("self_attn.q_norm", "attn_q_norm", "attn/query_norm"),
    "key_norm": _weight("self_attn.k_norm", "attn_k_norm", "attn/key_norm"),
    "ffn_norm": _weight("pre_feedforward_layernorm", "ffn_norm", "pre_ffw2_norm|pre_ffw_norm"),
    "gate": _weight("mlp.gate_proj", "ffn_gate", "mlp2/gating_einsum[0]|mlp/gating_einsum[0]"),
    "up": _weight("mlp.up_proj", "ffn_up", "mlp2/gating_einsum[1]|mlp/gating_einsum[1]"),
    "down": _weight("mlp.down_proj", "ffn_down", "mlp2/linear|mlp/linear"),
    "output_scale": _in_layer("layer_scalar", "layer_output_scale.weight", "skip_scale"),
    # Experts
    "router": _weight("router.proj", "ffn_gate_inp", "mlp/router_logits"),
    "router_norm": _in_layer("router.scale", "ffn_gate_inp.scale", "mlp/router_scale"),
    "expert_scales": _in_layer(
        "router.per_expert_scale", "ffn_down_exps.scale|ffn_gate_inp.per_expert_scale", "mlp/per_expert_scale"
    ),
    "experts_gate": _expert_half(0, "ffn_gate_exps"),
    "experts_up": _expert_half(1, "ffn_up_exps"),
    "experts_down": _in_layer("experts.down_proj", "ffn_down_exps.weight", "mlp/linear"),
    "experts_norm": _weight("pre_feedforward_layernorm_2", "pre_ffw_norm_2", "pre_ffw_norm"),
    "post_dense_norm": _weight("post_feedforward_layernorm_1", "post_ffw_norm_1", "post_ffw2_norm"),
    "post_experts_norm": _weight("post_feedforward_layernorm_2", "post_ffw_norm_2", "post_ffw1_norm"),
    # Per-layer embeddings
    "layer_embeddings": TensorNames(
        "embed_tokens_per_layer.weight", "per_layer_token_embd.weight", "embedder/per_layer_embeddings"
    ),
    "embedding_in": TensorNames(
        "per_layer_model_projection.weight[{}]",
        "per_layer_model_proj.weight[{}]",
        "embedder/per_layer_model_projection[{}]",
    ),
    "embedding_norm": TensorNames(
        "per_layer_projection_norm.weight", "per_layer_proj_norm.weight", "embedder/per_layer_projection_norm"
    ),
    "embedding_gate": _weight("per_layer_input_gate", "inp_gate", "per_layer_input_gate"),
    "embedding_out": _weight("per_layer_projection", "proj", "per_layer_projection"),
    "post_embedding_norm": _weight("post_per_layer_input_norm", "post_norm", "post_per_layer_input_norm"),
}
