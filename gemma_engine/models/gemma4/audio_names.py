"""What each format calls the tensors of Gemma 4's audio towers."""

from gemma_engine.models.common.tensor_names import TensorNames
from gemma_engine.models.gemma4.clamping import BOUNDS

_FRONT = "subsample_conv_projection"


def _in_layer(hf: str, gguf: str) -> TensorNames:
    return TensorNames(f"layers.{{}}.{hf}", f"a.blk.{{}}.{gguf}")


def _weight(hf: str, gguf: str) -> TensorNames:
    return _in_layer(f"{hf}.weight", f"{gguf}.weight")


def _matrix(role: str, hf: str, gguf: str, piece: str = "") -> dict[str, TensorNames]:
    bounds = {f"{role}_{bound}": _in_layer(f"{hf}.{bound}", f"{gguf}.{bound}") for bound in BOUNDS}
    return {role: _in_layer(f"{hf}.linear.weight{piece}", f"{gguf}.weight{piece}"), **bounds}


def _feed_forward(role: str, hf: str, gguf_suffix: str) -> dict[str, TensorNames]:
    return {
        f"{role}_norm": _weight(f"{hf}.pre_layer_norm", f"ffn_norm{gguf_suffix}"),
        **_matrix(f"{role}_up", f"{hf}.ffw_layer_1", f"ffn_up{gguf_suffix}"),
        **_matrix(f"{role}_down", f"{hf}.ffw_layer_2", f"ffn_down{gguf_suffix}"),
        f"post_{role}_norm": _weight(f"{hf}.post_layer_norm", f"ffn_post_norm{gguf_suffix}"),
    }


def _subsampling(role: str, index: int) -> dict[str, TensorNames]:
    hf, gguf = f"{_FRONT}.layer{index}", f"a.conv1d.{index}"
    return {
        role: TensorNames(f"{hf}.conv.weight:octf>otfc", f"{gguf}.weight:octf>otfc"),
        f"{role}_norm": TensorNames(f"{hf}.norm.weight", f"{gguf}.norm.weight"),
    }


PROJECTION_NAMES = {"projection": TensorNames("embedding_projection.weight", "mm.a.input_projection.weight")}
CONFORMER_NAMES = {
    **_subsampling("first_subsampling", 0),
    **_subsampling("second_subsampling", 1),
    "input": TensorNames(f"{_FRONT}.input_proj_linear.weight", "a.input_projection.weight"),
    **_feed_forward("first_ffn", "feed_forward1", ""),
    "attention_norm": _weight("norm_pre_attn", "attn_pre_norm"),
    **_matrix("query", "self_attn.q_proj", "attn_q"),
    **_matrix("key", "self_attn.k_proj", "attn_k"),
    **_matrix("value", "self_attn.v_proj", "attn_v"),
    "distance": _weight("self_attn.relative_k_proj", "attn_k_rel"),
    "query_scales": _in_layer("self_attn.per_dim_scale", "per_dim_scale.weight"),
    **_matrix("attention_out", "self_attn.post", "attn_out"),
    "post_attention_norm": _weight("norm_post_attn", "attn_post_norm"),
    "convolution_norm": _weight("lconv1d.pre_layer_norm", "conv_norm"),
    **_matrix("convolution_up", "lconv1d.linear_start", "conv_pw1", "[0]"),
    **_matrix("convolution_gate", "lconv1d.linear_start", "conv_pw1", "[1]"),
    "taps": _weight("lconv1d.depthwise_conv1d", "conv_dw"),
    "convolved_norm": _weight("lconv1d.conv_norm", "norm_conv"),
    **_matrix("convolution_out", "lconv1d.linear_end", "conv_pw2"),
    **_feed_forward("second_ffn", "feed_forward2", "_1"),
    "layer_norm": _weight("norm_out", "ln2"),
    "output": TensorNames("output_proj.weight", "a.pre_encode.out.weight"),
    "output_bias": TensorNames("output_proj.bias", "a.pre_encode.out.bias"),
    **PROJECTION_NAMES,
}
