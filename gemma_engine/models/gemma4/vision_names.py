"""What each format calls the tensors of Gemma 4's towers. Orbax keeps all layers in one stack."""

from gemma_engine.models.common.tensor_names import TensorNames
from gemma_engine.models.gemma4.clamping import BOUNDS

_STACKED = "transformer/stacked_layers/block"
_PROJECTION = TensorNames(
    "embedding_projection.weight", "mm.input_projection.weight", "embedder/mm_input_projection:io>oi"
)


def _matrix(role: str, hf: str, gguf: str, orbax: str, part: str) -> dict[str, TensorNames]:
    hf = f"encoder.layers.{{}}.{hf}"
    gguf = f"v.blk.{{}}.{gguf}"
    orbax = f"{_STACKED}/{orbax}"
    bounds = {
        f"{role}_{bound}": TensorNames(f"{hf}.{bound}", f"{gguf}.{bound}", f"{orbax}/clip_{bound}@{{}}")
        for bound in BOUNDS
    }
    return {role: TensorNames(f"{hf}.linear.weight", f"{gguf}.weight", orbax + part), **bounds}


def _norm(hf: str, gguf: str, orbax: str) -> TensorNames:
    return TensorNames(
        f"encoder.layers.{{}}.{hf}.weight", f"v.blk.{{}}.{gguf}.weight", f"{_STACKED}/{orbax}/scale@{{}}"
    )


def _biased(role: str, hf: str, gguf: str, weight: str = "", bias: str = "") -> dict[str, TensorNames]:
    return {
        role: TensorNames(f"{hf}.weight", f"v.{gguf}.weight{weight}"),
        f"{role}_bias": TensorNames(f"{hf}.bias", f"v.{gguf}.bias{bias}"),
    }


TOWER_NAMES = {
    "patches": TensorNames(
        "patch_embedder.input_proj.weight", "v.patch_embd.weight:chw", "entry/input_projection:io>oi"
    ),
    "positions": TensorNames(
        "patch_embedder.position_embedding_table", "v.position_embd.weight", "entry/pos_emb:tad>atd"
    ),
    **_matrix("query", "self_attn.q_proj", "attn_q", "attn/q_einsum", "@{}:ndh>nhd"),
    **_matrix("key", "self_attn.k_proj", "attn_k", "attn/kv_einsum", "@{},0:ndh>nhd"),
    **_matrix("value", "self_attn.v_proj", "attn_v", "attn/kv_einsum", "@{},1:ndh>nhd"),
    **_matrix("attention_out", "self_attn.o_proj", "attn_out", "attn/attn_vec_einsum", "@{}:nhd>dnh"),
    **_matrix("gate", "mlp.gate_proj", "ffn_gate", "mlp/gating_einsum", "@{},0"),
    **_matrix("up", "mlp.up_proj", "ffn_up", "mlp/gating_einsum", "@{},1"),
    **_matrix("down", "mlp.down_proj", "ffn_down", "mlp/linear", "@{}:fd>df"),
    "attention_norm": _norm("input_layernorm", "ln1", "pre_attention_norm"),
    "post_attention_norm": _norm("post_attention_layernorm", "attn_post_norm", "post_attention_norm"),
    "ffn_norm": _norm("pre_feedforward_layernorm", "ln2", "pre_ffw_norm"),
    "post_ffn_norm": _norm("post_feedforward_layernorm", "ffn_post_norm", "post_ffw_norm"),
    "query_norm": _norm("self_attn.q_norm", "attn_q_norm", "attn/query_norm"),
    "key_norm": _norm("self_attn.k_norm", "attn_k_norm", "attn/key_norm"),
    "mean": TensorNames("std_bias", "v.std_bias", "standardize/bias"),
    "scale": TensorNames("std_scale", "v.std_scale", "standardize/scale"),
    "projection": _PROJECTION,
}
EMBEDDER_NAMES = {
    **_biased("pixel_norm", "patch_ln1", "patch_norm.1", ":chw", ":chw"),
    **_biased("patches", "patch_dense", "patch_embd", ":chw"),
    **_biased("patch_norm", "patch_ln2", "patch_norm.2"),
    "positions": TensorNames("pos_embedding:tad>atd", "v.position_embd.weight"),
    **_biased("final_norm", "pos_norm", "patch_norm.3"),
    "projection": _PROJECTION,
}
